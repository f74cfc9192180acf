"""`shf demo`."""

import click

from shf.core.logging import configure_logging
from shf.daemon import process
from shf.daemon.embedded_nats import EmbeddedServerError
from shf.demo import run_demo


@click.command("demo")
@click.option(
    "--seconds", type=click.FloatRange(min=0), help="Stop after this many seconds. Default: at Ctrl-C."
)
def command(seconds: float | None) -> None:
    """Run a local broker, a sample endpoint that sometimes fails, and live traffic through the daemon."""
    configure_logging("info", "text")
    try:
        exit_code = process.run(run_demo(seconds, lambda line: click.secho(line, fg="cyan", err=True)))
    except EmbeddedServerError as error:
        raise click.ClickException(str(error)) from None
    click.get_current_context().exit(exit_code)
