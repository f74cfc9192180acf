"""One origin: its recent results, its circuit breaker, and the messages that wait for that breaker."""

import random
from collections.abc import Callable
from http import HTTPStatus

from shf.config import SubscriptionConfig
from shf.core.clock import Clock
from shf.core.models import DeliveryResult, Message
from shf.delivery.circuit_breaker import (
    INITIAL_PROBE_INTERVAL,
    MAX_PROBE_INTERVAL,
    BreakerState,
    CircuitBreaker,
)
from shf.delivery.classification import (
    Disposition,
    EndpointSignal,
    Failure,
    FailureContext,
    exceeds_max_age,
    is_message_independent,
)
from shf.delivery.deferred import DeferredMessages
from shf.delivery.events import DeliveryLogger
from shf.delivery.lookahead import Lookahead
from shf.delivery.origin_history import MIN_POISON_QUOTA, OriginHistory
from shf.delivery.payloads import PayloadLoader
from shf.delivery.rate_limiter import RateLimiter
from shf.delivery.suspect_quota import SuspectQuota

MAX_EVICTION_DELAY = 60.0
PROBES_PER_NEW_MESSAGE = 4
"""While expired messages wait, they take the other probes."""
WHOLE_BATCH_PROBE_COUNT = 8
"""After a 429, batches stay whole for this many probes. Then one of their messages is suspected."""

type StartedRequest = tuple[Message, Origin, int]
"""A message, its origin and the breaker's request number."""


class Origin:
    """`name` is empty where the subscription has one origin. `evict` nacks a message with a delay."""

    def __init__(
        self,
        name: str,
        subscription: SubscriptionConfig,
        payloads: PayloadLoader,
        evict: Callable[[Message, float], None],
        rate_limiter: RateLimiter,
        logger: DeliveryLogger,
        clock: Clock,
        rng: random.Random,
    ) -> None:
        self.name = name
        self.breaker = CircuitBreaker(subscription.concurrency)
        self.deferred = DeferredMessages(payloads, lambda message: evict(message, self._eviction_delay), rng)
        self.provisional_failures: list[Failure] = []
        """Last attempts that become dead letters unless they prove to be the start of an outage."""
        self.is_steady = True
        """True if the breaker is closed and nothing here waits, so that the dispatcher can bypass it."""
        self.outage_cause: DeliveryResult | None = None
        self.opened_at = 0.0
        self._subscription = subscription
        self._rate_limiter = rate_limiter
        self._logger = logger
        self._clock = clock
        self._is_outage_logged = False
        self._history = OriginHistory()
        self._opened_request_count = 0
        self._has_probe_succeeded = False
        self._lookahead = Lookahead()
        self._suspect_quota = SuspectQuota(subscription.concurrency)
        self._is_queued_next = True

    @property
    def pending_count(self) -> int:
        return self.deferred.pending_count + len(self.provisional_failures)

    @property
    def is_outage(self) -> bool:
        return self.breaker.is_open or self._history.is_outage

    @property
    def lookahead_demand(self) -> int:
        """How many more messages to fetch while the breaker is open."""
        return max(self._lookahead.demand, 0 if self.deferred.pending_count else 1)

    @property
    def _eviction_delay(self) -> float:
        outage_duration = self._clock.monotonic() - self.opened_at if self.breaker.is_open else 0
        return min(max(MAX_PROBE_INTERVAL, outage_duration / 4), MAX_EVICTION_DELAY)

    def inherit_state(self, previous: Origin) -> None:
        self.breaker.inherit_state(previous.breaker, self._clock.monotonic())
        self.outage_cause, self.opened_at = previous.outage_cause, previous.opened_at
        self._is_outage_logged = previous._is_outage_logged
        self._history = previous._history
        self._history.restart_numbering()
        self.is_steady = False

    def drain(self) -> list[Message]:
        messages = [failure.message for failure in self.provisional_failures] + self.deferred.drain()
        self.provisional_failures.clear()
        self._lookahead.reset()
        return messages

    # Choosing the next request

    def defer(self, message: Message) -> None:
        self.is_steady = False
        if self.deferred.add(message):
            self._lookahead.record_arrival(message.message_count)

    def get_retry_after_delay(self, now: float) -> float:
        """Return the seconds left of a Retry-After that applies to this origin and not to the others."""
        return max(0, self._rate_limiter.origin_deadlines.get(self.name, now) - now)

    def is_blocked(self, now: float) -> bool:
        return self.breaker.is_open or self.get_retry_after_delay(now) > 0

    def get_delay(self, now: float) -> float:
        """Return the seconds until time alone lets `select_request` return a request, or 0."""
        if not self.deferred.pending_count:
            return 0
        delay = (
            self.breaker.get_probe_delay(now) if self.breaker.is_open else self._suspect_quota.get_delay(now)
        )
        return max(delay, self.get_retry_after_delay(now))

    def select_request(self, now: float) -> Callable[[], StartedRequest] | None:
        """Return a function that starts a request for a deferred message, if one may start at `now`."""
        breaker, deferred = self.breaker, self.deferred
        if not deferred.pending_count or self.get_retry_after_delay(now):
            return None
        if breaker.is_open:
            return None if breaker.get_probe_delay(now) else self._start_probe
        if deferred.has_skipped and self._suspect_quota.allows_trial(now):
            return self._start_trial
        if not breaker.free_slot_count:
            return None
        if self._is_queued_next and deferred.queued_count:
            return self._start_queued
        if deferred.has_retry_next:
            return self._start_retry
        if deferred.has_suspect_next and self._suspect_quota.allows_suspect(now, breaker.concurrency_limit):
            return self._start_suspect
        return self._start_queued if deferred.queued_count else None

    def _start_probe(self) -> StartedRequest:
        cause, probe_number, now = self.outage_cause, self.breaker.probe_count + 1, self._clock.monotonic()
        assert cause is not None
        if probe_number > 1 and not self._is_outage_logged:
            # Not at once: bad messages can open the breaker, and the first probe then closes it.
            self._is_outage_logged = True
            self._logger.log_outage_started(self.name, cause)
        request_number = self.breaker.start_probe(now)
        # An expired message needs a failure of its own to become a dead letter.
        has_expired = exceeds_max_age(self._subscription, self.deferred.get_oldest(), self._clock.unix_time())
        if has_expired:
            self.breaker.expedite_probe(
                now + (0 if is_message_independent(cause) else INITIAL_PROBE_INTERVAL)
            )
        if is_message_independent(cause) or (has_expired and probe_number % PROBES_PER_NEW_MESSAGE):
            return self.deferred.take_oldest(), self, request_number
        is_throttled = cause.status == HTTPStatus.TOO_MANY_REQUESTS
        split_batch = not is_throttled or probe_number > WHOLE_BATCH_PROBE_COUNT
        message = self.deferred.take_probe(probe_number, split_batch=split_batch)
        self._lookahead.extend(self.deferred.pending_count + self.breaker.in_flight_count)
        return message, self, request_number

    def _start_trial(self) -> StartedRequest:
        message = self.deferred.take_oldest_skipped()
        self._suspect_quota.record_start(message, self._clock.monotonic(), is_trial=True)
        return message, self, self.breaker.start_untracked_request()

    def _start_suspect(self) -> StartedRequest:
        request = self._start_retry()
        self._suspect_quota.record_start(request[0], self._clock.monotonic())
        return request

    def _start_retry(self) -> StartedRequest:
        self._is_queued_next = True
        return self.deferred.take_next(), self, self.breaker.start_request()

    def _start_queued(self) -> StartedRequest:
        self._is_queued_next = False
        return self.deferred.take_queued(), self, self.breaker.start_request()

    # Recording results

    def create_context(self, message: Message, sent_at: float) -> FailureContext:
        history = self._history
        is_skipped = message.failures is None and self._suspect_quota.is_in_flight(message)
        return FailureContext(
            now=self._clock.unix_time(),
            sent_at=sent_at,
            accepted_at=history.accepted_at,
            poison_cutoff=history.poison_cutoff,
            is_skipped=is_skipped and self._has_probe_succeeded and history.poison_quota > 0,
            other_failure_count=history.count_other_failures(message.idempotency_key),
            is_at_slow_start_limit=self.breaker.is_at_slow_start_limit,
        )

    def record_success(self, message: Message, request_number: int, sent_at: float, unix_now: float) -> None:
        if self.is_steady and message.failures is None:
            # The healthy path: all that the calls below would do, without their cost.
            self.breaker.in_flight_numbers.discard(request_number)
            history = self._history
            history.accepted_at, history.new_message_sent_at = unix_now, sent_at
            history.poison_quota = MIN_POISON_QUOTA
            return
        self.breaker.record_success(request_number)
        is_retry, is_after_opening = message.failures is not None, request_number > self._opened_request_count
        self._has_probe_succeeded |= is_after_opening
        extends_quota = is_retry or (is_after_opening and self.deferred.has_skipped)
        self._history.record_acceptance(sent_at, unix_now, is_new=not is_retry, extends_quota=extends_quota)
        if is_retry:
            self.breaker.record_retry_result(is_success=True)
        self._record_available(message, request_number)

    def record_cancellation(self, message: Message, request_number: int) -> None:
        """Record that a started request was not sent, or says nothing about the endpoint."""
        self.breaker.record_no_signal(request_number)
        self._finish_request(message, is_success=False)

    def record_failure(self, failure: Failure, request_number: int) -> None:
        message, classification = failure.message, failure.classification
        breaker, now, was_open = self.breaker, self._clock.monotonic(), self.breaker.is_open
        self.is_steady = False
        self._signal_breaker(failure, request_number, now)
        if classification.signal is EndpointSignal.AVAILABLE:
            self._record_available(message, request_number)
            return
        if classification.is_poison:
            breaker.record_retry_result(is_success=False)
            if breaker.is_open:
                # It was sent, so the next probe must be a new message, and not the next poison one.
                self.outage_cause = failure.result
            if self._history.record_poison(message, request_number, failure.context.now):
                # The other messages in that row may be poison too.
                breaker.expedite_probe(now)
        elif classification.signal is not EndpointSignal.NONE:
            self._history.record_failure(_get_keys(message), request_number)
        if breaker.is_open and not was_open:
            self.opened_at, self._opened_request_count = now, breaker.request_count
            self._has_probe_succeeded = False
            self._lookahead.reset()
            if not is_message_independent(failure.result):
                self._lookahead.extend(self.deferred.pending_count)
        elif classification.is_counted and self._subscription.retry.max_attempts is not None:
            # While it is open, that is due to `max-wait`, and the other messages are probably overdue too.
            breaker.expedite_probe(now + INITIAL_PROBE_INTERVAL)
        self._finish_request(message, is_success=False)

    def _signal_breaker(self, failure: Failure, request_number: int, now: float) -> None:
        message, classification = failure.message, failure.classification
        match classification.signal:
            case EndpointSignal.AVAILABLE:
                self.breaker.record_success(request_number)
            case EndpointSignal.RESPONDING:
                self.breaker.record_response(request_number)
            case EndpointSignal.UNAVAILABLE:
                # One bad message can fail a batch, so a batch that is split is one failure.
                keys = (
                    [message.idempotency_key]
                    if classification.disposition is Disposition.SPLIT
                    else _get_keys(message)
                )
                self.breaker.record_failure(request_number, keys, now)
                self.outage_cause = failure.result
            case EndpointSignal.UNREACHABLE:
                self.breaker.record_unreachable(request_number, now)
                self.outage_cause = failure.result
            case EndpointSignal.NONE:
                self.breaker.record_no_signal(request_number)

    def _record_available(self, message: Message, request_number: int) -> None:
        self._history.record_available(request_number)
        self._finish_request(message, is_success=True)
        is_idle = not (self.pending_count or self._history.has_failures) and self._suspect_quota.is_idle
        self.is_steady = is_idle and self.breaker.state is BreakerState.CLOSED

    def _finish_request(self, message: Message, *, is_success: bool) -> None:
        now = self._clock.monotonic()
        self.deferred.record_result(message, is_success=is_success)
        self._suspect_quota.record_result(message, now, is_success=is_success)
        if self._is_outage_logged and not self.breaker.is_open:
            assert self.outage_cause is not None
            self._is_outage_logged = False
            self._logger.log_outage_ended(self.name, self.outage_cause, now - self.opened_at)


def _get_keys(message: Message) -> list[str]:
    return [member.idempotency_key for member in message.list_members()]
