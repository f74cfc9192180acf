"""The `Consumer` implementation for RabbitMQ."""

import asyncio
from contextlib import suppress

import structlog
from aiormq.abc import DeliveredMessage

from shf.brokers.base import Backlog, Consumer, ConsumerInfo
from shf.brokers.buffers import FETCH_TIMEOUT, MAX_PREFETCH_BYTES, PrefetchQueue
from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.rabbitmq.codec import MessageDecoder, RabbitMQMessage
from shf.brokers.rabbitmq.consumer_channel import ConsumerChannel
from shf.brokers.rabbitmq.dead_letter_store import store_dead_letter
from shf.brokers.rabbitmq.deduplicator import CopyDeduplicator, RedeliveryDeduplicator
from shf.brokers.rabbitmq.delay_queues import DEAD_LETTER_TRANSFER_TIME, DelayQueues
from shf.brokers.rabbitmq.errors import ChannelClosedError
from shf.brokers.rabbitmq.headers import DELIVERY_COUNT_HEADER
from shf.brokers.rabbitmq.probes import find_binding_warnings
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_index import QueueIndex
from shf.brokers.rabbitmq.receiver import Receiver
from shf.brokers.rabbitmq.republisher import Republisher
from shf.brokers.rabbitmq.topology import Topology, get_dead_letter_queue_name, get_rate_state_queue_name
from shf.config import SubscriptionConfig
from shf.core.concurrency import TaskSet, wait_for_event
from shf.core.models import DeadLetter
from shf.core.states import Blocker

# A message stays unacked for at most twice this: less than RabbitMQ's default consumer timeout of 30 minutes.
UNACKED_AGE_CHECK_INTERVAL = 600.0
# Half of RabbitMQ 4's default delivery limit, which also counts messages that were requeued unsent.
REPUBLISH_DELIVERY_COUNT = 10
MAX_BUFFERED_BYTES = 64 * 2**20
STOP_FETCHING_TIMEOUT = 2.0


class RabbitMQConsumer(Consumer[RabbitMQMessage]):
    def __init__(self, subscription: SubscriptionConfig, topology: Topology, publisher: Publisher) -> None:
        """The consumer closes `publisher`."""
        self._subscription = subscription
        self._queue = subscription.subject
        self._dead_letter_queue = get_dead_letter_queue_name(subscription)
        self._topology = topology
        self._publisher = publisher
        self._log = structlog.get_logger(subscription=subscription.name)
        self._decoder = MessageDecoder(self._queue)
        self._index = QueueIndex(self._queue, topology)
        self._delay_queues = DelayQueues(self._queue, self._index, topology, publisher)
        self._deduplicator = RedeliveryDeduplicator()
        self._copy_deduplicator = CopyDeduplicator()
        self._receiver: Receiver | None = None
        self._prefetched: PrefetchQueue[RabbitMQMessage] = PrefetchQueue()
        self._prefetched_bytes = 0
        self._held: set[RabbitMQMessage] = set()
        """Every message that is prefetched, owned by the caller, or being republished."""
        self._tasks = TaskSet(self._log_task_error)
        self._receiver_tasks = TaskSet(self._log_task_error)
        """Those of all receivers so far. They are never canceled, because they close the channels."""
        self._republisher = Republisher(
            self._queue,
            publisher,
            self._delay_queues,
            self._copy_deduplicator,
            self._tasks,
            self._log,
            ack=self.ack,
            requeue=self.requeue,
        )
        self._is_fetching = True
        self._is_closed = self._was_backlog_empty = False

    async def connect(self) -> ConsumerInfo:
        await self._pause_and_nack_prefetched()
        is_new = await self._topology.ensure_source_queue(self._subscription)
        await self._topology.validate_queue_type(self._queue)
        warnings = []
        if self._receiver is None:
            warnings += await find_binding_warnings(self._subscription, self._topology.connection)
        try:
            is_index_new = await self._topology.ensure_queue(self._index.queue)
            is_new = is_new or (is_index_new and self._receiver is None)
            if self._subscription.stores_dead_letters:
                await self._topology.ensure_queue(self._dead_letter_queue)
        except NonRetryableBrokerError as error:
            if self._subscription.strategy == "ack":
                warnings.append(f"retries and dead letters cannot be stored yet: {error}")
        backlog = await self._count_backlog()
        if self._receiver is None or not self._receiver.is_open:
            self._receiver = await self._replace_receiver()
        self._receiver.notify_demand()
        # In the background, because publishing blocks during a memory or disk alarm.
        self._tasks.spawn(self._index_optional_queues())
        return ConsumerInfo(self._queue, is_new, backlog, "the first message" if is_new else None, warnings)

    async def run(self) -> None:
        assert self._receiver is not None
        receiver = self._receiver
        last_tags: dict[ConsumerChannel, int] = {}
        while not await wait_for_event(UNACKED_AGE_CHECK_INTERVAL, receiver.ended):
            if any(min(channel.unacked, default=tag + 1) <= tag for channel, tag in last_tags.items()):
                # The caller then requeues what it has not sent. Requests in flight keep their channel.
                raise BrokerError(
                    f"requeuing messages that have been unacked for over {UNACKED_AGE_CHECK_INTERVAL:g}s, "
                    "to avoid RabbitMQ's consumer timeout"
                )
            last_tags = {channel: channel.last_tag for channel in receiver.channels}
        assert receiver.error is not None
        raise receiver.error

    async def fetch(self, count: int) -> list[RabbitMQMessage]:
        has_capacity = self._republisher.has_capacity
        if not has_capacity.is_set() and not await wait_for_event(FETCH_TIMEOUT, has_capacity):
            return []
        if self._prefetched_bytes > MAX_PREFETCH_BYTES:
            count = min(count, max(1, len(self._prefetched) * MAX_PREFETCH_BYTES // self._prefetched_bytes))
        messages = await self._prefetched.take(count, self._notify_demand)
        self._prefetched_bytes -= sum([len(message.payload) for message in messages])
        return messages

    @property
    def prefetched_count(self) -> int:
        return len(self._prefetched)

    def ack(self, message: RabbitMQMessage) -> None:
        self._held.discard(message)
        if channel := _get_open_channel(message):
            channel.ack(message)
        else:
            self._deduplicator.add_acked(message)

    def nack(self, message: RabbitMQMessage, delay: float) -> None:
        self._republisher.schedule_retry(message, delay)

    def requeue(self, message: RabbitMQMessage) -> None:
        if _get_open_channel(message):
            self._prefetched_bytes += len(message.payload)
            self._prefetched.put(message)
        else:
            self._held.discard(message)
            self._deduplicator.release(message)

    async def dead_letter(self, message: RabbitMQMessage, dead_letter: DeadLetter) -> None:
        queue = self._dead_letter_queue
        if self._index.is_absent(queue):
            await self._index.mark_present(queue, self._publisher)
        await store_dead_letter(dead_letter, queue, self._topology, self._publisher)
        self.ack(message)

    async def flush(self) -> None:
        await self._republisher.flush()
        if self._receiver is not None:
            await self._receiver.flush()

    async def stop_fetching(self) -> None:
        self._is_fetching = False
        self._republisher.is_stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_FETCHING_TIMEOUT):
                await self._pause_and_nack_prefetched()

    async def aclose(self) -> None:
        """Close the channels, which makes RabbitMQ requeue every unacked message."""
        self._is_closed = True
        try:
            await self._tasks.cancel()
            if self._receiver is not None:
                await self._receiver.wait_for_ack_propagation()
        finally:
            if self._receiver is not None:
                self._receiver.mark_unusable(ChannelClosedError())
            await self._receiver_tasks.wait()
            await self._publisher.aclose()

    async def get_backlog(self) -> Backlog:
        if self._receiver is None:
            raise BrokerConnectionError(f"the consumer of {self._queue} is not connected yet")
        backlog = await self._count_backlog()
        if not backlog.total_count and self._delay_queues.is_in_use and not self._was_backlog_empty:
            await asyncio.sleep(DEAD_LETTER_TRANSFER_TIME)
            backlog = await self._count_backlog()
        if not backlog.total_count:
            backlog = Backlog(0, self._delay_queues.in_transit_count)
        self._was_backlog_empty = not backlog.total_count
        return backlog

    def get_blocker(self) -> Blocker | None:
        return self._republisher.get_blocker()

    async def _index_optional_queues(self) -> None:
        """Record which optional queues are missing, so that status polls do not look them up."""
        rate_state_queue = get_rate_state_queue_name(self._subscription)
        dead_letter_queue, index = self._dead_letter_queue, self._index
        with suppress(BrokerError):
            async with self._topology.background_work:
                if not index.is_absent(rate_state_queue):
                    await index.record_existence(rate_state_queue, self._publisher)
                # Verify an absent entry: earlier releases declare this queue without updating the index.
                if not self._subscription.stores_dead_letters or index.is_absent(dead_letter_queue):
                    await index.record_existence(dead_letter_queue, self._publisher)

    async def _count_backlog(self) -> Backlog:
        previous_held_count = len(self._held)
        delayed_count = await self._delay_queues.count_messages()
        ready_count = await self._topology.get_ready_count(self._queue) or 0
        if self._receiver is not None and not ready_count:
            # Shielded, because aiormq closes the channel of a canceled call.
            await asyncio.shield(self._receiver_tasks.spawn(self._receiver.synchronize()))
        return Backlog(ready_count, delayed_count + (len(self._held) or previous_held_count))

    def _log_task_error(self, error: BaseException) -> None:
        self._log.error("consumer task failed", exc_info=error)

    # Receiving

    async def _replace_receiver(self) -> Receiver:
        connection = self._topology.connection
        channel = await connection.open_channel()
        if self._receiver is not None:
            self._receiver.mark_unusable(ChannelClosedError())
            self._expect_redeliveries(self._receiver)
        return Receiver(
            connection, channel, self._subscription, self._receiver_tasks, self._on_delivery, self._get_demand
        )

    def _notify_demand(self) -> None:
        if self._receiver is not None:
            self._receiver.notify_demand()

    def _get_demand(self) -> int:
        can_receive = self._is_fetching and not self._prefetched and self._republisher.has_capacity.is_set()
        return self._prefetched.demand if can_receive else 0

    def _on_delivery(self, channel: ConsumerChannel, delivery: DeliveredMessage) -> None:
        if self._is_closed:
            return
        message = self._decoder.decode(delivery)
        message.channel = channel
        is_redelivered = delivery.redelivered
        if not is_redelivered:
            self._deduplicator.forget_ack(message)
        if channel.channel.error is not None:
            if not is_redelivered:
                self._deduplicator.release(message)
            return  # RabbitMQ redelivers it.
        if is_redelivered and self._deduplicate(channel, message):
            return
        if self._copy_deduplicator.is_duplicate(message.message_id):
            channel.ack(message)
            return
        if self._prefetched_bytes > MAX_BUFFERED_BYTES:
            # Large messages arrived under a prefetch count that was computed for small ones.
            self._tasks.spawn(self._requeue_overflow(channel, message.delivery_tag))
            return
        self._held.add(message)
        if message.is_retry:
            self._delay_queues.record_redelivery()
        if is_redelivered and _get_delivery_count(delivery) >= REPUBLISH_DELIVERY_COUNT:
            self._republisher.reset_delivery_count(message)
        else:
            self.requeue(message)

    def _deduplicate(self, channel: ConsumerChannel, redelivery: RabbitMQMessage) -> bool:
        """Return whether `redelivery` duplicates a message that is acked or still held, and handle it."""
        if self._deduplicator.pop_acked(redelivery):
            self._log.debug("redelivery of an acked message dropped", sequence=redelivery.idempotency_key)
            channel.ack(redelivery)
        elif original := self._deduplicator.pop_held(redelivery):
            original.channel, original.delivery_tag = channel, redelivery.delivery_tag
        else:
            return False
        return True

    def _expect_redeliveries(self, ended_receiver: Receiver) -> None:
        self._nack_prefetched()
        self._deduplicator.add_recent_acks(
            (fingerprint for channel in ended_receiver.channels for fingerprint in channel.get_recent_acks()),
            self._held,
        )
        for message in self._held:
            self._deduplicator.add_held(message)
        for channel in ended_receiver.channels:
            for message in channel.unconfirmed:
                self._deduplicator.add_acked(message)

    # Requeuing in RabbitMQ

    async def _pause_and_nack_prefetched(self) -> None:
        if self._receiver is not None:
            await self._receiver.pause()
        self._nack_prefetched()

    def _nack_prefetched(self) -> None:
        self._prefetched_bytes = 0
        for message in self._prefetched.drain():
            self._held.discard(message)
            self._deduplicator.release(message)
            if channel := _get_open_channel(message):
                channel.requeue(message.delivery_tag)

    async def _requeue_overflow(self, channel: ConsumerChannel, delivery_tag: int) -> None:
        assert self._receiver is not None
        await self._receiver.pause()
        channel.requeue(delivery_tag)


def _get_open_channel(message: RabbitMQMessage) -> ConsumerChannel | None:
    """Return None if the channel of `message` has ended, after which RabbitMQ redelivers the message."""
    channel = message.channel
    return channel if isinstance(channel, ConsumerChannel) and channel.channel.error is None else None


def _get_delivery_count(delivery: DeliveredMessage) -> int:
    delivery_count = (delivery.header.properties.headers or {}).get(DELIVERY_COUNT_HEADER)
    return delivery_count if isinstance(delivery_count, int) else 0
