"""`shf resume`."""

from pathlib import Path

import click

from shf.cli.admin_client import admin_option, post_admin_action
from shf.cli.options import conf_option, subscription_argument
from shf.config import Address


@click.command("resume")
@subscription_argument
@conf_option
@admin_option
def command(subscription_name: str, config_path: Path | None, admin_address: Address | None) -> None:
    """Resume a subscription that `shf pause` has paused in a running daemon."""
    post_admin_action("resume", subscription_name, config_path, admin_address)
    click.echo(f"Resumed {subscription_name}.")
