import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shf.core.units import Rate, format_duration, format_size, parse_duration, parse_rate, parse_size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1h30m", 5400), ("1h 30m", 5400), ("1.5s", 1.5), ("10 minutes", 600), ("300µs", 0.0003), ("0", 0)],
)
def test_parse_duration_accepts_go_and_hocon_syntax(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "5", "-1s", "1M", "1,5s", "1h30", "infs", "99999999d", "1" * 5000 + "s"]
)
def test_parse_duration_rejects_invalid_text(text):
    with pytest.raises(ValueError, match=r"such as|at most"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0s"), (0.25, "250ms"), (10, "10s"), (59.9999, "1m"), (90.5, "1m30.5s"), (604800, "7d")],
)
def test_format_duration_returns_compact_text(seconds, text):
    assert format_duration(seconds) == text


@settings(derandomize=True)
@given(st.integers(0, 10**12))
def test_formatted_duration_round_trips(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == milliseconds / 1000


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("10MB", 10**7), ("1.5 GiB", 3 * 2**29), ("2k", 2048)]
)
def test_size_parses_and_round_trips(text, size):
    assert parse_size(text) == parse_size(format_size(size)) == size


@pytest.mark.parametrize(
    ("text", "rate"), [("50/1m", Rate(50, 60)), ("3/s", Rate(3, 1)), ("1 / 1h30m", Rate(1, 5400))]
)
def test_rate_parses_and_round_trips(text, rate):
    assert parse_rate(text) == parse_rate(str(rate)) == rate
