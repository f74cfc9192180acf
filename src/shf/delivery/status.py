"""A worker's status: why it is not delivering, or not at full speed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.config import SubscriptionConfig
from shf.core.clock import Clock
from shf.core.states import Blocker, WorkerState
from shf.core.timestamps import format_timestamp
from shf.core.units import format_duration
from shf.delivery.events import get_outage_state
from shf.delivery.handler import Handler
from shf.delivery.origin import Origin
from shf.delivery.rate_limiter import RateLimiter
from shf.delivery.scheduler import Scheduler
from shf.delivery.stats import RECENT_WINDOW, DeliveryStats

RATE_LIMITED_STATE_TTL = 1.0
"""Between a permit and the next message's arrival nothing waits, although the limit is the bottleneck."""


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    state: WorkerState
    reason: str
    in_flight_count: int
    """Requests."""
    pending_count: int
    """Messages that this process holds, and that are in no request."""
    is_endpoint_up: bool
    """False also during an outage of the token server or of the reply destination."""


@dataclass(slots=True)
class ConnectionState:
    is_connected: bool = False
    was_connected: bool = False
    """At any time."""
    error: BrokerError | None = None
    """Why it is not connected."""
    failed_at: float = 0.0

    def record_connect(self) -> None:
        self.is_connected = self.was_connected = True
        self.error = None

    def record_error(self, error: BrokerError, now: float) -> None:
        if self.error is None:
            self.failed_at = now
        self.error = error


class BlockerSource(Protocol):
    def get_blocker(self) -> Blocker | None: ...


@dataclass(frozen=True, slots=True)
class StatusReader:
    subscription: SubscriptionConfig
    connection: ConnectionState
    handler: Handler
    origins: Sequence[Origin]
    scheduler: Scheduler
    rate_limiter: RateLimiter
    stats: DeliveryStats
    clock: Clock
    blocker_sources: Sequence[BlockerSource]

    def get_status(self, in_flight_count: int, pending_count: int) -> WorkerStatus:
        has_messages = bool(in_flight_count or pending_count)
        default = Blocker(WorkerState.RUNNING if has_messages else WorkerState.IDLE, "")
        blocker = next(filter(None, self._get_blockers(in_flight_count, has_messages)), default)
        tokens = self.handler.tokens
        is_token_server_down = (
            has_messages and tokens is not None and tokens.last_error and not tokens.get_valid_token()
        )
        is_down = is_token_server_down or any(origin.breaker.is_open for origin in self.origins)
        return WorkerStatus(blocker.state, blocker.reason, in_flight_count, pending_count, not is_down)

    def _get_blockers(self, in_flight_count: int, has_messages: bool) -> Iterator[Blocker | None]:
        """In the order in which an operator should fix them."""
        yield self._get_connection_blocker()
        if has_messages and (tokens := self.handler.tokens) is not None and not tokens.get_valid_token():
            yield Blocker(WorkerState.NO_TOKEN, tokens.last_error or "a token request is in progress")
        yield self._get_retry_after_blocker()
        yield self._get_outage_blocker()
        for source in self.blocker_sources:
            yield source.get_blocker()
        if summary := self.stats.recent.get_failure_summary(self.clock.unix_time()):
            reason = (
                f"{summary.failure_count:,} of {summary.request_count:,} requests of the last "
                f"{RECENT_WINDOW}s failed; most often: {summary.cause}"
            )
            yield Blocker(WorkerState.FAILING, reason)
        yield self._get_limit_blocker(in_flight_count)

    def _get_connection_blocker(self) -> Blocker | None:
        if (error := self.connection.error) is None:
            return (
                None
                if self.connection.is_connected
                else Blocker(WorkerState.STARTING, "connecting to the broker")
            )
        is_unreachable = isinstance(error, BrokerConnectionError)
        state = WorkerState.BROKER_UNREACHABLE if is_unreachable else WorkerState.CANNOT_CONNECT
        return Blocker(state, f"since {self._format_time(self.connection.failed_at)}: {error}")

    def _get_retry_after_blocker(self) -> Blocker | None:
        deadlines = {"": self.rate_limiter.retry_after_deadline} | self.rate_limiter.origin_deadlines
        reasons = [
            f"{origin} until {self._format_time(deadline)}, by the endpoint's Retry-After".lstrip()
            for origin, deadline in deadlines.items()
            if deadline > self.clock.monotonic()
        ]
        return Blocker(WorkerState.RETRY_AFTER, "; ".join(reasons)) if reasons else None

    def _get_outage_blocker(self) -> Blocker | None:
        outages = [
            (origin, cause)
            for origin in self.origins
            if origin.breaker.is_open and (cause := origin.outage_cause)
        ]
        if not outages:
            return None
        state = get_outage_state(outages[0][1])
        descriptions = [
            f"{origin.name} since {self._format_time(origin.opened_at)}: ".lstrip()
            + str(cause).removeprefix(f"{state}: ")
            for origin, cause in outages
        ]
        return Blocker(state, "; ".join([*descriptions, "the circuit breaker is open, and shf only probes"]))

    def _get_limit_blocker(self, in_flight_count: int) -> Blocker | None:
        concurrency, rate = self.subscription.concurrency, self.subscription.rate_limit
        for origin in self.origins:
            if origin.breaker.is_at_slow_start_limit:
                reason = f"slow start: at {origin.breaker.concurrency_limit} of {concurrency} slots"
                return Blocker(WorkerState.RECOVERING, reason)
        if in_flight_count >= concurrency:
            reason = f"every slot waits for the endpoint: concurrency = {concurrency}"
            return Blocker(WorkerState.AT_CONCURRENCY, reason)
        limits = [f"rate-limit = {rate}"] if rate else []
        if group_rate := self.subscription.group_rate:
            limits.append(f"rate-limit-group {self.subscription.rate_limit_group} = {group_rate}")
        if limits and self.scheduler.permit_time + RATE_LIMITED_STATE_TTL > self.clock.monotonic():
            return Blocker(WorkerState.RATE_LIMITED, f"messages wait for a permit: {', '.join(limits)}")
        return None

    def _format_time(self, monotonic_time: float) -> str:
        offset = monotonic_time - self.clock.monotonic()
        duration = format_duration(round(abs(offset)))
        timestamp = format_timestamp(int((self.clock.unix_time() + offset) * 1e9), "seconds")
        return f"{timestamp} (in {duration})" if offset > 0 else f"{timestamp} ({duration} ago)"
