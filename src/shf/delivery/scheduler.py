"""Decides which message is sent next and when, and how many more to fetch."""

import asyncio
import math
from collections.abc import Callable, Sequence

from shf.core.clock import Clock
from shf.core.models import Message
from shf.delivery.buffer import MessageBuffer
from shf.delivery.handler import Handler
from shf.delivery.origin import Origin, StartedRequest
from shf.delivery.prefetch import PrefetchController
from shf.delivery.rate_limiter import RateLimiter

MIN_TIMER_DELAY = 0.001
"""An event loop turns a shorter timer into a busy wait."""


class Scheduler:
    """Acquires a slot and then a permit: a permit that waited for a slot would break the request spacing.

    `on_due` is called when a permit or a probe becomes due, and `on_demand` when a fetch may be needed.
    `on_disabled` is called when a message is added to the buffer while `is_enabled` is False.
    """

    def __init__(
        self,
        concurrency: int,
        handler: Handler,
        buffer: MessageBuffer,
        origins: Sequence[Origin],
        rate_limiter: RateLimiter,
        clock: Clock,
        on_due: Callable[[], None],
        on_demand: Callable[[], None],
        on_disabled: Callable[[], None],
    ) -> None:
        self._concurrency = concurrency
        self._get_origin_name = handler.get_origin
        self._buffer = buffer
        self._ready = buffer.ready
        self._origins = list(origins)
        self._origins_by_name = {origin.name: origin for origin in origins}
        self._only_origin = origins[0] if len(origins) == 1 else None
        self._rate_limiter = rate_limiter
        self._clock = clock
        self._on_due = on_due
        self._on_demand = on_demand
        self._on_disabled = on_disabled
        self._prefetch = PrefetchController(clock.monotonic(), buffer.messages_per_request)
        self._is_deferred_next = True
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf
        tokens, try_acquire = handler.tokens, rate_limiter.try_acquire
        # No permit without a token: messages then wait unsent, where a pause or a stop finds them.
        self.try_acquire_permit: Callable[[float], float] = (
            try_acquire if tokens is None else lambda now: tokens.poll_token(now) or try_acquire(now)
        )
        self.is_enabled = False
        self.permit_time = -math.inf
        """When the last permit that a message had to wait for is due."""

    def add(self, messages: Sequence[Message]) -> None:
        if messages:
            self._prefetch.record_fetch(self._clock.monotonic(), messages, buffered_count=len(self._ready))
            self._buffer.add(messages)

    def restore_unsent(self, message: Message) -> None:
        """Return a message whose request was started, and not sent."""
        if self._buffer.is_current(message):
            self._ready.appendleft(message)
            self.requeue_if_disabled()

    def requeue_if_disabled(self) -> None:
        if not self.is_enabled:
            self._on_disabled()

    def start_request(self, in_flight_count: int) -> StartedRequest | None:
        """Take the next message and a permit, or return None if no request may start now."""
        origin, ready = self._only_origin, self._ready
        if origin is None or not origin.is_steady or (ready and ready[0].failures is not None):
            return self._start_selected_request(in_flight_count)
        if not ready or in_flight_count >= self._concurrency or not self.is_enabled:
            return None
        now = self._clock.monotonic()
        if delay := self.try_acquire_permit(now):
            self._wait_for_permit(now, delay)
            return None
        if len(ready) <= self._prefetch.low_watermark + 1:
            self._on_demand()
        return ready.popleft(), origin, origin.breaker.start_request()

    def get_fetch_count(self, in_flight_count: int) -> int:
        now = self._clock.monotonic()
        lookahead_count = max([origin.lookahead_demand * origin.breaker.is_open for origin in self._origins])
        request_count = math.ceil(lookahead_count / self._buffer.messages_per_request)
        origins = [origin for origin in self._origins if not origin.is_blocked(now)]
        if origins and not any(origin.deferred.is_full_of_retries for origin in origins):
            # With several origins, one's queue must not keep the messages of another in the broker.
            queued_count = self._only_origin.deferred.queued_count if self._only_origin else 0
            free_slot_count = sum([origin.breaker.free_slot_count for origin in origins])
            request_count += self._prefetch.get_fetch_count(
                now,
                request_count=sum([origin.breaker.request_count for origin in self._origins]),
                buffered_count=len(self._ready) + queued_count,
                free_slot_count=min(free_slot_count, self._concurrency - in_flight_count),
                interval=self._rate_limiter.min_interval,
            )
        return self._buffer.get_fetch_count(request_count)

    def get_origin(self, message: Message) -> Origin:
        if self._only_origin is not None or self._get_origin_name is None:
            return self._origins[0]
        # A message for no known origin is rejected without a request, so any breaker will do.
        return self._origins_by_name.get(self._get_origin_name(message) or "") or min(
            self._origins, key=lambda origin: origin.is_blocked(self._clock.monotonic())
        )

    def has_requests_for(self, origin: Origin) -> bool:
        """Return whether a request to `origin` is in flight, or only waits for a slot or a permit."""
        has_ready = bool(self._ready) and self.get_origin(self._ready[0]) is origin
        return has_ready or origin.breaker.in_flight_count > 0 or origin.deferred.pending_count > 0

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_deadline = None, math.inf

    def _start_selected_request(self, in_flight_count: int) -> StartedRequest | None:
        """The general case: there are several origins, or recent failures."""
        if not self.is_enabled:
            return None
        self._on_demand()
        now = self._clock.monotonic()
        ready_origin = self._defer_unsendable(now)
        if in_flight_count >= self._concurrency:
            return None
        start = self._select_deferred(now)
        if ready_origin is not None and not ready_origin.breaker.free_slot_count:
            ready_origin = None
        if start is None and ready_origin is None:
            return None
        if delay := self.try_acquire_permit(now):
            self._wait_for_permit(now, delay)
            return None
        # Deferred and new messages alternate, so that neither starves the other.
        if start is not None and (self._is_deferred_next or ready_origin is None):
            self._is_deferred_next = False
            self._origins.append(self._origins.pop(0))
            return start()
        assert ready_origin is not None
        self._is_deferred_next = True
        return self._ready.popleft(), ready_origin, ready_origin.breaker.start_request()

    def _defer_unsendable(self, now: float) -> Origin | None:
        """Defer ready messages that would block those behind them, and return the next one's origin."""
        while self._ready:
            message = self._ready[0]
            origin = self.get_origin(message)
            is_saturated = origin.breaker.is_at_slow_start_limit and self._only_origin is None
            # JetStream delivers retries first, and they could take every permit.
            if not (origin.is_blocked(now) or message.failures is not None or is_saturated):
                return origin
            origin.defer(self._ready.popleft())
        return None

    def _select_deferred(self, now: float) -> Callable[[], StartedRequest] | None:
        for origin in self._origins:
            if (start := origin.select_request(now)) is not None:
                return start
            if delay := origin.get_delay(now):
                self._set_timer(now, delay)
        return None

    def _wait_for_permit(self, now: float, delay: float) -> None:
        self.permit_time = now + delay
        self._set_timer(now, delay)

    def _set_timer(self, now: float, delay: float) -> None:
        if now + delay < self._timer_deadline - MIN_TIMER_DELAY:
            self.cancel_timer()
            self._timer_deadline = now + delay
            self._timer = asyncio.get_running_loop().call_later(max(delay, MIN_TIMER_DELAY), self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_deadline = None, math.inf
        self._on_due()
