"""Polls a stream that has limits for the messages that they removed before delivery."""

import asyncio
from contextlib import suppress
from time import monotonic

from structlog.typing import FilteringBoundLogger

from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.brokers.losses import LossCounter
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.consumer_api import get_ack_floor, parse_backlog
from shf.brokers.nats.durable_consumer import EnsureResult
from shf.brokers.nats.evicted_backlog import BacklogLoss, Checkpoint, EvictedBacklogCounter
from shf.brokers.nats.evicted_retries import EvictedRetryCounter
from shf.brokers.nats.position_store import PositionStore
from shf.brokers.nats.session import ConsumerSession
from shf.brokers.nats.stream import Stream
from shf.config import SubscriptionConfig
from shf.core.concurrency import wait_for_event
from shf.core.logging import LogRateLimiter

POLL_INTERVAL = 2.0
IDLE_POLL_INTERVAL = 30.0
WARNING_INTERVAL = 60.0
# Listing many attempt records is expensive, so it is done less often.
LISTED_RECORDS_PER_SECOND = 2000


class EvictionMonitor:
    def __init__(
        self,
        subscription: SubscriptionConfig,
        session: ConsumerSession,
        losses: LossCounter,
        log: FilteringBoundLogger,
    ) -> None:
        self._is_ordered = bool(subscription.ordering)
        self._session = session
        self._position_store = PositionStore(subscription.storage_id, "losses")
        self._losses = losses
        self._backlog = EvictedBacklogCounter(subscription)
        self._log = log
        self._warning_limiter = LogRateLimiter(1, WARNING_INTERVAL)
        self._retries = EvictedRetryCounter(subscription) if subscription.strategy == "ack" else None
        self._stream = Stream("", {})
        self._next_listing_at = 0.0

    async def connect(self, api: JetStreamApi, stream: Stream, result: EnsureResult) -> None:
        """Count what was removed while no process was connected, before a pull moves the consumer past it."""
        self._stream = stream
        if stream.can_evict:
            await self._start(api, result.info, result.resumed_at)
            await self._poll(api)

    async def run(self, api: JetStreamApi) -> None:
        """Ends only with BrokerConnectionError."""
        is_busy = True
        while True:
            if not self._stream.can_evict:
                await asyncio.sleep(IDLE_POLL_INTERVAL)
            elif not is_busy:
                await wait_for_event(IDLE_POLL_INTERVAL, self._session.has_pending)
            await asyncio.sleep(POLL_INTERVAL)
            if self._stream.config:  # Otherwise the account may not read the stream's state.
                is_busy = await self._poll(api)

    async def _start(self, api: JetStreamApi, consumer_info: Json, resumed_at: int | None = None) -> None:
        delivered = consumer_info["delivered"]
        position = delivered["stream_seq"] if resumed_at is None else resumed_at
        # The consumer does not move until its next delivery, so each start would report the same loss.
        position = max(position, await self._position_store.load(api, self._stream) or 0)
        self._session.take_redelivery_count(delivered["consumer_seq"])
        await self._backlog.start(api, self._stream, Checkpoint(position, delivered["consumer_seq"]))

    async def _poll(self, api: JetStreamApi) -> bool:
        """Return whether the subscription has unfinished messages."""
        try:
            return await self._count_losses(api)
        except BrokerConnectionError:
            raise
        except BrokerError:
            return False  # The session reports a missing stream or consumer.

    async def _count_losses(self, api: JetStreamApi) -> bool:
        stream_info = await api.call(f"STREAM.INFO.{self._stream.name}")
        stream, state = Stream.from_info(stream_info), stream_info["state"]
        if stream.created != self._stream.created:
            return False
        could_evict, self._stream = self._stream.can_evict, stream
        if not stream.can_evict:
            return False
        info = await self._session.consumer.refresh_info(api)
        if not could_evict:
            await self._start(api, info)
        redelivery_count = self._session.take_redelivery_count(info["delivered"]["consumer_seq"])
        loss = await self._backlog.count(api, stream, state, info, redelivery_count)
        if loss.count or loss.max_unknown_count:
            self._report_loss(loss)
            with suppress(PermissionDeniedError):
                await self._position_store.save(api, stream, state["first_seq"] - 1)
        if state["messages"] < state["last_seq"]:
            await self._count_lost_retries(api, state["first_seq"], get_ack_floor(info))
        return bool(parse_backlog(info).total_count or (self._retries and self._retries.record_count))

    def _report_loss(self, loss: BacklogLoss) -> None:
        self._losses.add(loss.count)
        if loss.max_unknown_count and self._warning_limiter.try_acquire(None, monotonic()) is not None:
            cause = f"{self._stream.name} removed them before they were read, and their subjects are unknown"
            self._log.warning("entries may be lost", max_count=loss.max_unknown_count, cause=cause)

    async def _count_lost_retries(self, api: JetStreamApi, first_sequence: int, ack_floor: int) -> None:
        # The leader keeps an ordered subscription's retries, and can deliver one that the stream has removed.
        is_standby = self._is_ordered and not self._session.is_exclusive
        if self._retries is None or is_standby or monotonic() < self._next_listing_at:
            return
        owned = self._session.list_pending_sequences()
        try:
            self._losses.add(
                await self._retries.count(api, self._stream.name, first_sequence, ack_floor, owned)
            )
        except PermissionDeniedError:
            self._retries = None  # The server logs each denied request.
        else:
            self._next_listing_at = monotonic() + self._retries.record_count / LISTED_RECORDS_PER_SECOND
