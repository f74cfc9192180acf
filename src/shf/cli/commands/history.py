"""`shf history`: shows the attempts that were made to deliver messages."""

from contextlib import aclosing
from pathlib import Path
from typing import Any

import click

from shf.brokers.base import Broker
from shf.cli.bootstrap import run_with_broker
from shf.cli.errors import BadInputError
from shf.cli.filter_options import since_option, status_option, until_option
from shf.cli.options import conf_option, create_parser_callback, json_option, subscription_argument
from shf.cli.output import create_page_printer
from shf.config import SubscriptionConfig
from shf.core.encoding import escape_unprintable
from shf.history.format import HistoryRecord
from shf.history.reader import HistoryDisabledError, HistoryQuery, HistoryReader, parse_sequence

MAX_DISPLAYED_RESPONSE_LENGTH = 80

_ROW_TEMPLATE = "{:<24}  {:<15}  {:<12}  {:>7}  {:<9}  {:>8}  {}"
_TABLE_HEADER = _ROW_TEMPLATE.format("TIME", "SEQUENCE", "ID", "ATTEMPT", "OUTCOME", "DURATION", "RESULT")


@click.command("history")
@subscription_argument
@conf_option
@json_option
@click.option("--id", help="Only the messages with this value of history.id, or this Idempotency-Key.")
@click.option(
    "--sequence",
    callback=create_parser_callback(parse_sequence),
    help="Only the message with this stream sequence or entry ID.",
)
@status_option
@since_option
@until_option
def command(subscription_name: str, config_path: Path | None, as_json: bool, **conditions: Any) -> None:
    """Show each attempt to deliver a subscription's messages, oldest first. No running daemon is needed."""
    print_page = create_page_printer(_TABLE_HEADER, _format_row, as_json=as_json)

    async def print_records(broker: Broker, subscription: SubscriptionConfig) -> bool:
        has_records = False
        reader = HistoryReader(broker, subscription)
        async with aclosing(reader.find_records(HistoryQuery(**conditions))) as pages:
            async for page in pages:
                print_page(page)
                has_records = True
        return has_records

    try:
        if not run_with_broker(config_path, subscription_name, print_records) and not as_json:
            click.echo("No attempts match." if any(conditions.values()) else "No attempts are recorded.")
    except HistoryDisabledError as error:
        raise BadInputError(escape_unprintable(str(error))) from None


def _format_row(record: HistoryRecord) -> str:
    summary = record.to_summary_dict()
    duration = "-" if record.duration is None else f"{record.duration / 1000:,.0f}ms"
    result = record.reason or (f"status {record.status}" if record.status else "")
    if record.response:
        result += f": {record.response[:MAX_DISPLAYED_RESPONSE_LENGTH].strip()}"
    cells = summary["time"], record.sequence, record.custom_id or "-", record.attempt, record.outcome
    return escape_unprintable(_ROW_TEMPLATE.format(*cells, duration, result).rstrip())
