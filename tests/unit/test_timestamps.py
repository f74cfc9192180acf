import pytest

from shf.core.timestamps import format_timestamp


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ("seconds", "2023-11-14T22:13:20Z"),
        ("milliseconds", "2023-11-14T22:13:20.999Z"),
        ("microseconds", "2023-11-14T22:13:20.999999Z"),
    ],
)
def test_format_timestamp_truncates_to_precision(precision, expected):
    assert format_timestamp(1_700_000_000_999_999_999, precision) == expected
