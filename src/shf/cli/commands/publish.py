"""`shf publish`."""

import asyncio
import codecs
import os
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import click

from shf.brokers.base import Broker
from shf.brokers.errors import BrokerError
from shf.cli.bootstrap import run_with_broker
from shf.cli.errors import BadInputError
from shf.cli.options import conf_option, header_option, subscription_argument
from shf.cli.output import pluralize, show_progress
from shf.config import SubscriptionConfig
from shf.core.models import HeaderPairs

# The highest max_payload that a NATS server allows.
MAX_MESSAGE_BYTES = 64 * 2**20
READ_CHUNK_BYTES = 2**20
PUBLISH_BATCH_SIZE = 1000


@click.command("publish")
@subscription_argument
@click.argument("data", required=False)
@conf_option
@click.option("--subject", help="The message's subject, for a subscription with wildcards.")
@header_option
@click.option("--lines", is_flag=True, help="Publish each non-empty line as a message.")
def command(
    subscription_name: str,
    data: str | None,
    config_path: Path | None,
    subject: str | None,
    headers: HeaderPairs,
    lines: bool,
) -> None:
    """Publish DATA, or else standard input, to a subscription's stream or queue."""
    if lines and any(header.lower() == "nats-msg-id" for header, _ in headers):
        raise click.UsageError(
            "--lines cannot be combined with Nats-Msg-Id: the server would drop the later lines as duplicates"
        )

    async def publish_input(broker: Broker, subscription: SubscriptionConfig) -> int:
        # Python's default handler would wait for the thread that reads standard input.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        published_count = 0
        with show_progress("Publishing", None, show=lines and not sys.stdin.isatty()) as advance:
            async for batch in (_batch_lines if lines else _join_chunks)(_read_chunks(data)):
                try:
                    await broker.publish(subscription, subject, headers, batch)
                except BrokerError as error:
                    if published_count or len(batch) > 1:
                        progress_note = (
                            f"the first {published_count:,} messages are stored, "
                            f"and some of the next {len(batch):,} may be"
                        )
                        raise BrokerError(f"{error} ({progress_note})") from None
                    raise
                published_count += len(batch)
                advance(len(batch))
        return published_count

    click.echo(
        f"Published {pluralize(run_with_broker(config_path, subscription_name, publish_input), 'message')}."
    )


async def _read_chunks(data: str | None) -> AsyncIterator[bytes]:
    if data is not None:
        yield os.fsencode(data)
        return
    while chunk := await asyncio.to_thread(os.read, sys.stdin.fileno(), READ_CHUNK_BYTES):
        yield chunk


async def _join_chunks(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    """Yield one batch, whose only payload is all of `chunks`."""
    payload = bytearray()
    async for chunk in chunks:
        payload += chunk
        _check_message_size(payload)
    yield [bytes(payload)]


async def _batch_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    """Yield batches of lines as soon as they are complete, so that a slow pipe does not delay them."""
    partial_line = bytearray()
    async for chunk in chunks:
        complete_lines, newline, remainder = chunk.rpartition(b"\n")
        if newline:
            payloads = _split_lines(bytes(partial_line) + complete_lines)
            partial_line.clear()
            for start in range(0, len(payloads), PUBLISH_BATCH_SIZE):
                yield payloads[start : start + PUBLISH_BATCH_SIZE]
        partial_line += remainder
        _check_message_size(partial_line)
    if last_payloads := _split_lines(bytes(partial_line)):
        yield last_payloads


def _split_lines(text: bytes) -> list[bytes]:
    lines = (line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r") for line in text.split(b"\n"))
    return [line for line in lines if line]


def _check_message_size(payload: bytearray) -> None:
    if len(payload) > MAX_MESSAGE_BYTES:
        raise BadInputError(f"a message exceeds the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
