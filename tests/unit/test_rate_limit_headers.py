import pytest

from shf.http.rate_limit_headers import get_reset_delay

NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("headers", "expected_delay"),
    [
        ({"x-ratelimit-reset": "30"}, 30),
        ({"x-ratelimit-reset": f"{NOW + 30}.5"}, 30.5),
        ({"x-ratelimit-reset": f"{NOW + 30}000"}, 30),
        ({"x-ratelimit-reset": f"{NOW - 30}"}, 0),
        ({"ratelimit": "limit=10, remaining=0, reset=7"}, 7),
        ({"ratelimit": '"day";r=900;t=80000, "burst";r=0;t=2'}, 2),
        ({"ratelimit-reset": "5", "x-ratelimit-reset": f"{NOW + 30}"}, 5),
        ({"x-ratelimit-reset": "nan", "ratelimit": "t=-1"}, None),
        ({}, None),
    ],
)
def test_reset_delay(headers, expected_delay):
    assert get_reset_delay(headers, NOW) == expected_delay
