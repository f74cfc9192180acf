"""The generic cell rate algorithm (GCRA): when the next request may start."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from shf.core.units import Rate

if TYPE_CHECKING:
    from shf.delivery.rate_limit_group import RateLimitGroup

MAX_TIMER_TOLERANCE = 0.01
POLL_INTERVAL = 0.02
RESERVATION_POLL_INTERVAL = 0.005


class RateLimiter:
    """Spaces requests evenly on a virtual schedule. All times are monotonic seconds.

    Timers fire late, so a small delay is made up for; without that, 2,000 requests a second would come
    out as 900. The emission interval is widened by the same amount, so that no window of one period has
    more than the rate plus `burst` - 1.
    """

    def __init__(self, rate: Rate | None, burst: int, group: RateLimitGroup | None = None) -> None:
        self._timer_tolerance = 0.0 if rate is None else min(MAX_TIMER_TOLERANCE, rate.period / 100)
        self._emission_interval = 0.0 if rate is None else (rate.period + self._timer_tolerance) / rate.count
        self._burst = burst
        self._burst_tolerance = (burst - 1) * self._emission_interval
        self.next_permit_time = -math.inf
        self._blocked_until = -math.inf
        self._lease_deadline = math.inf
        self.interval = self._emission_interval
        """The seconds between this process's requests."""
        self.group = group
        self.retry_after_deadline = -math.inf
        self.origin_deadlines: dict[str, float] = {}
        """Where a subscription has several origins: the Retry-After of each, which the scheduler applies."""
        self.reserve_permit: Callable[[float, float], bool] | None = None
        """If set, a permit is issued only once this returns True. It is called with the current time, and
        with the time at which a single process with the whole rate would get the permit after this one.
        """

    @property
    def emission_interval(self) -> float:
        """The seconds between requests of all processes together."""
        return self._emission_interval

    @property
    def min_interval(self) -> float:
        """The seconds between this process's requests, if no other member of its group is busy."""
        return max(self.interval, self.group.limiter.interval) if self.group else self.interval

    @property
    def refill_duration(self) -> float:
        """The seconds after which a limiter that has issued its whole burst is like a new one."""
        return self._burst * self._emission_interval

    def try_acquire(self, now: float) -> float:
        """Take a permit and return 0, or return the seconds until one may be available."""
        permit_time = self.next_permit_time
        if permit_time > now:
            return permit_time - now
        if now > self._lease_deadline:
            return POLL_INTERVAL
        if now - permit_time > self._burst_tolerance + self._timer_tolerance:
            permit_time = now - self._burst_tolerance
        if self.reserve_permit and not self.reserve_permit(now, permit_time + self._emission_interval):
            return RESERVATION_POLL_INTERVAL
        if self.group is not None and (delay := self.group.try_acquire(self, now)):
            return delay
        self.next_permit_time = permit_time + self.interval
        return 0

    def block_until(self, deadline: float) -> None:
        self._blocked_until = max(self._blocked_until, deadline)
        self.next_permit_time = max(self.next_permit_time, deadline)

    def apply_retry_after(self, deadline: float, origin: str = "") -> None:
        """Like `block_until`, for a `deadline` that the endpoint set, which status reports.

        With an `origin`, permits are not affected.
        """
        if origin:
            self.origin_deadlines[origin] = max(self.origin_deadlines.get(origin, deadline), deadline)
            return
        self.retry_after_deadline = max(self.retry_after_deadline, deadline)
        self.block_until(deadline)

    def set_lease_deadline(self, deadline: float) -> None:
        """Issue no permit after `deadline`, unless it is extended."""
        self._lease_deadline = deadline

    def set_replica_count(self, replica_count: int) -> None:
        """Use an equal share of the rate and of the burst."""
        interval = self._emission_interval * replica_count
        self.next_permit_time = max(self.next_permit_time + interval - self.interval, self._blocked_until)
        self._burst_tolerance = (max(1, self._burst // replica_count) - 1) * interval
        self.interval = interval

    def stagger_start(self, now: float, rank: int) -> None:
        """Start `rank` intervals late, so that replicas that start together do not send together."""
        if rank:
            start_time = max(now, self._blocked_until) + rank * self._emission_interval
            self.next_permit_time = max(self.next_permit_time, start_time)
