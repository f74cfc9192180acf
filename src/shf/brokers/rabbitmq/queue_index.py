"""Records which auxiliary queues exist, in an index queue with one message for each entry.

AMQP cannot list queues, and RabbitMQ logs an error for each lookup of a missing one. An entry is a delay
tier in milliseconds, or the name of an optional queue with `PRESENT_PREFIX` or `ABSENT_PREFIX`.
"""

import asyncio
import random
from time import monotonic

from pamqp.commands import Basic

from shf.brokers.rabbitmq.codec import OutgoingMessage
from shf.brokers.rabbitmq.errors import NotFoundError
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.topology import Topology, get_auxiliary_queue_name, get_retry_queue_name

PRESENT_PREFIX = b"+"
ABSENT_PREFIX = b"-"
READ_TIMEOUT = 3.0
MAX_READ_RETRY_DELAY = 0.1


class QueueIndex:
    """A reader gets the entries without acking them, which hides them from others until it has finished."""

    def __init__(self, source_queue: str, topology: Topology) -> None:
        self.queue = get_auxiliary_queue_name(source_queue, "delays")
        self._source_queue = source_queue
        self._topology = topology
        self._read_lock = asyncio.Lock()
        self._add_lock = asyncio.Lock()
        self._entries: set[bytes] = set()
        self._last_read_count = 0

    @property
    def tiers_ms(self) -> set[int]:
        return {int(entry) for entry in self._entries if entry.isdigit()}

    def get_retry_queue_names(self) -> list[str]:
        return [get_retry_queue_name(self._source_queue, tier_ms) for tier_ms in sorted(self.tiers_ms)]

    def is_present(self, queue: str) -> bool:
        return PRESENT_PREFIX + queue.encode() in self._entries

    def is_absent(self, queue: str) -> bool:
        """Return whether `queue` was found missing and never used since. False means that it may exist."""
        return ABSENT_PREFIX + queue.encode() in self._entries and not self.is_present(queue)

    async def add_tier(self, tier_ms: int, publisher: Publisher) -> None:
        await self._add_entry(b"%d" % tier_ms, publisher)

    async def mark_present(self, queue: str, publisher: Publisher) -> None:
        """Call this before storing anything in the optional `queue`."""
        if not self.is_present(queue):
            await self._add_entry(PRESENT_PREFIX + queue.encode(), publisher)

    async def record_existence(self, queue: str, publisher: Publisher) -> None:
        """Look up the optional `queue` and add an entry for it, unless it is recorded as present."""
        if not self.is_present(queue):
            is_missing = await self._topology.get_ready_count(queue) is None
            prefix = ABSENT_PREFIX if is_missing else PRESENT_PREFIX
            await self._add_entry(prefix + queue.encode(), publisher)

    async def refresh(self, timeout: float = READ_TIMEOUT) -> bool:
        """Read the entries. Return False if another reader still holds some after `timeout` seconds."""
        deadline = monotonic() + timeout
        async with self._read_lock:
            try:
                while monotonic() < deadline:
                    if await self._read_entries(skip_if_busy=True):
                        return True
                    # Random, so that two readers do not collide again.
                    await asyncio.sleep(random.uniform(0, MAX_READ_RETRY_DELAY))
                await self._read_entries(skip_if_busy=False)
            except NotFoundError:
                self._last_read_count = 0
                return True
        return False

    async def _add_entry(self, entry: bytes, publisher: Publisher) -> None:
        async with self._add_lock:
            await self._topology.ensure_queue(self.queue)
            await self.refresh()
            if entry not in self._entries:
                await publisher.publish(self.queue, [OutgoingMessage(entry, Basic.Properties())])
                self._entries.add(entry)

    async def _read_entries(self, *, skip_if_busy: bool) -> bool:
        """Return False if another reader holds entries. A quorum queue counts that one as a consumer."""
        async with self._topology.connection.borrow_channel() as channel:
            queue_info = await channel.inspect_queue(self.queue)
        if queue_info.consumer_count and skip_if_busy:
            return False
        if (entry_count := queue_info.message_count or 0) == self._last_read_count:
            return True
        async with self._topology.connection.open_temporary_channel() as channel:
            for _ in range(entry_count):
                message = await channel.call(channel.raw.basic_get(self.queue))
                if isinstance(message.delivery, Basic.GetEmpty):
                    return False
                self._entries.add(message.body)
        self._last_read_count = entry_count
        return True
