"""The `shf` command. Each subcommand is imported only when it runs, so that `--help` is fast."""

import gc
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from shf import __version__
from shf.cli.options import conf_option
lazy from shf.cli.commands.run import run_daemon

COMMANDS = {
    "check": "Validate the config, and print the effective config.",
    "dead": "List, show, replay and delete dead letters.",
    "demo": "Run shf with a local broker and a sample endpoint.",
    "history": "Show the attempts that were made to deliver a message.",
    "pause": "Pause a subscription's deliveries in a running daemon.",
    "preview": "Show the request that a message would make, without a broker.",
    "publish": "Publish messages to a subscription's stream or queue.",
    "queue": "Add, list and delete queued requests, and show their responses.",
    "resume": "Resume a paused subscription.",
    "retries": "List the messages that wait for a retry, send them now, or dead-letter them.",
    "seek": "Move a subscription's consumer position in its stream.",
    "status": "Show each subscription's backlog, and what blocks its delivery.",
}


class _LazyGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        _tune_interpreter()
        return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"shf.cli.commands.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.command(
    cls=_LazyGroup,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND]",
    context_settings={"help_option_names": ["-h", "-help", "--help"]},
)
@conf_option
@click.option("--drain", is_flag=True, help="Exit once nothing is left to deliver or retry.")
@click.option("--embedded", is_flag=True, help="Also run a private nats-server on the config's URL.")
@click.option("--watch", is_flag=True, help="Reload when the config or an include changes.")
@click.version_option(__version__, message="shf %(version)s")
@click.pass_context
def main(context: click.Context, config_path: Path | None, drain: bool, embedded: bool, watch: bool) -> None:
    """Forward messages from a broker to HTTP endpoints.

    Without a command, runs the daemon until SIGTERM or SIGINT; SIGHUP reloads its config. Exit
    codes: 0 success or clean shutdown, 1 runtime failure, 2 invalid config or usage.
    """
    if context.invoked_subcommand is None:
        _install_startup_signal_handlers()
        context.exit(run_daemon(config_path, drain=drain, embedded=embedded, watch=watch))
    if drain or embedded or watch:
        raise click.UsageError(
            "--drain, --embedded and --watch are daemon options, and cannot precede a command"
        )


def _tune_interpreter() -> None:
    """Call it before the libraries are imported."""
    # Reference counting frees messages, and imports make no garbage, so frequent collections find little.
    gc.set_threshold(20_000)
    # structlog imports rich if it can: 6 MB, for tracebacks that shf does not use.
    sys.modules["rich"] = None  # type: ignore[assignment]


def _install_startup_signal_handlers() -> None:
    """Handle signals until the daemon installs its handlers.

    No message has been fetched yet, so SIGTERM and SIGINT can exit immediately. SIGHUP stays pending.
    """
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
