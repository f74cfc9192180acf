"""`shf status`."""

import asyncio
import json
import signal
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import click
import uvloop

from shf.admin.status import RuntimeStatus, build_status_row, fetch_broker_stats
from shf.brokers.base import Broker, BrokerStats, SupportsConsumerListing
from shf.brokers.errors import BrokerError
from shf.cli.admin_client import (
    AdminClient,
    AdminRequestError,
    admin_option,
    create_admin_client,
    load_optional_config,
)
from shf.cli.bootstrap import find_subscription, open_brokers
from shf.cli.errors import BadInputError
from shf.cli.options import conf_option, json_option
from shf.config import Address, ForwarderConfig, SubscriptionConfig
from shf.core.encoding import escape_unprintable
from shf.core.logging import silence_libraries
from shf.core.units import format_duration

type StatusRow = dict[str, Any]
type StatusSnapshots = AsyncGenerator[tuple[list[StatusRow], list[str]]]
"""Yields the current rows, and the notes to print below them, on each iteration."""

WATCH_INTERVAL = 2.0
MAX_LISTED_ORPHANS = 5
_SEVERITY_COLORS = {"good": "green", "slow": "yellow", "bad": "red"}


@click.command("status")
@click.argument("subscription_names", metavar="[SUBSCRIPTION]...", nargs=-1)
@conf_option
@admin_option
@json_option
@click.option("--watch", is_flag=True, help="Refresh every 2s, until Ctrl-C.")
def command(
    subscription_names: tuple[str, ...],
    config_path: Path | None,
    admin_address: Address | None,
    as_json: bool,
    watch: bool,
) -> None:
    """Show each subscription's backlog, and what blocks its delivery.

    The statistics come from the broker, and the states from the daemon's admin server. Exits with 1
    if the statistics of any subscription are unavailable.
    """
    config = load_optional_config(config_path, admin_address)
    silence_libraries()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The command is read-only, so it can exit immediately.
    admin_client = create_admin_client(config, admin_address)
    if config is None:
        assert admin_client is not None
        snapshots = _poll_daemon(admin_client, subscription_names)
    else:
        subscriptions = [find_subscription(config, name) for name in subscription_names]
        snapshots = _poll_brokers(config, subscriptions, admin_client)
    has_all_stats = uvloop.run(_print_snapshots(snapshots, as_json=as_json, watch=watch))
    click.get_current_context().exit(0 if has_all_stats else 1)


async def _print_snapshots(snapshots: StatusSnapshots, *, as_json: bool, watch: bool) -> bool:
    """Print one snapshot, or with `watch` all of them. Return whether every row has its statistics."""
    async with aclosing(snapshots):
        while True:
            rows, notes = await anext(snapshots)
            if watch and not as_json:
                click.clear()
            click.echo("\n".join(map(json.dumps, rows) if as_json else _format_table(rows)))
            for note in notes:
                click.echo(escape_unprintable(note), err=as_json)
            if not watch:
                return all(row["backlog"] is not None for row in rows)
            await asyncio.sleep(WATCH_INTERVAL)


async def _poll_brokers(
    config: ForwarderConfig, selected: list[SubscriptionConfig], admin_client: AdminClient | None
) -> StatusSnapshots:
    subscriptions = selected or list(config.subscriptions)
    async with open_brokers(config, subscriptions) as brokers:
        orphan_notes = [] if selected else await _describe_orphaned_consumers(brokers)
        while True:
            results = [result async for result in fetch_broker_stats(brokers, subscriptions)]
            statuses, notes = await asyncio.to_thread(_fetch_runtime_statuses, admin_client, subscriptions)
            rows = [
                _build_row(subscription, stats, statuses.get(subscription.name))
                for subscription, stats in results
            ]
            yield rows, notes + orphan_notes


async def _poll_daemon(admin_client: AdminClient, subscription_names: tuple[str, ...]) -> StatusSnapshots:
    note = "The config cannot be loaded (`shf check` shows why), so all values come from the daemon."
    while True:
        rows = await asyncio.to_thread(admin_client.send_request, "GET", "/api/status")
        rows_by_name = {row["name"]: row for row in rows}
        if unknown_names := [name for name in subscription_names if name not in rows_by_name]:
            raise BadInputError(escape_unprintable(f"the daemon does not run {', '.join(unknown_names)}"))
        yield [rows_by_name[name] for name in subscription_names or rows_by_name], [note]


def _build_row(
    subscription: SubscriptionConfig, stats: BrokerStats | BrokerError, runtime_status: RuntimeStatus | None
) -> StatusRow:
    row = build_status_row(subscription.name, stats, runtime_status)
    if row["state"] == "unknown" and subscription.paused:
        row |= {"state": "paused", "reason": "by paused = true in the config", "paused": True}
    return row


def _fetch_runtime_statuses(
    admin_client: AdminClient | None, subscriptions: list[SubscriptionConfig]
) -> tuple[dict[str, RuntimeStatus], list[str]]:
    """Return the daemon's statuses by subscription name, and notes that explain any missing status."""
    if admin_client is None:
        return {}, ["The states require the daemon's admin server: add admin { } to the config."]
    try:
        statuses = admin_client.send_request("GET", "/api/activity")
    except AdminRequestError as error:
        return {}, [f"The states are unknown: {error.message}."]
    missing_names = [subscription.name for subscription in subscriptions if subscription.name not in statuses]
    notes = [f"The daemon does not run {', '.join(missing_names)}: reload it."] if missing_names else []
    return statuses, notes


async def _describe_orphaned_consumers(brokers: Mapping[str, Broker]) -> list[str]:
    consumers = []
    for broker in brokers.values():
        if not isinstance(broker, SupportsConsumerListing):
            continue
        with suppress(BrokerError):  # Forwarding does not require the permission to list consumers.
            consumers += await broker.list_orphaned_consumers()
    if len(consumers) > MAX_LISTED_ORPHANS:
        consumers[MAX_LISTED_ORPHANS:] = [f"and {len(consumers) - MAX_LISTED_ORPHANS:,} more"]
    return [f"Not used by this config: {consumer}" for consumer in consumers]


def _format_table(rows: list[StatusRow]) -> list[str]:
    """Return plain-text lines, so that a reason is never wrapped or truncated and grep can find a row."""
    has_runtime_status = any(row["in_flight"] is not None for row in rows)
    count_keys = ["backlog", *(["in_flight", "waiting"] if has_runtime_status else ["unacked"]), "dead"]
    headings = ["SUBSCRIPTION", *(key.replace("_", " ").upper() for key in count_keys), "OLDEST"]
    cell_rows = [
        [row["name"], *(_format_count(row[key]) for key in count_keys), _format_age(row["oldest_seconds"])]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(headings, *cell_rows, strict=True)]

    def format_line(cells: list[str], state: str) -> str:
        numeric_cells = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return "  ".join([cells[0].ljust(widths[0]), *numeric_cells, state])

    states = map(_format_state, rows)
    return [format_line(headings, "STATE"), *map(format_line, cell_rows, states, strict=True)]


def _format_state(row: StatusRow) -> str:
    state = click.style(escape_unprintable(row["state"]), fg=_SEVERITY_COLORS[row["severity"]])
    return f"{state}: {row['reason']}" if row["reason"] else state


def _format_count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _format_age(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return format_duration(round(seconds) if seconds < 3600 else seconds // 60 * 60)
