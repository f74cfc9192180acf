"""`shf pause`."""

from pathlib import Path

import click

from shf.cli.admin_client import admin_option, post_admin_action
from shf.cli.options import conf_option, subscription_argument
from shf.config import Address


@click.command("pause")
@subscription_argument
@conf_option
@admin_option
def command(subscription_name: str, config_path: Path | None, admin_address: Address | None) -> None:
    """Pause a subscription's deliveries in a running daemon. Its messages stay in the broker.

    The pause lasts until `shf resume` or a restart. To pause all replicas, also across restarts, set
    paused = true in the config.
    """
    in_flight_count = post_admin_action("pause", subscription_name, config_path, admin_address)["in_flight"]
    note = f" Requests in flight, which will complete: {in_flight_count:,}." if in_flight_count else ""
    click.echo(f"Paused {subscription_name}.{note}")
