"""`shf` with no command: the daemon."""

from contextlib import nullcontext
from pathlib import Path

import click

from shf.admin import ListenError
from shf.cli.bootstrap import load_command_config
from shf.cli.errors import BadInputError, translate_config_error
from shf.config import ConfigError, ForwarderConfig
from shf.core.concurrency import race
from shf.core.logging import configure_logging
from shf.daemon import process
from shf.daemon.app import Daemon
from shf.http.descriptors import limit_concurrency
lazy from shf.daemon.embedded_nats import EmbeddedServer, EmbeddedServerError, UnsupportedConfigError


def run_daemon(config_path: Path | None, *, drain: bool, embedded: bool, watch: bool) -> int:
    """Run the daemon until it stops, and return its exit code."""
    config = load_command_config(config_path)
    configure_logging(config.log.level, config.log.format)
    try:
        return process.run(
            _serve_until_stopped(config, config_path, drain=drain, embedded=embedded, watch=watch)
        )
    except ConfigError as error:  # Some problems, such as an invalid proxy, appear only at start-up.
        raise translate_config_error(error) from None
    except UnsupportedConfigError as error:
        raise BadInputError(str(error)) from None
    except (EmbeddedServerError, ListenError) as error:
        raise click.ClickException(str(error)) from None


async def _serve_until_stopped(
    config: ForwarderConfig, config_path: Path | None, *, drain: bool, embedded: bool, watch: bool
) -> int:
    async with EmbeddedServer(config.nats) if embedded else nullcontext() as server:
        daemon = Daemon(limit_concurrency(config), config_path, drain=drain, watch=watch)
        await (race([daemon.run(), server.monitor_process()]) if server else daemon.run())
    return daemon.exit_code
