"""The `Broker` implementation for RabbitMQ."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from shf.brokers.base import Backlog, Broker, BrokerStats, ConsumerInfo
from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.brokers.rabbitmq.codec import MAX_SHORT_STRING_BYTES, encode_message, is_short_string
from shf.brokers.rabbitmq.connection import CALL_TIMEOUT, Connection
from shf.brokers.rabbitmq.consumer import RabbitMQConsumer
from shf.brokers.rabbitmq.dead_letters import RabbitMQDeadLetterCursor
from shf.brokers.rabbitmq.errors import NotFoundError
from shf.brokers.rabbitmq.heartbeats import exchange_heartbeats
from shf.brokers.rabbitmq.nodes import NodeList
from shf.brokers.rabbitmq.probes import find_binding_warnings, validate_source_access, validate_storage
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_index import QueueIndex
from shf.brokers.rabbitmq.queue_lock import QueueLock
from shf.brokers.rabbitmq.rate_state import RabbitMQRateStateStore
from shf.brokers.rabbitmq.topology import Topology, get_dead_letter_queue_name
from shf.brokers.rabbitmq.waiting_retries import RabbitMQRetryCursor
from shf.config import ForwarderConfig, RabbitMQConfig, SubscriptionConfig
from shf.core.concurrency import gather_or_cancel
from shf.core.models import HeaderPairs


class RabbitMQBroker(Broker):
    """Uses one connection for consuming and one for publishing.

    During a memory or disk alarm, RabbitMQ stops reading from a connection that publishes, and the acks
    that would free resources must still reach it.
    """

    def __init__(self, config: ForwarderConfig) -> None:
        self._nodes = NodeList(config.rabbitmq or RabbitMQConfig.model_validate({}))
        self._consume_connection = Connection(self._nodes, "consuming")
        self._publish_connection = Connection(self._nodes, "publishing")
        self._topology = Topology(self._consume_connection)
        self._publishers: dict[str, Publisher] = {}
        """By source queue, for the queues that `publish` has found or declared."""
        self._queue_locks: dict[str, QueueLock] = {}
        self._polled_indexes: dict[str, QueueIndex] = {}
        """By source queue, so that `get_stats` reads the entries only when their number changes."""

    def reconfigure(self, config: ForwarderConfig) -> None:
        if config.rabbitmq is not None:
            self._nodes.reconfigure(config.rabbitmq)

    def create_consumer(self, subscription: SubscriptionConfig) -> RabbitMQConsumer:
        return RabbitMQConsumer(subscription, self._topology, Publisher(self._publish_connection))

    def create_rate_state_store(self, subscription: SubscriptionConfig) -> RabbitMQRateStateStore:
        return RabbitMQRateStateStore(subscription, self._topology, self._publish_connection)

    def open_dead_letters(
        self, subscription: SubscriptionConfig, ids: Sequence[str] = ()
    ) -> AbstractAsyncContextManager[RabbitMQDeadLetterCursor]:
        lock = self._get_queue_lock(get_dead_letter_queue_name(subscription))
        publisher = Publisher(self._publish_connection)
        return RabbitMQDeadLetterCursor(subscription, ids, self._topology, publisher, lock).open()

    def open_retries(self, subscription: SubscriptionConfig) -> RabbitMQRetryCursor:
        return RabbitMQRetryCursor(
            subscription, self._topology, self._publish_connection, self._get_queue_lock
        )

    async def validate(self, subscription: SubscriptionConfig) -> ConsumerInfo:
        await self._topology.validate_exchange(subscription)
        await validate_source_access(subscription, self._topology)
        async with Publisher(self._publish_connection) as publisher:
            await validate_storage(subscription, self._topology, publisher)
        warnings = await find_binding_warnings(subscription, self._consume_connection)
        warnings += await self._nodes.find_unusable()
        queue, get_ready_count = subscription.subject, self._topology.get_ready_count
        ready_count = await get_ready_count(queue)
        index = QueueIndex(queue, self._topology)
        is_new = await get_ready_count(index.queue) is None  # The first `connect` declares the index.
        if not is_new:
            await index.refresh()
        retry_counts = [await get_ready_count(name) or 0 for name in index.get_retry_queue_names()]
        backlog = Backlog(ready_count or 0, sum(retry_counts))
        if ready_count is None:
            return ConsumerInfo(
                "a queue that shf will declare", is_new=True, backlog=backlog, warnings=warnings
            )
        return ConsumerInfo(queue, is_new, backlog, warnings=warnings)

    async def get_stats(self, subscription: SubscriptionConfig) -> BrokerStats:
        """Avoid lookups of missing queues, for each of which RabbitMQ logs an error."""
        queue, poll_ready_count = subscription.subject, self._topology.poll_ready_count
        ready_count = await poll_ready_count(queue) or 0
        index = self._polled_indexes.setdefault(queue, QueueIndex(queue, self._topology))
        is_index_complete = await poll_ready_count(index.queue) is not None and await index.refresh()
        retry_counts = [await poll_ready_count(name) or 0 for name in index.get_retry_queue_names()]
        dead_letter_queue = get_dead_letter_queue_name(subscription)
        dead_letter_count: int | None = 0
        if subscription.stores_dead_letters or not (is_index_complete and index.is_absent(dead_letter_queue)):
            try:
                dead_letter_count = await poll_ready_count(dead_letter_queue) or 0
            except BrokerError:  # An account that may consume can lack permissions on this queue.
                dead_letter_count = None
        backlog = Backlog(ready_count, sum(retry_counts))
        return BrokerStats(
            backlog, None, dead_letter_count, excludes_unacked=True, source=queue, consumer_name=queue
        )

    async def publish(
        self,
        subscription: SubscriptionConfig,
        subject: str | None,
        headers: HeaderPairs,
        payloads: Sequence[bytes],
    ) -> None:
        """Publish directly to the queue, or to the subscription's exchange with `subject` as routing key."""
        queue = subscription.subject
        routing_key = subject or queue
        exchange = "" if routing_key == queue else subscription.exchange
        if exchange is None:
            raise NonRetryableBrokerError(f"without an `exchange`, --subject must be the queue name, {queue}")
        if not is_short_string(routing_key):
            raise NonRetryableBrokerError(
                f"--subject must be printable text of at most {MAX_SHORT_STRING_BYTES} bytes"
            )
        messages = [encode_message(headers, payload) for payload in payloads]
        if queue not in self._publishers:
            await self._topology.ensure_source_queue(subscription)
        await self._topology.wait_until_durable(queue)
        publisher = self._publishers.setdefault(queue, Publisher(self._publish_connection))
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                try:
                    await publisher.publish(routing_key, messages, exchange)
                except NotFoundError:
                    if not await self._topology.ensure_source_queue(subscription):
                        raise
                    await self._topology.wait_until_durable(queue)
                    await publisher.publish(routing_key, messages, exchange)
        except TimeoutError:
            raise BrokerError(
                f"RabbitMQ did not confirm the messages within {CALL_TIMEOUT:g}s; "
                "it may have a memory or disk alarm"
            ) from None

    async def exchange_heartbeats(
        self, outgoing: asyncio.Queue[bytes], on_heartbeat: Callable[[bytes], None]
    ) -> None:
        await exchange_heartbeats(self._consume_connection, self._publish_connection, outgoing, on_heartbeat)

    async def aclose(self) -> None:
        await gather_or_cancel([self._consume_connection.aclose(), self._publish_connection.aclose()])

    def _get_queue_lock(self, queue: str) -> QueueLock:
        return self._queue_locks.setdefault(queue, QueueLock(queue, self._consume_connection))
