"""The retry queues: one TTL queue for each delay tier, declared on first use.

A queue expires messages only at its head, so the messages of one queue must have similar delays.
"""

import asyncio
import bisect
from time import monotonic

from shf.brokers.errors import BrokerError
from shf.brokers.rabbitmq.codec import OutgoingMessage
from shf.brokers.rabbitmq.errors import ConfirmTimeoutError, NotFoundError
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_index import QueueIndex
from shf.brokers.rabbitmq.topology import Topology, get_retry_queue_name

DELAY_TIERS_MS: list[int] = [
    base * 10**exponent for exponent in range(10) for base in (10, 15, 22, 33, 47, 68)
]
"""From 10 ms to two years."""
MIN_DELAY_RATIO = 0.8

# RabbitMQ counts an expired message in neither queue while it moves it to the source queue.
DEAD_LETTER_TRANSFER_TIME = 1.0
MAX_DEAD_LETTER_TRANSFER_TIME = 10.0
# A crash while a quorum queue is being declared can leave it without a leader. The next tier replaces it.
UNRESPONSIVE_QUEUE_COOLDOWN = 600.0


def get_delay_tier(delay: float) -> int:
    """Return the tier for `delay` seconds: the maximum wait in milliseconds, within 20% of `delay`."""
    index = bisect.bisect_left(DELAY_TIERS_MS, delay * 1000 * MIN_DELAY_RATIO)
    return DELAY_TIERS_MS[min(index, len(DELAY_TIERS_MS) - 1)]


class DelayQueues:
    def __init__(
        self, source_queue: str, index: QueueIndex, topology: Topology, publisher: Publisher
    ) -> None:
        self._index = index
        self._source_queue = source_queue
        self._topology = topology
        self._publisher = publisher
        self._declare_lock = asyncio.Lock()
        self._declared_tiers: set[int] = set()
        self._cooldown_deadlines: dict[int, float] = {}
        self._delayed_count = self._redelivery_count = 0
        self._last_delayed_at = 0.0
        """When a message was last known to be in a retry queue."""

    @property
    def is_in_use(self) -> bool:
        return bool(self._index.tiers_ms)

    @property
    def in_transit_count(self) -> int:
        """If the retry queues are empty: the messages that left them recently and have not arrived here.

        Another process may have received them.
        """
        is_recent = monotonic() - self._last_delayed_at < MAX_DEAD_LETTER_TRANSFER_TIME
        return self._delayed_count if is_recent else 0

    async def publish(self, message: OutgoingMessage, delay: float, due_at: float) -> None:
        """Store `message` in the retry queue for `delay`, to expire at `due_at` on the monotonic clock."""
        tier_ms = get_delay_tier(delay)
        while self._cooldown_deadlines.get(tier_ms, 0) > monotonic() and tier_ms != DELAY_TIERS_MS[-1]:
            tier_ms = DELAY_TIERS_MS[DELAY_TIERS_MS.index(tier_ms) + 1]
        queue = get_retry_queue_name(self._source_queue, tier_ms)
        if tier_ms not in self._declared_tiers:
            await self._declare_queue(queue, tier_ms)
        await self._topology.wait_until_durable(queue)
        message.properties.expiration = str(max(1, round(min(tier_ms, (due_at - monotonic()) * 1000))))
        # Count it first, because it can be redelivered before it is confirmed.
        self._delayed_count += 1
        try:
            await self._publisher.publish(queue, [message])
        except BrokerError as error:
            self._delayed_count -= 1
            if isinstance(error, NotFoundError):
                self._declared_tiers.discard(tier_ms)
                self._topology.invalidate(queue)
            elif isinstance(error, ConfirmTimeoutError):
                self._cooldown_deadlines[tier_ms] = monotonic() + UNRESPONSIVE_QUEUE_COOLDOWN
            raise
        self._last_delayed_at = monotonic()

    def record_redelivery(self) -> None:
        self._redelivery_count += 1
        self._delayed_count = max(0, self._delayed_count - 1)

    async def count_messages(self) -> int:
        """Return the number of messages in the retry queues, from all processes."""
        await self._index.refresh()
        previous_redelivery_count = self._redelivery_count
        total_count = 0
        for queue in self._index.get_retry_queue_names():
            total_count += await self._topology.get_ready_count(queue) or 0
        if total_count:
            self._delayed_count = max(0, total_count - (self._redelivery_count - previous_redelivery_count))
            self._last_delayed_at = monotonic()
        return total_count

    async def _declare_queue(self, queue: str, tier_ms: int) -> None:
        async with self._declare_lock:
            if tier_ms in self._declared_tiers:
                return
            await self._index.add_tier(tier_ms, self._publisher)
            arguments = {
                "x-message-ttl": tier_ms,
                "x-dead-letter-exchange": "",
                "x-dead-letter-routing-key": self._source_queue,
                # Without both of these, a message is lost if the source queue cannot accept it on expiry.
                "x-dead-letter-strategy": "at-least-once",
                "x-overflow": "reject-publish",
            }
            await self._topology.ensure_queue(queue, arguments)
            self._declared_tiers.add(tier_ms)
