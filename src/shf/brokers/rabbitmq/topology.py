"""Names, declares and inspects queues. Names and arguments are a stored format: see docs/rabbitmq.md."""

import asyncio
import hashlib
import re
from time import monotonic
from typing import Any

from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.rabbitmq.connection import Connection, ignore_delivery
from shf.brokers.rabbitmq.errors import NotFoundError, PreconditionFailedError
from shf.config import SubscriptionConfig

DEFAULT_BINDING_KEY = "#"
# RabbitMQ 4 drops a message after 20 deliveries. Its -1 for "no limit" makes RabbitMQ 3 drop it after one.
QUORUM_QUEUE_ARGUMENTS: dict[str, Any] = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
_STREAM_PROBE_ARGUMENTS: dict[str, Any] = {"x-stream-offset": "next"}
# RabbitMQ records a new quorum queue on disk only after a second. A crash before that can lose messages
# that the queue has confirmed.
QUEUE_DURABILITY_DELAY = 1.5
MAX_MISSING_QUEUE_POLL_INTERVAL = 600.0
MAX_BACKGROUND_TASKS = 4


def hash_queue_name(queue: str) -> str:
    return hashlib.sha256(queue.encode()).hexdigest()[:10]


def get_auxiliary_queue_name(source_queue: str, suffix: str) -> str:
    slug = re.sub(r"[^A-Za-z0-9]+", "-", source_queue).strip("-")[:40]
    return f"shf.{slug}_{hash_queue_name(source_queue)}.{suffix}"


def get_retry_queue_name(source_queue: str, tier_ms: int) -> str:
    return get_auxiliary_queue_name(source_queue, f"retry.{tier_ms}ms")


def get_rate_state_queue_name(subscription: SubscriptionConfig) -> str:
    return f"shf.{subscription.storage_id}.rate"


def get_dead_letter_queue_name(subscription: SubscriptionConfig) -> str:
    return f"shf.{subscription.storage_id}.dead"


class Topology:
    """Remembers what it has seen of each queue."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.background_work = asyncio.Semaphore(MAX_BACKGROUND_TASKS)
        """Keeps optional bookkeeping from delaying the start of many subscriptions."""
        self._durable_at: dict[str, float] = {}
        self._missing_periods: dict[str, tuple[float, float]] = {}
        """For each missing queue: when it was first and last found missing."""

    async def wait_until_durable(self, queue: str) -> None:
        """Wait until `QUEUE_DURABILITY_DELAY` seconds after this process first saw `queue`.

        That includes a queue that already existed, since another process may have just declared it.
        """
        if (delay := self._durable_at.get(queue, 0) - monotonic()) > 0:
            await asyncio.sleep(delay)

    def invalidate(self, queue: str) -> None:
        """Treat the next queue with this name as new."""
        self._durable_at.pop(queue, None)

    async def get_ready_count(self, queue: str) -> int | None:
        """Return the number of ready messages in `queue`, or None if it does not exist.

        RabbitMQ logs an error if it does not exist. AMQP has no other way to find that out.
        """
        try:
            async with self.connection.borrow_channel() as channel:
                ready_count = await channel.get_ready_count(queue)
        except NotFoundError:
            self.invalidate(queue)
            now = monotonic()
            self._missing_periods[queue] = self._missing_periods.get(queue, (now, now))[0], now
            return None
        self._missing_periods.pop(queue, None)
        self._durable_at.setdefault(queue, monotonic() + QUEUE_DURABILITY_DELAY)
        return ready_count

    async def poll_ready_count(self, queue: str) -> int | None:
        """Like `get_ready_count`, with exponential backoff while `queue` is missing."""
        if period := self._missing_periods.get(queue):
            first_time, last_time = period
            if monotonic() < last_time + min(last_time - first_time, MAX_MISSING_QUEUE_POLL_INTERVAL):
                return None
        return await self.get_ready_count(queue)

    async def ensure_queue(self, queue: str, arguments: dict[str, Any] | None = None) -> bool:
        """Declare `queue` as a quorum queue and return True, or return False if it exists."""
        if await self.get_ready_count(queue) is not None:
            return False
        arguments = QUORUM_QUEUE_ARGUMENTS | (arguments or {})
        async with self.connection.borrow_channel() as channel:
            await channel.call(channel.raw.queue_declare(queue, durable=True, arguments=arguments))
        self._missing_periods.pop(queue, None)
        self._durable_at[queue] = monotonic() + QUEUE_DURABILITY_DELAY
        return True

    async def ensure_source_queue(self, subscription: SubscriptionConfig) -> bool:
        """Declare and bind the queue that `subscription` consumes. Return whether it is new."""
        await self.validate_exchange(subscription)
        queue = subscription.subject
        is_new = await self.ensure_queue(queue)
        if subscription.exchange:
            routing_key = subscription.routing_key or DEFAULT_BINDING_KEY
            async with self.connection.borrow_channel() as channel:
                await channel.call(channel.raw.queue_bind(queue, subscription.exchange, routing_key))
        return is_new

    async def validate_queue_type(self, queue: str) -> None:
        """Raise NonRetryableBrokerError if `queue` is a stream.

        AMQP does not report a queue's type, but only a stream accepts a consumer with an offset. For any
        other queue, RabbitMQ logs an error.
        """
        async with self.connection.open_temporary_channel() as channel:
            await channel.call(channel.raw.basic_qos(prefetch_count=1))
            try:
                await channel.call(
                    channel.raw.basic_consume(queue, ignore_delivery, arguments=_STREAM_PROBE_ARGUMENTS)
                )
            except PreconditionFailedError:
                return
        raise NonRetryableBrokerError(
            f"{queue} is a stream, which does not record acks, so shf would miss messages: "
            "use a quorum queue that is bound to the same exchange"
        )

    async def validate_exchange(self, subscription: SubscriptionConfig) -> None:
        """Raise NonRetryableBrokerError if `subscription` names an exchange that does not exist."""
        if not (exchange := subscription.exchange):
            return
        async with self.connection.borrow_channel() as channel:
            try:
                await channel.call(channel.raw.exchange_declare(exchange, passive=True))
            except NotFoundError:
                raise NonRetryableBrokerError(
                    f"the exchange {exchange} does not exist: declare it first, as shf cannot know its type"
                ) from None
