import heapq
import random
from collections import Counter

import pytest

from shf.core.units import Rate
from shf.delivery.rate_limit_group import RateLimitGroup
from shf.delivery.rate_limiter import RateLimiter


def simulate(group_rate, member_rates, seconds=20):
    """Return (time, member) for each permit of members that always have messages and wake up to 2 ms late."""
    group, rng = RateLimitGroup(Rate(group_rate, 1.0)), random.Random(1)
    limiters = [RateLimiter(rate and Rate(rate, 1.0), 1, group) for rate in member_rates]
    wakeups, permits = [(0.0, index) for index in range(len(limiters))], []
    while wakeups[0][0] < seconds:
        now, index = heapq.heappop(wakeups)
        while not (delay := limiters[index].try_acquire(now)):
            permits.append((now, index))
        heapq.heappush(wakeups, (now + max(delay, 0.001) + rng.uniform(0, 0.002), index))
    return permits


@pytest.mark.parametrize("group_rate", [2, 100, 3000])
@pytest.mark.parametrize("member_count", [1, 2, 5])
def test_busy_members_share_the_whole_rate_evenly(group_rate, member_count):
    permits = simulate(group_rate, [None] * member_count)

    times = [time for time, _ in permits]
    assert all(later - earlier >= 1 for earlier, later in zip(times, times[group_rate:], strict=False))
    share = 20 * group_rate / member_count
    assert all(
        0.85 * share <= count <= 1.15 * share for count in Counter(index for _, index in permits).values()
    )


def test_share_that_a_member_cannot_use_goes_to_the_others():
    counts = Counter(index for _, index in simulate(100, [10, None]))

    assert 160 <= counts[0] <= 200
    assert counts[1] >= 1750


def test_members_that_have_stopped_take_no_permit():
    group = RateLimitGroup(Rate(1, 60.0))
    assert group.try_acquire("first", 0) == 0

    delays = [group.try_acquire(member, 1) for member in ("stopped", "stopped too", "current")]

    assert delays[-1] < 60
    assert group.try_acquire("current", 1 + delays[-1] + 1e-6) == 0
