"""The path of one message: a slot, a permit, the request, and its result."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace

from shf.brokers.errors import BrokerError
from shf.config import SubscriptionConfig
from shf.core.clock import Clock
from shf.core.concurrency import TaskSet
from shf.core.models import DeliveryResult, Message, SendMessage
from shf.delivery.backoff import get_retry_after_delay
from shf.delivery.buffer import MessageBuffer
from shf.delivery.classification import Disposition, EndpointSignal, Failure, classify_result
from shf.delivery.events import DeliveryLogger
from shf.delivery.origin import Origin, StartedRequest
from shf.delivery.payloads import PayloadLoader
from shf.delivery.scheduler import MIN_TIMER_DELAY, Scheduler
from shf.delivery.settlement import Settler
from shf.delivery.suspect_quota import IDLE_THRESHOLD

PERMIT_TTL = 0.25
"""A request that waited longer than this for the broker needs a new permit, or the spacing would be lost."""
RELOAD_RETRY_DELAY = 1.0


class Dispatcher:
    """Each slot is a task that sends one message after another, so that a message costs no new task."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        send: SendMessage,
        buffer: MessageBuffer,
        scheduler: Scheduler,
        settler: Settler,
        payloads: PayloadLoader,
        logger: DeliveryLogger,
        tasks: TaskSet,
        clock: Clock,
        on_retry_after: Callable[[float, str], None],
        on_demand: Callable[[], None],
    ) -> None:
        self._subscription = subscription
        self._healthy_statuses = subscription.healthy_status
        self._send = send
        self._buffer = buffer
        self._scheduler = scheduler
        self._settler = settler
        self._payloads = payloads
        self._logger = logger
        self._tasks = tasks
        self._clock = clock
        self._get_unix_time = clock.unix_time
        self._on_retry_after = on_retry_after
        self._on_demand = on_demand
        self._deliver = (
            self._deliver_at_least_once if subscription.strategy == "ack" else self._deliver_at_most_once
        )
        self._idle_timers: dict[Origin, asyncio.TimerHandle] = {}
        self.in_flight_count = 0

    def dispatch(self) -> None:
        """Start as many requests as slots, permits and circuit breakers allow."""
        while (request := self._scheduler.start_request(self.in_flight_count)) is not None:
            self.in_flight_count += 1
            self._tasks.spawn(self._run_slot(request))

    async def _run_slot(self, request: StartedRequest | None) -> None:
        try:
            while request is not None:
                message, origin, request_number = request
                await self._deliver(message, origin, request_number)
                request = self._scheduler.start_request(self.in_flight_count - 1)
                if not origin.is_steady:
                    self.dispatch()
        finally:
            self.in_flight_count -= 1
            self._on_demand()

    async def _deliver_at_least_once(self, message: Message, origin: Origin, request_number: int) -> None:
        try:
            if message.is_unloaded and not await self._reload_payload(message, origin):
                origin.record_cancellation(message, request_number)
                return
            sent_at = self._get_unix_time()
            result = await self._send(message)
        except BaseException:
            origin.record_cancellation(message, request_number)
            self._scheduler.restore_unsent(message)
            raise
        if result.status in self._healthy_statuses:
            now = self._get_unix_time()
            self._settler.ack(message)
            self._logger.log_delivery(message, result, now)
            origin.record_success(message, request_number, sent_at, now)
            if origin.provisional_failures:
                self._settle_provisional(origin, sent_at)
            return
        if result.member_results:
            origin.record_success(message, request_number, sent_at, self._get_unix_time())
            self._settle_members(message, origin, result, sent_at)
        else:
            self._handle_failure(message, origin, request_number, result, sent_at)
        await self._settler.wait_for_capacity()

    def _settle_members(self, batch: Message, origin: Origin, result: DeliveryResult, sent_at: float) -> None:
        """Settle each message of a batch that the endpoint has processed by its own result."""
        for member, failure in zip(batch.list_members(), result.member_results, strict=True):
            if failure is None:
                self._settler.ack(member)
                self._logger.log_delivery(member, result, self._get_unix_time())
            else:
                context = origin.create_context(member, sent_at)
                classification = classify_result(self._subscription, member, failure, context)
                self._settler.settle(Failure(member, failure, context, classification))

    def _handle_failure(
        self, message: Message, origin: Origin, request_number: int, result: DeliveryResult, sent_at: float
    ) -> None:
        self._apply_retry_after(result, origin)
        context = origin.create_context(message, sent_at)
        classification = classify_result(self._subscription, message, result, context)
        failure = Failure(message, result, context, classification)
        origin.record_failure(failure, request_number)
        if origin.is_outage:
            self._retry_provisional(origin)
        elif classification.signal is EndpointSignal.AVAILABLE:
            self._settle_provisional(origin, sent_at)
        if not self._buffer.is_current(message):
            return
        if classification.is_provisional:
            origin.provisional_failures.append(failure)
        else:
            self._settle_failure(failure, origin)
        if origin.provisional_failures:
            self._restart_idle_timer(origin)
        self._scheduler.requeue_if_disabled()

    def _settle_failure(self, failure: Failure, origin: Origin) -> None:
        if self._waits_for_breaker(failure, origin):
            self._settler.record_deferral(failure)
            origin.defer(failure.message)
        else:
            self._settler.settle(failure)

    def _waits_for_breaker(self, failure: Failure, origin: Origin) -> bool:
        """Return whether a retry stays here, so that its backoff delays neither probes nor the recovery."""
        classification, history = failure.classification, failure.message.failures
        if classification.disposition is not Disposition.RETRY or not origin.breaker.is_open:
            return False
        if classification.is_counted and self._subscription.retry.max_attempts is not None:
            return False  # Probes would use up its attempts faster than its backoff does.
        # One that keeps opening the breaker between other messages' successes needs its backoff.
        is_repeat = history is not None and history.first_failed_at < failure.context.accepted_at
        return not (classification.is_poison or (is_repeat and not origin.breaker.probe_count))

    def _settle_provisional(self, origin: Origin, sent_before: float) -> None:
        """Make dead letters of the last attempts that preceded a request to which the endpoint responded."""
        failures, origin.provisional_failures = origin.provisional_failures, []
        for failure in failures:
            if failure.context.sent_at <= sent_before:
                self._settler.settle(failure)
            else:
                origin.provisional_failures.append(failure)

    def _retry_provisional(self, origin: Origin) -> None:
        failures, origin.provisional_failures = origin.provisional_failures, []
        for failure in failures:
            retry = replace(failure.classification, disposition=Disposition.RETRY, is_counted=False)
            self._settle_failure(replace(failure, classification=retry), origin)

    def _restart_idle_timer(self, origin: Origin) -> None:
        if (timer := self._idle_timers.get(origin)) is not None:
            timer.cancel()
        loop = asyncio.get_running_loop()
        self._idle_timers[origin] = loop.call_later(IDLE_THRESHOLD, self._settle_provisional_if_idle, origin)

    def _settle_provisional_if_idle(self, origin: Origin) -> None:
        """With no other message to test the endpoint, the last attempts count."""
        if not origin.provisional_failures:
            return
        if self._scheduler.has_requests_for(origin):
            self._restart_idle_timer(origin)
        else:
            self._settle_provisional(origin, math.inf)

    async def _deliver_at_most_once(self, message: Message, origin: Origin, request_number: int) -> None:
        self._settler.ack(message)
        permitted_at = self._clock.monotonic()
        await self._settler.flush()
        # It is acked and cannot be requeued, so it waits for a permit even during a stop.
        if self._clock.monotonic() - permitted_at > PERMIT_TTL:
            await self._wait_for_permit()
        while (result := await self._send(message)).needs_token:
            await self._wait_for_permit()
        now = self._get_unix_time()
        origin.record_success(message, request_number, now, now)  # Its circuit breaker never opens.
        if result.status in self._healthy_statuses:
            self._logger.log_delivery(message, result, now)
        elif result.member_results:
            self._settle_members(message, origin, result, now)
        else:
            self._apply_retry_after(result, origin)
            self._logger.log_discard(message, result)

    async def _wait_for_permit(self) -> None:
        while delay := self._scheduler.try_acquire_permit(self._clock.monotonic()):  # noqa: ASYNC110
            await asyncio.sleep(max(delay, MIN_TIMER_DELAY))

    async def _reload_payload(self, message: Message, origin: Origin) -> bool:
        """Reload the payload of `message`, and return whether it may be sent now."""
        permitted_at = self._clock.monotonic()
        try:
            if not await self._payloads.reload(message):
                self._buffer.complete(message)
                return False
        except BrokerError as error:
            self._logger.log_reload_failed(message, error)
            await asyncio.sleep(RELOAD_RETRY_DELAY)
        else:
            is_permit_valid = self._clock.monotonic() - permitted_at <= PERMIT_TTL
            if is_permit_valid and self._scheduler.get_origin(message) is origin:
                return True
        self._scheduler.restore_unsent(message)
        return False

    def _apply_retry_after(self, result: DeliveryResult, origin: Origin) -> None:
        if delay := get_retry_after_delay(result, self._get_unix_time(), self._subscription.retry.max):
            self._on_retry_after(self._clock.monotonic() + delay, origin.name)
            self._logger.log_retry_after(result, delay)
