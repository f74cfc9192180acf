"""`shf retries`: lists, runs and dead-letters the messages that wait for another attempt."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

import click

from shf.brokers.base import Broker
from shf.cli.bootstrap import run_with_broker
from shf.cli.filter_options import add_filter_options, validate_explicit_filter
from shf.cli.options import conf_option, dry_run_option, json_option, subscription_argument, yes_option
from shf.cli.output import confirm_or_abort, create_page_printer, pluralize
from shf.config import SubscriptionConfig
from shf.core.encoding import escape_unprintable
from shf.core.selection import MessageFilter, MessageSnapshot
from shf.request_queue.dead_letters import QueuedRequestRedactor
from shf.retries.service import PageCallback, RetryResult, RetryService
from shf.retries.views import RetryView

_ROW_TEMPLATE = "{:<15}  {:<24}  {:>8}  {:<24}  {}"
_TABLE_HEADER = _ROW_TEMPLATE.format("ID", "NEXT ATTEMPT", "ATTEMPTS", "SUBJECT", "REASON")

type _Operation = Callable[[RetryService, MessageFilter, PageCallback], Awaitable[RetryResult]]


@click.group("retries")
@conf_option
def command(config_path: Path | None) -> None:
    """Manage the messages that wait for another attempt, whether or not a daemon is running."""


@command.command("list")
@subscription_argument
@conf_option
@json_option
@add_filter_options
def list_retries(
    subscription_name: str, config_path: Path | None, as_json: bool, message_filter: MessageFilter
) -> None:
    """List the messages that wait for another attempt."""
    print_page = create_page_printer(_TABLE_HEADER, _format_row, as_json=as_json)
    result = _run_operation(config_path, subscription_name, RetryService.scan, message_filter, print_page)
    _check_result(subscription_name, result)
    if not (result.count or as_json):
        click.echo("No retries match." if message_filter.has_field_conditions else "No retries are waiting.")


@command.command("run")
@subscription_argument
@conf_option
@json_option
@dry_run_option
@add_filter_options
def run_retries(
    subscription_name: str,
    config_path: Path | None,
    as_json: bool,
    dry_run: bool,
    message_filter: MessageFilter,
) -> None:
    """Send retries now, under the rate limit. Without a daemon, they are sent when one starts."""
    validate_explicit_filter(message_filter)
    summary = "Would retry {} now." if dry_run else "Retrying {} now."
    _apply_action(config_path, subscription_name, RetryService.run, message_filter, summary, dry_run, as_json)


@command.command("dead-letter")
@subscription_argument
@conf_option
@json_option
@dry_run_option
@yes_option
@add_filter_options
def dead_letter_retries(
    subscription_name: str,
    config_path: Path | None,
    as_json: bool,
    dry_run: bool,
    yes: bool,
    message_filter: MessageFilter,
) -> None:
    """Stop retrying messages, and store them as dead letters. That frees their ordering keys."""
    validate_explicit_filter(message_filter)
    if not (yes or dry_run):
        snapshot = MessageSnapshot()
        result = _run_operation(
            config_path, subscription_name, RetryService.scan, message_filter, snapshot.update
        )
        _check_result(subscription_name, result)
        if result.count:
            count_text = pluralize(result.count, "message")
            confirm_or_abort(escape_unprintable(f"Dead-letter {count_text} of {subscription_name}?"))
        message_filter = replace(message_filter, snapshot=snapshot)
    summary = "Would dead-letter {}." if dry_run else "Dead-lettered {}."
    _apply_action(
        config_path, subscription_name, RetryService.dead_letter, message_filter, summary, dry_run, as_json
    )


def _apply_action(
    config_path: Path | None,
    subscription_name: str,
    operation: _Operation,
    message_filter: MessageFilter,
    summary_template: str,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Print how many were affected, also after a partial failure."""
    print_page = create_page_printer(_TABLE_HEADER, _format_row, as_json=as_json)
    affected_count = 0
    result = None

    def record_page(views: list[RetryView]) -> None:
        nonlocal affected_count
        affected_count += len(views)
        if dry_run or as_json:
            print_page(views)

    try:
        operation = RetryService.scan if dry_run else operation
        result = _run_operation(config_path, subscription_name, operation, message_filter, record_page)
    finally:
        if result is not None or affected_count:
            click.echo(summary_template.format(pluralize(affected_count, "message")), err=as_json)
    _check_result(subscription_name, result)


def _run_operation(
    config_path: Path | None,
    subscription_name: str,
    operation: _Operation,
    message_filter: MessageFilter,
    on_page: PageCallback,
) -> RetryResult:
    def call_service(broker: Broker, subscription: SubscriptionConfig) -> Awaitable[RetryResult]:
        return operation(RetryService(broker, subscription, QueuedRequestRedactor()), message_filter, on_page)

    return run_with_broker(config_path, subscription_name, call_service)


def _check_result(subscription_name: str, result: RetryResult) -> None:
    if problem := result.describe_problem():
        raise click.ClickException(escape_unprintable(f"{subscription_name}: {problem}"))


def _format_row(view: RetryView) -> str:
    summary = view.to_summary_dict()
    reason = f"{summary['reason']} ({summary['name']})" if summary.get("name") else summary["reason"]
    cells = view.id, summary["next_attempt"] or "-", summary["attempts"], view.subject, reason
    return escape_unprintable(_ROW_TEMPLATE.format(*cells))
