import pytest
from hypothesis import given
from hypothesis import strategies as st

from shf.config import parse_config
from shf.core.models import DeliveryResult
from shf.delivery.backoff import get_backoff_delay, get_retry_after_delay


def parse_retry_config(text):
    config = (
        f'forwarder.subscriptions = [{{ subject = a, endpoint = "http://localhost", retry {{ {text} }} }}]'
    )
    return parse_config(config).subscriptions[0].retry


@pytest.mark.parametrize(
    ("settings", "delays"),
    [
        ("max = 10s", [1, 2, 4, 8, 10]),
        ("initial = 2s, factor = 3", [2, 6, 18, 54, 162]),
        ("backoff = fixed, initial = 7s", [7, 7, 7, 7, 7]),
        ("backoff = polynomial, initial = 5s", [6, 21, 86, 261, 300]),
        ("schedule = [5s, 1m, 1h]", [5, 60, 3600, 3600, 3600]),
    ],
)
def test_each_backoff_type_returns_expected_delays(settings, delays):
    policy = parse_retry_config(settings)
    assert [get_backoff_delay(policy, failure_count, 0.5) for failure_count in range(1, 6)] == delays


POLICIES = [
    parse_retry_config(text)
    for text in ("", "backoff = polynomial, power = 100", "factor = 1000, jitter = 1")
]


@given(policy=st.sampled_from(POLICIES), failure_count=st.integers(1, 2**63), random_fraction=st.floats(0, 1))
def test_backoff_never_overflows_or_exceeds_max(policy, failure_count, random_fraction):
    assert 0 <= get_backoff_delay(policy, failure_count, random_fraction) <= policy.max


def test_jitter_applies_at_max_delay():
    policy = parse_retry_config("")
    assert [get_backoff_delay(policy, 1, random_fraction) for random_fraction in (0, 1)] == pytest.approx(
        [0.8, 1.2]
    )
    assert [get_backoff_delay(policy, 99, random_fraction) for random_fraction in (0, 1)] == pytest.approx(
        [240, 300]
    )


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("3", 3),
        (" 1.5 ", 1.5),
        ("9" * 5000, 300),
        ("Thu, 01 Jan 1970 00:02:00 GMT", 20),
        ("Thursday, 01-Jan-70 00:02:00 GMT", 20),
        ("Thu, 01 Jan 1970 00:00:01 GMT", 0),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 300),
        *((garbage, 0) for garbage in ("", "soon", "-5", "nan", "inf", "1e9", "²")),
    ],
)
def test_retry_after_accepts_seconds_or_date_up_to_max_delay(header, seconds):
    assert (
        get_retry_after_delay(DeliveryResult(429, retry_after=header), unix_now=100, max_delay=300) == seconds
    )


@given(
    st.text() | st.from_regex(r"\w{3}, \d{1,30} Jan \d{1,30} \d{1,20}:\d\d:\d\d [+-]\d{1,20}", fullmatch=True)
)
def test_arbitrary_retry_after_never_raises_or_exceeds_max_delay(header):
    assert (
        0
        <= get_retry_after_delay(DeliveryResult(429, retry_after=header), unix_now=100, max_delay=300)
        <= 300
    )
