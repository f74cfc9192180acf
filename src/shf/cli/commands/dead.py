"""`shf dead`: lists, shows, replays and deletes dead letters."""

import json
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import click

from shf.brokers.base import Broker
from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.cli.bootstrap import run_with_broker
from shf.cli.dead_letter_format import TABLE_HEADER, format_details, format_row
from shf.cli.errors import BadInputError
from shf.cli.filter_options import add_filter_options, validate_explicit_filter
from shf.cli.options import conf_option, dry_run_option, json_option, subscription_argument, yes_option
from shf.cli.output import confirm_or_abort, create_page_printer, pluralize, show_progress
from shf.config import SubscriptionConfig
from shf.core.encoding import decode, escape_unprintable
from shf.core.selection import MessageFilter, MessageSnapshot
from shf.core.units import format_size
from shf.dead_letters.service import (
    MAX_REPLACEMENT_BYTES,
    Action,
    DeadLetterService,
    InvalidPayloadError,
    PageCallback,
    ScanResult,
)
from shf.dead_letters.views import DeadLetterView
from shf.request_queue.dead_letters import QueuedRequestRedactor

_PROGRESS_LABELS = {"replay": "Replaying", "delete": "Deleting"}
_SUMMARY_LABELS = {"replay": "Replayed", "delete": "Deleted"}


@dataclass(frozen=True)
class _Selection:
    """The dead letters that a command's arguments refer to."""

    config_path: Path | None
    subscription_name: str
    message_filter: MessageFilter


@click.group("dead")
@conf_option
def command(config_path: Path | None) -> None:
    """Manage a subscription's dead letters. No running daemon is needed."""


@command.command("list")
@subscription_argument
@conf_option
@json_option
@add_filter_options
def list_dead_letters(
    subscription_name: str, config_path: Path | None, as_json: bool, message_filter: MessageFilter
) -> None:
    """List dead letters, oldest first. On RabbitMQ the order is that of the queue."""
    match_count = _print_matches(
        _Selection(config_path, subscription_name, message_filter), _create_list_printer(as_json)
    )
    if not match_count and not as_json:
        click.echo("No dead letters match." if message_filter.has_field_conditions else "No dead letters.")


@command.command("show")
@subscription_argument
@conf_option
@json_option
@click.option("--payload", "payload_only", is_flag=True, help="Write only one dead letter's exact payload.")
@add_filter_options
def show_dead_letters(
    subscription_name: str,
    config_path: Path | None,
    as_json: bool,
    payload_only: bool,
    message_filter: MessageFilter,
) -> None:
    """Show dead letters with their headers, response and payload."""
    validate_explicit_filter(message_filter)
    if payload_only and (len(message_filter.ids) != 1 or as_json):
        raise click.UsageError("--payload requires exactly one ID, and cannot be combined with --json")

    def print_page(views: list[DeadLetterView]) -> None:
        for view in views:
            if not payload_only:
                click.echo(json.dumps(view.to_detail_dict()) if as_json else format_details(view))
            elif sys.stdout.isatty():
                click.echo(escape_unprintable(decode(view.unredacted.message.payload)))
            else:
                click.echo(view.unredacted.message.payload, nl=False)

    if not _print_matches(_Selection(config_path, subscription_name, message_filter), print_page):
        click.echo("No dead letters match.", err=True)


@command.command("replay")
@subscription_argument
@conf_option
@json_option
@dry_run_option
@click.option(
    "--payload-file",
    type=click.File("rb"),
    help="Replay one dead letter with the content of this file, or of standard input for -, as its payload.",
)
@add_filter_options
def replay_dead_letters(
    subscription_name: str,
    config_path: Path | None,
    as_json: bool,
    dry_run: bool,
    payload_file: BinaryIO | None,
    message_filter: MessageFilter,
) -> None:
    """Queue dead letters again, for this subscription only, with the attempt count reset."""
    validate_explicit_filter(message_filter)
    if payload_file and len(message_filter.ids) != 1:
        raise click.UsageError("--payload-file requires exactly one ID")
    payload = payload_file.read(MAX_REPLACEMENT_BYTES + 1) if payload_file else None
    if payload and len(payload) > MAX_REPLACEMENT_BYTES:
        raise BadInputError(f"--payload-file is over {format_size(MAX_REPLACEMENT_BYTES)}")
    _apply_action(
        "replay",
        _Selection(config_path, subscription_name, message_filter),
        dry_run=dry_run,
        as_json=as_json,
        payload=payload,
    )


@command.command("delete")
@subscription_argument
@conf_option
@json_option
@dry_run_option
@yes_option
@add_filter_options
def delete_dead_letters(
    subscription_name: str,
    config_path: Path | None,
    as_json: bool,
    dry_run: bool,
    yes: bool,
    message_filter: MessageFilter,
) -> None:
    """Permanently delete dead letters."""
    validate_explicit_filter(message_filter)
    selection = _Selection(config_path, subscription_name, message_filter)
    _delete_selection(selection, is_confirmed=yes, dry_run=dry_run, as_json=as_json)


@command.command("clear")
@subscription_argument
@conf_option
@json_option
@dry_run_option
@yes_option
@add_filter_options
def clear_dead_letters(
    subscription_name: str,
    config_path: Path | None,
    as_json: bool,
    dry_run: bool,
    yes: bool,
    message_filter: MessageFilter,
) -> None:
    """Permanently delete all of a subscription's dead letters, or all that match the filters."""
    selection = _Selection(config_path, subscription_name, message_filter)
    _delete_selection(selection, is_confirmed=yes, dry_run=dry_run, as_json=as_json)


def _delete_selection(selection: _Selection, *, is_confirmed: bool, dry_run: bool, as_json: bool) -> None:
    if not (is_confirmed or dry_run):
        selection = _confirm_deletion(selection)
    _apply_action("delete", selection, dry_run=dry_run, as_json=as_json)


def _confirm_deletion(selection: _Selection) -> _Selection:
    """Prompt with the number of matches, and return `selection` limited to exactly those dead letters."""
    snapshot = MessageSnapshot()
    try:
        result = _run_scan(
            selection, "Counting", lambda service: service.scan(selection.message_filter, snapshot.update)
        )
    except click.ClickException as error:
        if not isinstance(error, BadInputError):
            click.echo("Deleted nothing.", err=True)
        raise
    if result.count:
        subscription_name = escape_unprintable(selection.subscription_name)
        confirm_or_abort(
            f"Permanently delete {pluralize(result.count, 'dead letter')} of {subscription_name}?"
        )
    return replace(selection, message_filter=replace(selection.message_filter, snapshot=snapshot))


def _apply_action(
    action: Action, selection: _Selection, *, dry_run: bool, as_json: bool, payload: bytes | None = None
) -> None:
    """Replay or delete `selection`, and print how many were affected, also after a partial failure."""
    print_list = _create_list_printer(as_json)
    prints_pages = dry_run or as_json
    affected_count = 0

    def record_page(views: list[DeadLetterView]) -> None:
        nonlocal affected_count
        affected_count += len(views)
        if prints_pages:
            print_list(views)

    def print_summary() -> None:
        label = f"Would {action}" if dry_run else _SUMMARY_LABELS[action]
        click.echo(f"{label} {pluralize(affected_count, 'dead letter')}.", err=as_json)

    async def apply_action(service: DeadLetterService) -> ScanResult:
        return await service.apply_action(
            action, selection.message_filter, dry_run=dry_run, payload=payload, on_page=record_page
        )

    try:
        result = _run_scan(selection, _PROGRESS_LABELS[action], apply_action, prints_pages=prints_pages)
    except InvalidPayloadError as error:
        raise BadInputError(str(error)) from None
    except click.ClickException:
        if affected_count:
            print_summary()
        raise
    print_summary()
    if result.corrupt_count:
        raise click.ClickException(
            f"skipped {pluralize(result.corrupt_count, 'unreadable record')}: see `shf dead list`"
        )


def _create_list_printer(as_json: bool) -> PageCallback:
    return create_page_printer(TABLE_HEADER, format_row, as_json=as_json)


def _print_matches(selection: _Selection, print_page: PageCallback) -> int:
    """Pass each page of `selection` to `print_page`, and return the number of dead letters."""
    return _run_scan(
        selection,
        "Reading",
        lambda service: service.scan(selection.message_filter, print_page),
        prints_pages=True,
    ).count


def _run_scan(
    selection: _Selection,
    progress_label: str,
    operation: Callable[[DeadLetterService], Awaitable[ScanResult]],
    *,
    prints_pages: bool = False,
) -> ScanResult:
    """Run `operation` with a progress bar. Raises ClickException if the broker fails or an ID is missing."""

    async def run_operation(broker: Broker, subscription: SubscriptionConfig) -> ScanResult:
        id_count = len(set(selection.message_filter.ids))
        total_count = id_count or await _fetch_progress_total(broker, subscription)
        # A progress bar would garble the rows that are printed to the same terminal.
        shows_progress = not (prints_pages and sys.stdout.isatty())
        with show_progress(progress_label, total_count, show=shows_progress) as advance_progress:
            service = DeadLetterService(broker, subscription, QueuedRequestRedactor(), advance_progress)
            return await operation(service)

    result = run_with_broker(selection.config_path, selection.subscription_name, run_operation)
    if result.missing_ids:
        missing_ids = ", ".join(sorted(result.missing_ids))
        raise click.ClickException(
            escape_unprintable(f"{selection.subscription_name} has no dead letter with the ID {missing_ids}")
        )
    return result


async def _fetch_progress_total(broker: Broker, subscription: SubscriptionConfig) -> int | None:
    """Return the dead-letter count, or None if it is unknown.

    `get_stats` also queries the source stream or queue, whose errors must not fail a dead-letter command.
    """
    try:
        return (await broker.get_stats(subscription)).dead_letter_count
    except BrokerConnectionError:
        raise
    except BrokerError:
        return None
