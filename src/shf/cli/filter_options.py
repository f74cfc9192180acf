"""The arguments and options that select dead letters, retries and history records."""

import functools
from collections.abc import Callable
from typing import Any

import click

from shf.cli.options import create_parser_callback
from shf.core.selection import MessageFilter, parse_statuses
from shf.core.timestamps import parse_timestamp

_FILTER_FIELDS = "ids", "statuses", "since", "until", "subject", "request_name", "select_all"

status_option = click.option(
    "--status",
    "statuses",
    multiple=True,
    callback=create_parser_callback(parse_statuses),
    help="Filter by HTTP status: 422, 5xx, or none for no response. Repeatable.",
)
since_option = click.option(
    "--since",
    callback=create_parser_callback(parse_timestamp),
    help="Only those since this time, or within this duration.",
)
until_option = click.option(
    "--until",
    callback=create_parser_callback(parse_timestamp),
    help="Only those before this time, or more than this duration ago.",
)


def validate_explicit_filter(message_filter: MessageFilter) -> None:
    if not message_filter.is_explicit:
        raise click.UsageError("specify IDs, a filter such as --status, or --all")


def add_filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the ID argument and the filter options to `command`, which receives `message_filter`."""

    @click.argument("ids", metavar="[ID]...", nargs=-1)
    @status_option
    @since_option
    @until_option
    @click.option("--subject", help="Filter by subject. Accepts the wildcards * and >.")
    @click.option("--name", "request_name", help="Filter queued requests by name.")
    @click.option("--all", "select_all", is_flag=True, help="Select all.")
    @functools.wraps(command)
    def call_with_filter(**arguments: Any) -> None:
        message_filter = MessageFilter(**{name: arguments.pop(name) for name in _FILTER_FIELDS})
        if message_filter.select_all and message_filter.ids:
            raise click.UsageError("specify IDs or --all, not both")
        command(message_filter=message_filter, **arguments)

    return call_with_filter
