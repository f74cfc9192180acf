"""Lists and settles the messages of a subscription's retry queues, by browsing one queue after another."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import override

from shf.brokers.rabbitmq.codec import MessageDecoder, RabbitMQMessage, encode_republish
from shf.brokers.rabbitmq.connection import Channel, Connection
from shf.brokers.rabbitmq.dead_letter_store import store_dead_letter
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_browser import REQUEUE_POLL_INTERVAL, QueueBrowser
from shf.brokers.rabbitmq.queue_index import QueueIndex
from shf.brokers.rabbitmq.queue_lock import QueueLock
from shf.brokers.rabbitmq.topology import Topology, get_dead_letter_queue_name
from shf.brokers.waiting_retries import RetryCursor, WaitingRetry
from shf.config import SubscriptionConfig
from shf.core.concurrency import AsyncResource
from shf.core.models import DeadLetter


class _RetryQueueBrowser(QueueBrowser):
    @override
    async def _wait_for_ready_count(self, channel: Channel, expected_count: int) -> bool:
        """The count may never be reached, as messages expire."""
        await channel.get_ready_count(self._queue)  # a round trip, since nacks have no response
        await asyncio.sleep(REQUEUE_POLL_INTERVAL)
        return True


class RabbitMQRetryCursor(RetryCursor, AsyncResource):
    def __init__(
        self,
        subscription: SubscriptionConfig,
        topology: Topology,
        publish_connection: Connection,
        get_lock: Callable[[str], QueueLock],
    ) -> None:
        self._source_queue = subscription.subject
        self._dead_letter_queue = get_dead_letter_queue_name(subscription)
        self._topology = topology
        self._publish_connection = publish_connection
        self._get_lock = get_lock
        self._publisher = Publisher(publish_connection)
        self._index = QueueIndex(subscription.subject, topology)
        self._browser: QueueBrowser | None = None
        self._store_lock = asyncio.Lock()
        self._is_store_ready = False
        self._pages = self._read_pages()

    def __aiter__(self) -> AsyncIterator[list[WaitingRetry]]:
        return self._pages

    async def aclose(self) -> None:
        try:
            await self._pages.aclose()
        finally:
            await self._publisher.aclose()

    async def load_messages(self, retries: Sequence[WaitingRetry]) -> None:
        """Each retry is read with its message."""

    async def run(self, retries: Sequence[WaitingRetry]) -> None:
        copies = []
        for message in map(_get_message, retries):
            copies.append(
                encode_republish(message, self._source_queue, message.attempt - 1, message.failures)
            )
            copies[-1].properties.message_id = message.message_id  # It identifies a duplicate of the retry.
        await self._publisher.publish(self._source_queue, copies)
        await self._ack(retries)

    async def dead_letter(self, retry: WaitingRetry, dead_letter: DeadLetter) -> bool:
        async with self._store_lock:
            if not self._is_store_ready:
                await self._index.mark_present(self._dead_letter_queue, self._publisher)
                await self._topology.ensure_queue(self._dead_letter_queue)
                self._is_store_ready = True
        await store_dead_letter(dead_letter, self._dead_letter_queue, self._topology, self._publisher)
        await self._ack([retry])
        return True

    async def _ack(self, retries: Sequence[WaitingRetry]) -> None:
        assert self._browser is not None
        await self._browser.ack({message.delivery_tag for message in map(_get_message, retries)})

    async def _read_pages(self) -> AsyncGenerator[list[WaitingRetry]]:
        await self._index.refresh()
        decoder = MessageDecoder(self._source_queue)
        # Longest delay first: a message that fails again moves to a queue that has been read.
        for queue in reversed(self._index.get_retry_queue_names()):
            if not await self._topology.get_ready_count(queue):
                continue
            publisher = Publisher(self._publish_connection)
            browser = self._browser = _RetryQueueBrowser(
                queue, self._topology, publisher, self._get_lock(queue)
            )
            async with browser.open():
                while deliveries := await browser.read_page():
                    yield [
                        WaitingRetry.from_message(message, message.next_attempt_at, may_be_held=False)
                        for message in map(decoder.decode, deliveries)
                    ]


def _get_message(retry: WaitingRetry) -> RabbitMQMessage:
    assert isinstance(retry.message, RabbitMQMessage)
    return retry.message
