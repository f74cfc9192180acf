"""`shf seek`."""

import re
from datetime import UTC, datetime
from pathlib import Path

import click

from shf.brokers.base import Broker, Position, SeekPlan, SeekTarget, SupportsSeek
from shf.cli.bootstrap import run_with_broker
from shf.cli.options import conf_option, create_parser_callback, subscription_argument, yes_option
from shf.cli.output import confirm_or_abort, pluralize
from shf.config import SubscriptionConfig
from shf.core.timestamps import parse_timestamp

# Brokers store a timestamp as a signed 64-bit count of nanoseconds.
TIMESTAMP_LIMIT_NS = 2**63


def _parse_target(text: str) -> SeekTarget:
    if text == "first":
        return "first"
    if text == "last":
        return "last"
    if re.fullmatch("[0-9]{1,19}(-[0-9]{1,19})?", text):
        return Position(text)
    try:
        timestamp_ns = parse_timestamp(text)
    except ValueError:
        timestamp_ns = TIMESTAMP_LIMIT_NS
    if not 0 <= timestamp_ns < TIMESTAMP_LIMIT_NS:
        raise ValueError(
            "expected first, last, a position, a time such as 2026-01-31T09:00:00Z, or a duration such as 2h"
        )
    return datetime.fromtimestamp(timestamp_ns / 1e9, UTC)


@click.command("seek")
@subscription_argument
@conf_option
@click.option(
    "--to",
    "target",
    required=True,
    metavar="first|last|POSITION|TIME",
    callback=create_parser_callback(_parse_target),
    help="The next message to deliver. `last` skips the backlog. A duration such as 2h means 2h ago.",
)
@click.option("--dry-run", is_flag=True, help="Only print how many messages would be redelivered or skipped.")
@yes_option
def command(
    subscription_name: str, config_path: Path | None, target: SeekTarget, dry_run: bool, yes: bool
) -> None:
    """Move a subscription's consumer position in its stream. Stop its daemons first."""

    async def seek_consumer(broker: Broker, subscription: SubscriptionConfig) -> None:
        if not isinstance(broker, SupportsSeek):
            raise click.ClickException(
                "a RabbitMQ queue has no position: it deletes acked messages, so seeking is not possible"
            )
        await broker.seek(subscription, target, approve_plan)

    def approve_plan(plan: SeekPlan) -> None:
        click.echo(
            f"This will redeliver {pluralize(plan.redelivery_count, 'message')} and skip {plan.skip_count:,}."
        )
        if dry_run:
            raise click.exceptions.Exit
        if not yes:
            confirm_or_abort(f"Move the consumer position of {subscription_name}?")

    run_with_broker(config_path, subscription_name, seek_consumer)
    click.echo(f"Moved the consumer position of {subscription_name}.")
