import bisect
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shf.core.units import Rate
from shf.delivery.rate_limiter import RateLimiter


def collect_permit_times(limiter, count, get_timer_delay=lambda: 0):
    """Return when a sender that always has a message gets its first `count` permits."""
    now, times = 0.0, []
    while len(times) < count:
        if delay := limiter.try_acquire(now):
            now += delay + 1e-9 + get_timer_delay()
        else:
            times.append(now)
    return times


def count_max_in_window(period, times):
    return max(bisect.bisect_left(times, start + period - 1e-6) - index for index, start in enumerate(times))


@settings(derandomize=True, deadline=None, database=None)
@given(
    count=st.integers(1, 300),
    period=st.sampled_from([0.05, 1.0, 60.0]),
    burst=st.integers(1, 20),
    seed=st.integers(),
)
def test_no_period_exceeds_rate_and_burst_with_late_timers(count, period, burst, seed):
    generator = random.Random(seed)
    times = collect_permit_times(
        RateLimiter(Rate(count, period), burst),
        3 * count + 40,
        lambda: generator.choice([0, 0, 0.001, 0.009, 2]),
    )
    assert count_max_in_window(period, times) <= count + burst - 1


def test_millisecond_timers_reach_high_rate_within_two_percent():
    times = collect_permit_times(RateLimiter(Rate(5000, 1.0), 1), 10_000, lambda: 0.001)
    assert len(times) / times[-1] > 4900


def test_permits_are_evenly_spaced_from_the_first():
    times = collect_permit_times(RateLimiter(Rate(50, 60.0), 1), 10)
    assert [end - start for start, end in itertools.pairwise(times)] == pytest.approx([1.2] * 9, rel=0.001)


def test_idle_time_does_not_accumulate_more_than_burst():
    limiter = RateLimiter(Rate(1, 1.0), 3)
    for now in 0, 1000:
        assert [limiter.try_acquire(now) > 0 for _ in range(4)] == [False, False, False, True]


@pytest.mark.parametrize("rate", [None, Rate(10, 1.0)])
def test_earlier_deadline_does_not_shorten_block(rate):
    limiter = RateLimiter(rate, 5)
    limiter.block_until(3)
    limiter.block_until(1)
    assert limiter.try_acquire(2) == 1
    assert limiter.try_acquire(3) == 0


@pytest.mark.parametrize("blocked_until", [0, 30])
def test_replicas_that_start_together_interleave(blocked_until):
    delays = []
    for rank in range(3):
        limiter = RateLimiter(Rate(1, 60.0), 1)
        limiter.set_replica_count(3)
        limiter.block_until(blocked_until)
        limiter.stagger_start(0, rank)
        delays.append(round(limiter.try_acquire(0)) - blocked_until)
    assert delays == [0, 60, 120]


def test_smaller_share_delays_next_permit():
    limiter = RateLimiter(Rate(1, 60.0), 1)
    limiter.try_acquire(0)
    limiter.set_replica_count(2)
    assert round(limiter.try_acquire(60)) == 60


def test_expired_lease_prevents_reservation():
    limiter = RateLimiter(Rate(1, 60.0), 1)
    limiter.reserve_permit = lambda *_: pytest.fail("a follower must not write the leader's state")
    limiter.set_lease_deadline(0)
    assert limiter.try_acquire(1) > 0
