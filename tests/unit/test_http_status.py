import pytest

from shf.core.http_status import format_statuses, parse_status_range


@pytest.mark.parametrize(
    ("text", "expected"), [("100", [100]), (" 599 ", [599]), ("4XX", list(range(400, 500)))]
)
def test_parse_status_range_accepts_status_or_class(text, expected):
    assert list(parse_status_range(text)) == expected


@pytest.mark.parametrize(
    "text", ["", "none", "99", "099", "1000", "6xx", "40x", "200,204", "\uff14\uff10\uff14"]
)
def test_parse_status_range_returns_none_for_invalid_text(text):
    assert parse_status_range(text, max_status=999) is None


def test_status_above_599_requires_higher_max_status():
    assert parse_status_range("600") is None
    assert list(parse_status_range("999", max_status=999)) == [999]


def test_format_statuses_collapses_only_complete_classes():
    assert format_statuses(frozenset({429, *range(500, 600), 404})) == [404, 429, "5xx"]
