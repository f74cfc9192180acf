"""Reads a queue's messages, and leaves them in it unless they are deleted.

AMQP cannot browse a queue. A browser receives each message without acking it, and requeues those that it
has not deleted only at its end. It receives one twice only if a cluster's nodes lose contact.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import batched, groupby
from time import monotonic
from typing import Self

from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic

from shf.brokers.errors import BrokerError
from shf.brokers.rabbitmq.connection import Channel
from shf.brokers.rabbitmq.consumer_channel import ACK_PROPAGATION_DELAY
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_lock import QueueLock
from shf.brokers.rabbitmq.topology import Topology
from shf.core.concurrency import TaskSet, gather_or_cancel, wait_for_event

MIN_PAGE_SIZE = 32
MAX_PAGE_SIZE = 256
MAX_PAGE_BYTES = 2**20
# A quorum queue preserves the order of at most this many messages that one nack requeues.
MESSAGES_PER_NACK = 32
# With 32 unconfirmed commands, a channel merges its nacks.
NACKS_PER_WRITE = 16
RECEIVE_TIMEOUT = 1.0
REQUEUE_TIMEOUT = 10.0
REQUEUE_POLL_INTERVAL = 0.002
REQUEUE_ON_CLOSE_TIMEOUT = 2.0


class QueueBrowser:
    def __init__(self, queue: str, topology: Topology, publisher: Publisher, lock: QueueLock) -> None:
        """The browser closes `publisher`."""
        self._queue = queue
        self._topology = topology
        self._publisher = publisher
        self._lock = lock
        self._channel: Channel | None = None
        self._is_started = False
        self._page_size = MIN_PAGE_SIZE
        self._unread_count = 0
        self._retained_count = 0
        """The messages that existed at the start and were not deleted."""
        self._received: list[DeliveredMessage] = []
        self._unacked: dict[int, str | None] = {}
        """The consumer tag of each delivery tag, oldest first."""
        self._last_ack_at = 0.0
        self._tasks = TaskSet(on_error=lambda _: None)  # The caller raises the error of its task.

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        try:
            yield self
        except GeneratorExit:
            # The caller is an async generator that was closed early, which is not a failure.
            await self._requeue_in_order()
            raise
        else:
            await self._requeue_in_order()
        finally:
            await self._release_despite_cancellation()

    async def read_page(self) -> list[DeliveredMessage] | None:
        """Return None at the end."""
        if not self._is_started:
            await self._start()
        return await self._receive_page() or None

    async def ack(self, tags: set[int]) -> None:
        """Delete the messages that have `tags`."""
        assert self._channel is not None
        tags = {tag for tag in tags if tag in self._unacked}
        for tag in tags:
            del self._unacked[tag]
        self._retained_count -= len(tags)
        self._channel.write(Basic.Ack(tag) for tag in sorted(tags))
        self._last_ack_at = monotonic()
        await self._channel.get_ready_count(self._queue)  # a round trip, since acks have no response

    async def _start(self) -> None:
        self._is_started = True
        if await self._topology.get_ready_count(self._queue) is not None:
            await self._lock.acquire(self, self._publisher)
            self._channel = await self._topology.connection.open_channel()
            self._unread_count = self._retained_count = await self._channel.get_ready_count(self._queue)

    async def _receive_page(self) -> list[DeliveredMessage]:
        """Return an empty list at the end."""
        channel, page_size = self._channel, min(self._unread_count, self._page_size)
        if channel is None or page_size <= 0:
            return []
        page_complete = asyncio.Event()

        def on_delivery(delivery: DeliveredMessage) -> None:
            self._received.append(delivery)
            if len(self._received) >= page_size:
                page_complete.set()

        consumer_tag = await channel.consume(self._queue, page_size, on_delivery)
        while not await wait_for_event(RECEIVE_TIMEOUT, page_complete):
            if not await channel.get_ready_count(self._queue):
                break
        await channel.cancel_consumer(consumer_tag)
        # A delivery that arrives after this belongs to the next page.
        deliveries, self._received = self._received, []
        self._unread_count = self._unread_count - len(deliveries) if deliveries else 0
        self._unacked |= {delivery.delivery_tag or 0: delivery.consumer_tag for delivery in deliveries}
        max_body_bytes = max([len(delivery.body) for delivery in deliveries], default=0)
        self._page_size = max(MIN_PAGE_SIZE, min(MAX_PAGE_SIZE, MAX_PAGE_BYTES // (max_body_bytes + 1)))
        return deliveries

    async def _requeue_in_order(self) -> None:
        """Requeue a few messages with each nack, since closing the channel would shuffle the messages."""
        if (channel := self._channel) is None:
            return
        # Requeued messages go behind those that were not received, so receive the rest first.
        while await self.read_page() is not None:
            pass
        await self._wait_for_ack_propagation()
        # A nack that spans several consumers would become one command for each.
        all_groups = (
            group
            for _, tags in groupby(self._unacked, self._unacked.get)
            for group in batched(tags, MESSAGES_PER_NACK, strict=False)
        )
        for groups in batched(all_groups, NACKS_PER_WRITE, strict=False):
            expected_count = await channel.get_ready_count(self._queue) + sum(map(len, groups))
            channel.write(Basic.Nack(group[-1], multiple=True, requeue=True) for group in groups)
            if not await self._wait_for_ready_count(channel, expected_count):
                return

    async def _wait_for_ready_count(self, channel: Channel, expected_count: int) -> bool:
        """Return False if the queue has fewer ready messages after `REQUEUE_TIMEOUT` seconds."""
        deadline = monotonic() + REQUEUE_TIMEOUT
        while await channel.get_ready_count(self._queue) < expected_count:
            if monotonic() > deadline:
                return False
            await asyncio.sleep(REQUEUE_POLL_INTERVAL)
        return True

    async def _wait_for_ack_propagation(self) -> None:
        await asyncio.sleep(self._last_ack_at + ACK_PROPAGATION_DELAY - monotonic())

    async def _release_despite_cancellation(self) -> None:
        """Raise a cancellation only after `_release`, whose duration is bounded, has finished."""
        cancellation = None
        task = self._tasks.spawn(self._release())
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
        task.result()
        if cancellation is not None:
            raise cancellation

    async def _release(self) -> None:
        try:
            await gather_or_cancel([self._publisher.aclose(), self._close_channel()])
        finally:
            await self._lock.release(self)

    async def _close_channel(self) -> None:
        if self._channel is None:
            return
        await self._wait_for_ack_propagation()
        await self._channel.close()
        # The queue requeues a closed channel's messages asynchronously, and the next browser would miss them.
        with suppress(BrokerError, TimeoutError):
            async with (
                asyncio.timeout(REQUEUE_ON_CLOSE_TIMEOUT),
                self._topology.connection.open_temporary_channel() as channel,
            ):
                await self._wait_for_ready_count(channel, self._retained_count)
