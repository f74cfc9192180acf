"""One process's share of a rate limit that several subscriptions use together."""

import math
from collections.abc import Callable

from shf.core.units import Rate
from shf.delivery.rate_limiter import POLL_INTERVAL, RateLimiter

MAX_WAITER_LATENESS = 0.05


class RateLimitGroup:
    """Members that wait get permits in turn. All times are monotonic seconds."""

    def __init__(self, rate: Rate) -> None:
        self.limiter = RateLimiter(rate, burst=1)
        self.on_demand: Callable[[], None] | None = None
        """Set while this process has no share. It is then called instead of issuing a permit."""
        self.demanded_until = -math.inf
        """When a member last got a permit, or will ask for one again."""
        self._waiters: list[object] = []

    def try_acquire(self, member: object, now: float) -> float:
        """Take a permit for `member` and return 0, or return the seconds until its turn."""
        delay = self._get_delay(member, now)
        self.demanded_until = max(self.demanded_until, now + delay)
        return delay

    def _get_delay(self, member: object, now: float) -> float:
        if self.on_demand is not None:
            self.on_demand()
            return POLL_INTERVAL
        waiters, limiter = self._waiters, self.limiter
        if member not in waiters:
            waiters.append(member)
        index = waiters.index(member)
        # One that is ahead of it may have stopped, or have no message left.
        permit_time = limiter.next_permit_time + index * min(limiter.interval, MAX_WAITER_LATENESS)
        if permit_time > now:
            return permit_time - now
        if not (delay := limiter.try_acquire(now)):
            del waiters[: index + 1]
        return delay
