"""Broadcasts heartbeats through a fanout exchange, to an exclusive queue for each process."""

import asyncio
import secrets
from collections.abc import Callable

from aiormq.abc import DeliveredMessage

from shf.brokers.rabbitmq.connection import Channel, Connection
from shf.core.concurrency import gather_or_cancel

HEARTBEAT_EXCHANGE = "shf.heartbeats"
MAX_QUEUED_HEARTBEATS = 1000


async def exchange_heartbeats(
    consume_connection: Connection,
    publish_connection: Connection,
    outgoing: asyncio.Queue[bytes],
    on_heartbeat: Callable[[bytes], None],
) -> None:
    def on_delivery(delivery: DeliveredMessage) -> None:
        on_heartbeat(delivery.body)

    async with (
        consume_connection.open_temporary_channel() as consume_channel,
        publish_connection.open_temporary_channel() as publish_channel,
    ):
        queue = await _declare_queue(consume_channel)
        await consume_channel.consume(queue, 0, on_delivery, no_ack=True)
        await consume_channel.call(consume_channel.raw.queue_bind(queue, HEARTBEAT_EXCHANGE))
        await gather_or_cancel(
            [
                consume_channel.raise_on_end(),
                publish_channel.raise_on_end(),
                _run_publish_loop(publish_channel, outgoing),
            ]
        )


async def _declare_queue(channel: Channel) -> str:
    """Declare the exchange and this process's queue, and return the queue's name."""
    queue = f"{HEARTBEAT_EXCHANGE}.{secrets.token_hex(8)}"
    await channel.call(channel.raw.exchange_declare(HEARTBEAT_EXCHANGE, exchange_type="fanout", durable=True))
    await channel.call(
        channel.raw.queue_declare(
            queue, exclusive=True, auto_delete=True, arguments={"x-max-length": MAX_QUEUED_HEARTBEATS}
        )
    )
    return queue


async def _run_publish_loop(channel: Channel, outgoing: asyncio.Queue[bytes]) -> None:
    while True:
        heartbeat = await outgoing.get()
        await channel.call(channel.raw.basic_publish(heartbeat, exchange=HEARTBEAT_EXCHANGE))
