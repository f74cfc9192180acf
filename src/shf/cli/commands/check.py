"""`shf check`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import uvloop

from shf.brokers.base import Broker
from shf.brokers.errors import BrokerError, ConsumerConflictError
from shf.cli.bootstrap import load_command_config, open_brokers
from shf.cli.options import conf_option
from shf.cli.output import pluralize
from shf.config import ForwarderConfig, SubscriptionConfig
from shf.core.concurrency import gather_or_cancel
from shf.core.encoding import escape_unprintable
from shf.core.logging import silence_libraries


class _Result(NamedTuple):
    exit_code: int
    summary: str
    warnings: Sequence[str] = ()


@click.command("check")
@conf_option
@click.option("--connect", is_flag=True, help="Also validate each subscription on its broker. Read-only.")
def command(config_path: Path | None, connect: bool) -> None:
    """Report all problems in the config, or print the effective config with its secrets redacted."""
    config = load_command_config(config_path)
    for warning in config.warnings:
        click.echo(f"Warning: {escape_unprintable(warning)}", err=True)
    config_json = json.dumps(config.dump_effective(), indent=2, ensure_ascii=False)
    click.echo("\n".join(map(escape_unprintable, config_json.split("\n"))))
    if connect:
        silence_libraries()
        click.get_current_context().exit(uvloop.run(_validate_subscriptions(config)))


async def _validate_subscriptions(config: ForwarderConfig) -> int:
    """Print the result for each subscription and then one verdict, and return the highest exit code."""
    async with open_brokers(config, config.subscriptions) as brokers:
        results = await gather_or_cancel(
            _validate_subscription(brokers[subscription.broker], subscription)
            for subscription in config.subscriptions
        )
    for subscription, result in zip(config.subscriptions, results, strict=True):
        for line in (result.summary, *(f"warning: {warning}" for warning in result.warnings)):
            click.echo(escape_unprintable(f"{subscription.name}: {line}"), err=result.exit_code > 0)
    exit_code = max(result.exit_code for result in results)
    click.echo(_format_verdict(results, len(config.warnings)), err=exit_code > 0)
    return exit_code


def _format_verdict(results: Sequence[_Result], config_warning_count: int) -> str:
    total_text = pluralize(len(results), "subscription")
    if failure_count := sum(result.exit_code > 0 for result in results):
        return f"Failed: {failure_count:,} of {total_text} cannot run as configured."
    warning_count = config_warning_count + sum(len(result.warnings) for result in results)
    suffix = f", with {pluralize(warning_count, 'warning')}" if warning_count else ""
    return f"OK: {total_text} can run{suffix}."


async def _validate_subscription(broker: Broker, subscription: SubscriptionConfig) -> _Result:
    try:
        consumer_info = await broker.validate(subscription)
    except BrokerError as error:
        return _Result(2 if isinstance(error, ConsumerConflictError) else 1, str(error))
    count_text = pluralize(consumer_info.backlog.total_count, "message")
    if consumer_info.is_new:
        summary = f"ok, a new consumer position in {consumer_info.source}, with {count_text} to deliver"
    else:
        summary = f"ok, an existing consumer position in {consumer_info.source}, with {count_text} left"
    return _Result(0, summary, consumer_info.warnings)
