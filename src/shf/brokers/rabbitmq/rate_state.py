"""Stores a subscription's rate state as the only message of a queue, which the first `save` declares."""

import asyncio
import random
from time import monotonic

from pamqp.commands import Basic

from shf.brokers.base import RateStateStore
from shf.brokers.errors import BrokerError
from shf.brokers.rabbitmq.codec import OutgoingMessage
from shf.brokers.rabbitmq.connection import Connection
from shf.brokers.rabbitmq.errors import NotFoundError
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_index import QueueIndex
from shf.brokers.rabbitmq.topology import Topology, get_rate_state_queue_name
from shf.config import SubscriptionConfig

QUEUE_ARGUMENTS = {"x-max-length": 1, "x-overflow": "drop-head"}
READ_TIMEOUT = 1.0
INDEX_READ_TIMEOUT = 0.5
MAX_READ_RETRY_DELAY = 0.05


class RabbitMQRateStateStore(RateStateStore):
    """A read does not ack the message, which hides it from other readers until the channel closes."""

    def __init__(
        self, subscription: SubscriptionConfig, topology: Topology, publish_connection: Connection
    ) -> None:
        self._queue = get_rate_state_queue_name(subscription)
        self._index = QueueIndex(subscription.subject, topology)
        self._topology = topology
        self._publish_connection = publish_connection

    async def load(self) -> bytes | None:
        if await self._is_queue_absent():
            return None
        deadline = monotonic() + READ_TIMEOUT
        while True:
            try:
                value, has_other_reader = await self._read_last_message()
            except NotFoundError:
                return None
            if value is not None or not has_other_reader:
                return value
            if monotonic() > deadline:
                raise BrokerError(
                    f"another consumer has held the message in {self._queue} for {READ_TIMEOUT:g}s"
                )
            # Random, so that two readers do not collide again.
            await asyncio.sleep(random.uniform(0, MAX_READ_RETRY_DELAY))

    async def save(self, value: bytes) -> None:
        async with Publisher(self._publish_connection) as publisher:
            await self._index.mark_present(self._queue, publisher)
            await self._topology.ensure_queue(self._queue, QUEUE_ARGUMENTS)
            await publisher.publish(self._queue, [OutgoingMessage(value, Basic.Properties())])

    async def _is_queue_absent(self) -> bool:
        """Use the index, because RabbitMQ logs an error for a lookup of a missing queue."""
        if self._index.is_present(self._queue):
            return False
        return await self._index.refresh(INDEX_READ_TIMEOUT) and self._index.is_absent(self._queue)

    async def _read_last_message(self) -> tuple[bytes | None, bool]:
        """Return the value, and whether another reader holds it: a quorum queue counts it as a consumer."""
        async with self._topology.connection.open_temporary_channel() as channel:
            queue_info = await channel.inspect_queue(self._queue)
            value = None
            # An older message that a reader requeued during a `save` precedes the new one.
            for _ in range(queue_info.message_count or 0):
                message = await channel.call(channel.raw.basic_get(self._queue))
                if isinstance(message.delivery, Basic.GetEmpty):
                    return None, True
                value = message.body
            return value, bool(queue_info.consumer_count)
