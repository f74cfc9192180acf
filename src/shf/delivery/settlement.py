"""The only code that acks, nacks, requeues or dead-letters a message."""

import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from shf.brokers.base import Consumer, SupportsHeldRetries
from shf.config import SubscriptionConfig
from shf.core.clock import Clock
from shf.core.concurrency import TaskSet
from shf.core.models import DeadLetter, DeliveryResult, Message
from shf.core.states import Blocker, WorkerState
from shf.delivery.backoff import get_backoff_delay
from shf.delivery.batch import Batch
from shf.delivery.buffer import MessageBuffer
from shf.delivery.classification import Disposition, Failure, extend_history
from shf.delivery.dead_letter_writer import DeadLetterWriter
from shf.delivery.events import DeliveryLogger
from shf.delivery.rate_limiter import RateLimiter
from shf.retries.commands import create_manual_dead_letter

MAX_POSTPONEMENT = 86400.0
"""A longer delay takes several, so that a request that is deleted meanwhile leaves the backlog."""


class Settler:
    """`on_settled` is called after a dead letter is stored, as its key's next message may then be ready."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        consumer: Consumer[Any],
        buffer: MessageBuffer,
        rate_limiter: RateLimiter,
        logger: DeliveryLogger,
        tasks: TaskSet,
        clock: Clock,
        rng: random.Random,
        before_dead_letter: Callable[[Message], Awaitable[None]] | None,
        on_settled: Callable[[], None],
    ) -> None:
        self._retry_config = subscription.retry
        self._consumer = consumer
        self._buffer = buffer
        self._rate_limiter = rate_limiter
        self._logger = logger
        self._tasks = tasks
        self._clock = clock
        self._rng = rng
        self._before_dead_letter = before_dead_letter
        self._on_settled = on_settled
        self._writer = DeadLetterWriter(self._store_dead_letter, subscription.concurrency, logger)
        self.wait_for_capacity = self._writer.wait_for_capacity
        self.ack: Callable[[Message], None] = (
            self._ack_members if subscription.batch or subscription.ordering else consumer.ack
        )

    @property
    def pending_count(self) -> int:
        return self._writer.pending_count

    def settle(self, failure: Failure) -> None:
        """Carry out the disposition of `failure`."""
        message, result = failure.message, failure.result
        match failure.classification.disposition:
            case Disposition.RETRY:
                self._schedule_retry(failure)
            case Disposition.RESEND:
                if result.status is not None:
                    self._logger.record_failed_attempt(message, result)
                    # Messages that are accepted before its next 401 show that it is a poison message.
                    self._update_history(failure)
                self._buffer.ready.appendleft(message)
            case Disposition.SPLIT:
                assert isinstance(message, Batch)
                self._logger.log_split(message, result)
                self._update_history(failure)
                # At the end of the queue, so that good halves come between bad ones.
                self._buffer.ready.extend(message.split())
            case Disposition.DEAD_LETTER:
                (member,) = message.list_members()
                self._logger.record_failed_result(result)
                # If the store refuses it, this marks its ordering key as blocked.
                member.failures = extend_history(member, failure)
                unix_nanoseconds, reason = int(self._clock.unix_time() * 1e9), failure.classification.reason
                dead_letter = DeadLetter(member, unix_nanoseconds, reason, result.status, result.body)
                self._tasks.spawn(self._finish_attempt(dead_letter, result, self._writer.write(dead_letter)))
            case Disposition.DISCARD:
                self._logger.log_discard(message, result)
                self.ack(message)

    def ack_filtered(self, messages: Sequence[Message]) -> None:
        ack = self._consumer.ack
        for message in messages:
            ack(message)
        self._logger.log_filtered(messages)

    def record_deferral(self, failure: Failure) -> None:
        """Update a failed message that waits for the circuit breaker instead of its backoff."""
        self._logger.log_deferral(failure.message, failure.result)
        # Uncounted, since a requeue might not store a higher attempt number, which would then decrease.
        self._update_history(
            replace(failure, classification=replace(failure.classification, is_counted=False))
        )
        if isinstance(self._consumer, SupportsHeldRetries):
            for member in failure.message.list_members():
                self._consumer.save_attempt(member)

    async def dead_letter_manually(self, message: Message) -> bool:
        """Make a dead letter of a waiting retry, and return whether it was stored."""
        dead_letter = create_manual_dead_letter(message, int(self._clock.unix_time() * 1e9))
        return await self._finish_dead_letter(message, self._writer.write(dead_letter))

    def nack(self, message: Message, delay: float) -> None:
        """Schedule redelivery of `message` after `delay` seconds, with its attempt number unchanged."""
        if not self._buffer.retry(message, delay):
            for member in message.list_members():
                self._consumer.nack(member, delay)

    def postpone(self, message: Message, unix_time: float) -> None:
        """Have the broker keep a message that is not in the buffer until `unix_time`, as no attempt."""
        self._consumer.nack(message, min(max(0, unix_time - self._clock.unix_time()), MAX_POSTPONEMENT))

    def requeue(self, messages: Iterable[Message]) -> None:
        for message in messages:
            for member in message.list_members():
                self._consumer.requeue(member)

    async def flush(self) -> None:
        await self._consumer.flush()

    def stop(self) -> None:
        """Requeue refused dead letters instead of retrying them."""
        self._writer.stop()

    def get_blocker(self) -> Blocker | None:
        if not self._writer.pending_count:
            return None
        reason = f"{self._writer.last_error}; {self._writer.pending_count:,} kept unacked"
        return Blocker(WorkerState.DEAD_LETTER_STORE_REFUSING, reason)

    def _ack_members(self, message: Message) -> None:
        ack = self._consumer.ack
        for member in message.list_members():
            ack(member)
        self._buffer.complete(message)

    def _schedule_retry(self, failure: Failure) -> None:
        message = failure.message
        failure_count = extend_history(message, failure).count
        delay = max(
            get_backoff_delay(self._retry_config, failure_count, self._rng.random()),
            self._rate_limiter.retry_after_deadline - self._clock.monotonic(),
        )
        self._logger.log_retry(message, failure.result, delay)
        self._update_history(failure)
        self.nack(message, delay)

    def _update_history(self, failure: Failure) -> None:
        message = failure.message
        for member in message.list_members():
            member.failures = extend_history(member, failure)
            member.attempt += failure.classification.is_counted
        if isinstance(message, Batch) and failure.classification.disposition is not Disposition.SPLIT:
            message.set_members(message.members)

    async def _store_dead_letter(self, dead_letter: DeadLetter) -> None:
        if self._before_dead_letter is not None:
            await self._before_dead_letter(dead_letter.message)
        await self._consumer.dead_letter(dead_letter.message, dead_letter)

    async def _finish_attempt(
        self, dead_letter: DeadLetter, result: DeliveryResult, write: Awaitable[bool]
    ) -> None:
        is_stored = await self._finish_dead_letter(dead_letter.message, write)
        self._logger.record_failed_attempt(
            dead_letter.message, result, dead_letter.reason if is_stored else ""
        )

    async def _finish_dead_letter(self, message: Message, write: Awaitable[bool]) -> bool:
        if is_stored := await write:
            self._buffer.complete(message)
            self._on_settled()
        elif self._writer.is_stopping:
            if self._buffer.is_current(message):
                self.requeue([message])
        elif self._buffer.is_current(message):
            self.nack(message, self._retry_config.max)
        else:  # It was rejected before it entered the buffer.
            self._consumer.nack(message, self._retry_config.max)
        return is_stored
