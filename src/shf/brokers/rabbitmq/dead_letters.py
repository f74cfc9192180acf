"""Reads, replays and deletes the messages of a subscription's dead-letter queue."""

from collections.abc import Sequence
from typing import Self, override

from aiormq.abc import DeliveredMessage

from shf.brokers.base import DeadLetterCursor
from shf.brokers.rabbitmq.codec import (
    COPY_HEADER,
    decode_dead_letter,
    encode_republish,
    get_dead_letter_fingerprint,
)
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_browser import QueueBrowser
from shf.brokers.rabbitmq.queue_lock import QueueLock
from shf.brokers.rabbitmq.topology import Topology, get_dead_letter_queue_name
from shf.config import SubscriptionConfig
from shf.core.models import DeadLetter


class RabbitMQDeadLetterCursor(QueueBrowser, DeadLetterCursor):
    """The ID of a dead letter is its `message_id`."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        ids: Sequence[str],
        topology: Topology,
        publisher: Publisher,
        lock: QueueLock,
    ) -> None:
        super().__init__(get_dead_letter_queue_name(subscription), topology, publisher, lock)
        self._subscription = subscription
        self._ids = frozenset(ids)
        self._is_source_queue_ready = False
        self._delivery_tags: dict[int, int] = {}
        """By `id()` of each dead letter in the current page: a `message_id` need not be unique."""
        self._copy_ids: dict[int, object] = {}
        """Of the first copy of each dead letter, by fingerprint."""

    @property
    def is_ordered(self) -> bool:
        # An interrupted cursor reorders the queue, and sorting would need every record in memory.
        return False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[DeadLetter]:
        while (deliveries := await self.read_page()) is not None:
            self._delivery_tags, page = {}, []
            for delivery in deliveries:
                dead_letter = decode_dead_letter(delivery)
                if not self._ids or dead_letter.id in self._ids:
                    self._delivery_tags[id(dead_letter)] = delivery.delivery_tag or 0
                    page.append(dead_letter)
            if page:
                return sorted(page, key=lambda dead_letter: dead_letter.dead_lettered_at)
        raise StopAsyncIteration

    async def replay(self, dead_letters: Sequence[DeadLetter]) -> None:
        queue = self._subscription.subject
        if not self._is_source_queue_ready:
            await self._topology.ensure_source_queue(self._subscription)
            await self._topology.wait_until_durable(queue)
            self._is_source_queue_ready = True
        copies = [encode_republish(dead_letter.message, queue, retry_count=0) for dead_letter in dead_letters]
        await self._publisher.publish(queue, copies)
        await self.delete(dead_letters)

    async def delete(self, dead_letters: Sequence[DeadLetter]) -> None:
        await self.ack({self._delivery_tags[id(dead_letter)] for dead_letter in dead_letters})

    @override
    async def read_page(self) -> list[DeliveredMessage] | None:
        deliveries = await super().read_page()
        return deliveries and await self._delete_duplicates(deliveries)

    async def _delete_duplicates(self, deliveries: list[DeliveredMessage]) -> list[DeliveredMessage]:
        """Return the rest. A dead letter is stored again if its confirm was lost."""
        unique_deliveries, duplicate_tags = [], set()
        for delivery in deliveries:
            fingerprint = get_dead_letter_fingerprint(delivery)
            copy_id = (delivery.header.properties.headers or {}).get(COPY_HEADER)
            if fingerprint not in self._copy_ids:
                unique_deliveries.append(delivery)
                if fingerprint is not None:
                    self._copy_ids[fingerprint] = copy_id
            elif copy_id != self._copy_ids[fingerprint]:  # Otherwise it may be the only copy, redelivered.
                duplicate_tags.add(delivery.delivery_tag or 0)
        if duplicate_tags:
            await self.ack(duplicate_tags)
        return unique_deliveries
