"""Replaces messages with copies, for a delayed retry or to reset their delivery count."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext
from time import monotonic, time
from typing import Any

from structlog.typing import FilteringBoundLogger

from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.brokers.rabbitmq.codec import OutgoingMessage, RabbitMQMessage, encode_republish
from shf.brokers.rabbitmq.deduplicator import CopyDeduplicator
from shf.brokers.rabbitmq.delay_queues import DelayQueues, get_delay_tier
from shf.brokers.rabbitmq.publisher import Publisher
from shf.core.concurrency import TaskSet
from shf.core.states import Blocker, WorkerState

MAX_PENDING_BYTES = 64 * 2**20
# The memory that a pending copy's task and objects take.
MESSAGE_OVERHEAD_BYTES = 4096
MAX_REJECTED_RETRY_COUNT = 1000
# aiormq copies each payload into frames, and a long queue of publishes would time out unconfirmed.
MAX_CONCURRENT_PUBLISHES = 256
MAX_CONCURRENT_LARGE_PUBLISHES = 8
LARGE_PAYLOAD_BYTES = 64 * 2**10
PUBLISH_RETRY_DELAY = 1.0
SLOW_CONFIRM_THRESHOLD = 5.0


class Republisher:
    """Passes each message to `ack` once its copy is confirmed, or else to `requeue`."""

    def __init__(
        self,
        queue: str,
        publisher: Publisher,
        delay_queues: DelayQueues,
        deduplicator: CopyDeduplicator,
        tasks: TaskSet,
        log: FilteringBoundLogger,
        *,
        ack: Callable[[RabbitMQMessage], None],
        requeue: Callable[[RabbitMQMessage], None],
    ) -> None:
        self.is_stopping = False
        self.has_capacity = asyncio.Event()
        """Not set while so many copies are unconfirmed that no more messages may be fetched."""
        self.has_capacity.set()
        self._queue = queue
        self._publisher = publisher
        self._delay_queues = delay_queues
        self._deduplicator = deduplicator
        self._tasks = tasks
        self._log = log
        self._ack = ack
        self._requeue = requeue
        self._pending_sizes: dict[asyncio.Task[None], int] = {}
        self._pending_bytes = 0
        self._last_progress_at = 0.0
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_PUBLISHES)
        self._large_slots = asyncio.Semaphore(MAX_CONCURRENT_LARGE_PUBLISHES)
        self._publish_error: BrokerError | None = None

    def schedule_retry(self, message: RabbitMQMessage, delay: float) -> None:
        self._start_publish(message, self._publish_retry(message, delay, monotonic() + delay))

    def reset_delivery_count(self, message: RabbitMQMessage) -> None:
        self._start_publish(message, self._publish_to_source(message))

    async def flush(self) -> None:
        if self._pending_sizes:
            await asyncio.wait(list(self._pending_sizes))

    def get_blocker(self) -> Blocker | None:
        if self._publish_error is not None:
            return Blocker(
                WorkerState.RETRIES_REFUSED,
                f"retries cannot be stored in RabbitMQ and wait in memory: {self._publish_error}",
            )
        if self._pending_sizes and monotonic() - self._last_progress_at > SLOW_CONFIRM_THRESHOLD:
            return Blocker(
                WorkerState.BROKER_BLOCKED,
                f"RabbitMQ has confirmed no retry for {SLOW_CONFIRM_THRESHOLD:g}s; "
                "it may have a memory or disk alarm",
            )
        return None

    def _start_publish(self, message: RabbitMQMessage, coroutine: Coroutine[Any, Any, None]) -> None:
        if not self._pending_sizes:
            self._last_progress_at = monotonic()
        header_bytes = sum(len(name) + len(value) for name, value in message.headers)
        size = len(message.payload) + header_bytes + MESSAGE_OVERHEAD_BYTES
        task = self._tasks.spawn(coroutine, name=f"{self._queue}: republish")
        task.add_done_callback(self._on_task_done)
        self._pending_sizes[task] = size
        self._pending_bytes += size
        self._update_capacity()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._pending_bytes -= self._pending_sizes.pop(task)
        self._last_progress_at = monotonic()
        self._update_capacity()

    def _update_capacity(self) -> None:
        has_too_many_rejected = (
            self._publish_error is not None and len(self._pending_sizes) >= MAX_REJECTED_RETRY_COUNT
        )
        if has_too_many_rejected or self._pending_bytes >= MAX_PENDING_BYTES:
            self.has_capacity.clear()
        else:
            self.has_capacity.set()

    @asynccontextmanager
    async def _acquire_slot(self, message: RabbitMQMessage) -> AsyncIterator[None]:
        is_large = len(message.payload) > LARGE_PAYLOAD_BYTES
        async with self._large_slots if is_large else nullcontext(), self._slots:
            yield

    def _encode_copy(
        self, message: RabbitMQMessage, id_prefix: str, publish_index: int, delay: float | None = None
    ) -> OutgoingMessage:
        next_attempt_at = None if delay is None else time() + min(delay, get_delay_tier(delay) / 1000)
        copy = encode_republish(message, self._queue, message.attempt - 1, message.failures, next_attempt_at)
        copy.properties.message_id = self._deduplicator.format_id(id_prefix, publish_index)
        return copy

    def _settle(
        self, message: RabbitMQMessage, id_prefix: str, failure_count: int, *, is_confirmed: bool
    ) -> None:
        """Each of the `failure_count` failed publishes may have stored a copy nevertheless."""
        if is_confirmed or self._deduplicator.has_arrived(id_prefix):
            self._ack(message)
        else:
            self._deduplicator.select_original(id_prefix)
            self._requeue(message)
        self._deduplicator.finish(id_prefix, may_have_duplicates=failure_count > 0)

    async def _publish_to_source(self, message: RabbitMQMessage) -> None:
        id_prefix = self._deduplicator.create_prefix()
        try:
            async with self._acquire_slot(message):
                await self._publisher.publish(self._queue, [self._encode_copy(message, id_prefix, 0)])
        except BrokerError:
            self._settle(message, id_prefix, 1, is_confirmed=False)
        else:
            self._settle(message, id_prefix, 0, is_confirmed=True)

    async def _publish_retry(self, message: RabbitMQMessage, delay: float, due_at: float) -> None:
        """Publish a copy to a retry queue. While that fails, keep `message` unacked until `due_at`."""
        id_prefix, failure_count = self._deduplicator.create_prefix(), 0
        while True:
            try:
                async with self._acquire_slot(message):
                    await self._delay_queues.publish(
                        self._encode_copy(message, id_prefix, failure_count, delay), delay, due_at
                    )
            except BrokerError as error:
                failure_count += 1
                if self._publish_error is None and not isinstance(error, BrokerConnectionError):
                    self._log.error(
                        "retries cannot be stored", error=str(error), effect="they wait in memory, unacked"
                    )
                    self._publish_error = error
                    self._update_capacity()
            else:
                self._publish_error = None
                self._settle(message, id_prefix, failure_count, is_confirmed=True)
                return
            await asyncio.sleep(min(due_at - monotonic(), PUBLISH_RETRY_DELAY))
            if (delay := due_at - monotonic()) <= 0 or self.is_stopping:
                self._settle(message, id_prefix, failure_count, is_confirmed=False)
                return
