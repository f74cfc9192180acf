"""Mapping of retry delays to delay tiers."""

from hypothesis import given, settings
from hypothesis import strategies as st

from shf.brokers.rabbitmq.delay_queues import DELAY_TIERS_MS, get_delay_tier


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from(DELAY_TIERS_MS), st.floats(1, 1.25))
def test_delay_tier_is_within_25_percent_of_any_delay(tier_ms, ratio):
    for milliseconds in tier_ms * ratio, min(tier_ms * ratio * 1.25, DELAY_TIERS_MS[-1]):
        assert 0.75 <= get_delay_tier(milliseconds / 1000) / milliseconds <= 1.25
