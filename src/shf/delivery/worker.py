"""One subscription's worker: it assembles the delivery core, and runs it from connect to shutdown."""

import asyncio
import random
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any

from shf.brokers.base import Consumer, SupportsLeaderElection
from shf.brokers.errors import BrokerError
from shf.brokers.retry import BROKER_RETRY_TIMEOUT
from shf.config import SubscriptionConfig
from shf.core.backoff import exponential_delays
from shf.core.clock import SYSTEM_CLOCK, Clock
from shf.core.concurrency import TaskSet, gather_or_cancel, race, wait_for_event
from shf.core.models import Message
from shf.delivery.batching import BatchBuffer
from shf.delivery.buffer import MessageBuffer
from shf.delivery.dispatcher import Dispatcher
from shf.delivery.events import ConnectionLogger, DeliveryLogger
from shf.delivery.handler import Handler
from shf.delivery.held_retries import HeldRetries
from shf.delivery.history import measure_duration
from shf.delivery.intake import Intake
from shf.delivery.leader_election import LeaderElector
from shf.delivery.ordering import KeyedBuffer
from shf.delivery.origin import Origin
from shf.delivery.payloads import PayloadLoader
from shf.delivery.rate_limiter import RateLimiter
from shf.delivery.replicas.base import Replica
from shf.delivery.scheduler import Scheduler
from shf.delivery.settlement import Settler
from shf.delivery.stats import DeliveryStats
from shf.delivery.status import ConnectionState, StatusReader, WorkerStatus

INITIAL_RECONNECT_DELAY = 0.05
MAX_RECONNECT_DELAY = 2.0
FINAL_FLUSH_TIMEOUT = 3.0
DRAIN_TIMEOUT_MARGIN = 10.0


def get_drain_timeout(subscription: SubscriptionConfig) -> float:
    """Return the longest that one delivery can take. A restart waits that long, to repeat nothing."""
    # A reply waits for the broker, and so do a queued request's response and its completion mark.
    call_count = (1 if subscription.reply_subject else 0) + (2 if subscription.requests else 0)
    request_timeout = subscription.connect_timeout + subscription.timeout
    return request_timeout + call_count * BROKER_RETRY_TIMEOUT + DRAIN_TIMEOUT_MARGIN


class Worker:
    """A fetched message has one owner at a time: the buffer, a dispatcher slot, an origin or the settler."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        consumer: Consumer[Any],
        handler: Handler,
        rate_limiter: RateLimiter,
        replica: Replica,
        stats: DeliveryStats,
        connection_logger: ConnectionLogger,
        clock: Clock = SYSTEM_CLOCK,
        rng: random.Random | None = None,
    ) -> None:
        rng = rng or random.Random()
        self.subscription = subscription
        self.consumer = consumer
        self.connection = ConnectionState()
        self._handler = handler
        self._rate_limiter = rate_limiter
        self._replica = replica
        self._connection_logger = connection_logger
        self._clock = clock
        self._logger = logger = DeliveryLogger(subscription, stats, clock, handler.history_store)
        self._tasks = TaskSet(self._handle_crash)
        self._crash_error: BaseException | None = None
        self._fetch_needed = asyncio.Event()
        self._fetch_lock = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._grace_period_expired = asyncio.Event()

        payloads = PayloadLoader(consumer, handler.render)
        buffer = MessageBuffer()
        self._elector: LeaderElector | None = None
        if subscription.ordering:
            # The config allows ordering only on brokers that support this.
            assert isinstance(consumer, SupportsLeaderElection)
            buffer = KeyedBuffer(subscription.ordering, payloads, logger, consumer.save_attempt, self._notify)
            self._elector = LeaderElector(subscription, consumer, rate_limiter, clock, self._discard_pending)
        elif subscription.batch:
            buffer = BatchBuffer(subscription.batch, self._notify)
        self._buffer = buffer
        self._settler = settler = Settler(
            subscription,
            consumer,
            buffer,
            rate_limiter,
            logger,
            self._tasks,
            clock,
            rng,
            before_dead_letter=handler.before_dead_letter,
            on_settled=self._notify,
        )
        self._origins = [
            Origin(name, subscription, payloads, settler.nack, rate_limiter, logger, clock, rng)
            for name in handler.origins
        ]
        self._scheduler = Scheduler(
            subscription.concurrency,
            handler,
            buffer,
            self._origins,
            rate_limiter,
            clock,
            on_due=self._notify,
            on_demand=self._fetch_needed.set,
            on_disabled=self._requeue_pending,
        )
        self._dispatcher = Dispatcher(
            subscription,
            stats.instrument(
                measure_duration(handler.send) if logger.history else handler.send,
                subscription.healthy_status,
            ),
            buffer,
            self._scheduler,
            settler,
            payloads,
            logger,
            self._tasks,
            clock,
            on_retry_after=self._apply_retry_after,
            on_demand=self._fetch_needed.set,
        )
        self._held_retries = HeldRetries(
            subscription,
            consumer,
            buffer,
            self._origins,
            self._scheduler,
            settler,
            payloads,
            self._tasks,
            clock,
            on_change=self._notify,
        )
        self._intake = Intake(subscription, handler, settler, clock, self._schedule_messages)
        self._status_reader = StatusReader(
            subscription,
            self.connection,
            handler,
            self._origins,
            self._scheduler,
            rate_limiter,
            stats,
            clock,
            blocker_sources=[settler, replica, *filter(None, [self._elector]), buffer, consumer],
        )

    @property
    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    @property
    def is_standby(self) -> bool:
        """Whether it takes no messages because an older process has a different endpoint."""
        return self._replica.get_blocker() is not None

    @property
    def in_flight_count(self) -> int:
        return self._dispatcher.in_flight_count

    def get_status(self) -> WorkerStatus:
        pending_count = (
            self.consumer.prefetched_count + self._buffer.pending_count + self._settler.pending_count
        )
        pending_count += sum(origin.pending_count for origin in self._origins)
        return self._status_reader.get_status(self.in_flight_count, pending_count)

    def inherit_state(self, previous: Worker) -> None:
        """Without this, a restart would allow a new burst, and would forget a Retry-After or an outage."""
        now, old_limiter, limiter = self._clock.monotonic(), previous._rate_limiter, self._rate_limiter
        limiter.block_until(now + min(old_limiter.try_acquire(now), limiter.interval))
        if self.subscription.endpoint != previous.subscription.endpoint:
            return
        limiter.apply_retry_after(old_limiter.retry_after_deadline)
        limiter.origin_deadlines |= old_limiter.origin_deadlines
        if self.subscription.strategy == "ack" and self.subscription.outage:
            previous_origins = {origin.name: origin for origin in previous._origins}
            for origin in self._origins:
                if origin.name in previous_origins:
                    origin.inherit_state(previous_origins[origin.name])

    async def run(self, start_delay: float = 0) -> None:
        """Run until `stop`, or until this process must enter standby. A paused worker only connects.

        An unexpected exception also stops it cleanly, and is raised afterwards.
        """
        if start_delay and await wait_for_event(start_delay, self._stopping):
            return
        if self.subscription.paused:
            await self._stop_fetching()
        name = self.subscription.name
        try:
            async with self.consumer, asyncio.TaskGroup() as group:
                connection_task = group.create_task(self._run_connection_loop(), name=f"{name}: connection")
                replica_task = group.create_task(self._run_replica(), name=f"{name}: replica")
                await self._stopping.wait()
                await self._shut_down()
                connection_task.cancel()
                replica_task.cancel()
        finally:
            self._scheduler.cancel_timer()
            await self._tasks.cancel()
        if self._crash_error is not None:
            raise self._crash_error

    def stop(self, grace_period: float) -> None:
        """Give the requests in flight `grace_period` seconds. A second call can shorten that."""
        asyncio.get_running_loop().call_later(grace_period, self._grace_period_expired.set)
        self._stopping.set()
        self._scheduler.is_enabled = False

    # Connecting and fetching

    async def _run_connection_loop(self) -> None:
        connection = self.connection
        delays = exponential_delays(INITIAL_RECONNECT_DELAY, MAX_RECONNECT_DELAY)
        while True:
            started_at = self._clock.monotonic()
            try:
                await self._run_session()
            except BrokerError as error:
                self._connection_logger.log_disconnected(error, was_connected=connection.is_connected)
                if connection.is_connected and self._clock.monotonic() - started_at > MAX_RECONNECT_DELAY:
                    delays = exponential_delays(INITIAL_RECONNECT_DELAY, MAX_RECONNECT_DELAY)
                connection.record_error(error, self._clock.monotonic())
            except Exception as error:
                # It still reconnects, to send the acks of the requests in flight.
                self._handle_crash(error)
            connection.is_connected = self._scheduler.is_enabled = False
            self._requeue_pending()
            await asyncio.sleep(next(delays))

    async def _run_session(self) -> None:
        info = await self.consumer.connect()
        self._connection_logger.log_connected(info, is_reconnect=self.connection.was_connected)
        self.connection.record_connect()
        self._scheduler.is_enabled = not self.is_stopping
        self._notify()
        jobs: list[Coroutine[Any, Any, None]] = [self.consumer.run(), self._fetch_until_stopped()]
        if self._elector is not None:
            jobs.append(self._run_election(self._elector))
        if self._logger.history is not None:
            jobs.append(self._logger.history.run())
        jobs += [run_job() for run_job in self._handler.maintenance_jobs]
        await gather_or_cancel(jobs)

    async def _run_election(self, elector: LeaderElector) -> None:
        await self._replica.wait_until_active()
        await elector.run()

    async def _run_replica(self) -> None:
        try:
            await self._replica.run(lambda: self.connection.is_connected, self._held_retries.handle_command)
        except Exception as error:
            self._handle_crash(error)
        self.stop(get_drain_timeout(self.subscription))

    async def _fetch_until_stopped(self) -> None:
        async with self._fetch_lock:
            if not (self.subscription.paused or self.is_stopping):
                await race([self._run_fetch_loop(), self._stopping.wait()])

    async def _run_fetch_loop(self) -> None:
        await self._replica.wait_until_active()
        if self._elector is not None:
            await self._intake.add(await self._elector.recover_pending())
        while not self.is_stopping:
            if count := self._scheduler.get_fetch_count(self.in_flight_count):
                await self._intake.add(await self.consumer.fetch(self._intake.get_fetch_count(count)))
            else:
                self._fetch_needed.clear()
                await self._fetch_needed.wait()

    def _schedule_messages(self, messages: Sequence[Message]) -> None:
        self._scheduler.add(messages)
        self._dispatcher.dispatch()

    def _notify(self) -> None:
        """Reevaluate what can be sent and fetched."""
        self._fetch_needed.set()
        self._dispatcher.dispatch()

    def _apply_retry_after(self, deadline: float, origin: str) -> None:
        self._rate_limiter.apply_retry_after(deadline, origin)
        self._replica.announce_retry_after(deadline, origin)

    # Requeuing and shutting down

    def _drain_pending(self) -> list[Message]:
        return [message for origin in self._origins for message in origin.drain()] + self._buffer.drain()

    def _requeue_pending(self) -> None:
        """Leases are not renewed while disconnected, and only the consumer can tell which have expired.

        Ordered messages stay, since the leader lease protects them.
        """
        if self.is_stopping or self._elector is None:
            self._settler.requeue(self._drain_pending())

    def _discard_pending(self) -> None:
        assert isinstance(self._buffer, KeyedBuffer)
        self._drain_pending()
        self._buffer.clear()

    def _handle_crash(self, error: BaseException) -> None:
        self._crash_error = self._crash_error or error
        self.stop(get_drain_timeout(self.subscription))

    async def _stop_fetching(self) -> None:
        if self._elector is not None:
            self._elector.stop_campaigning()
        async with self._fetch_lock:
            self._requeue_pending()
        await self.consumer.stop_fetching()

    async def _shut_down(self) -> None:
        self._settler.stop()
        await self._stop_fetching()
        await race([self._tasks.wait(), self._grace_period_expired.wait()])
        if self._tasks:
            self._logger.log_shutdown_timeout(self.in_flight_count)
            await self._tasks.cancel()
        await self._stop_fetching()
        try:
            async with asyncio.timeout(FINAL_FLUSH_TIMEOUT):
                await self._settler.flush()
                if self._elector is not None:
                    with suppress(BrokerError):
                        await self._elector.resign()
        except TimeoutError:
            self._logger.log_acks_unconfirmed()
        if self._logger.history is not None:
            await race([self._logger.history.flush(), asyncio.sleep(FINAL_FLUSH_TIMEOUT)])
