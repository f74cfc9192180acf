"""Escaping, redaction and rate limiting of text that is logged or displayed."""

import json
import tracemalloc
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shf.core.encoding import decode, escape_unprintable
from shf.core.logging import LogRateLimiter
from shf.core.redaction import SecretRedactor
from shf.core.url import parse_url
from shf.http.headers import encode_header_value

SECRET = 'p/ä"ss <w>ord'


@given(st.binary())
def test_escape_unprintable_returns_printable_text_for_any_bytes(raw):
    assert escape_unprintable(decode(raw)).isprintable()


def test_escape_unprintable_keeps_accents_and_escapes_control_characters():
    assert escape_unprintable(decode("café\x1b[2J\n".encode() + b"\xff")) == r"café\x1b[2J\n\xff"


@given(st.binary())
def test_encode_header_value_returns_valid_value_for_any_bytes(raw):
    assert all(byte == 9 or 32 <= byte != 127 for byte in encode_header_value(decode(raw)).encode())


@pytest.mark.parametrize(
    "encoded_secret", [SECRET, json.dumps(SECRET)[1:-1], quote(SECRET), quote(SECRET, safe="")]
)
def test_secret_is_redacted_in_each_encoding(encoded_secret):
    assert SecretRedactor([SECRET]).redact(f"got {encoded_secret}!".encode()) == b"got ***!"


def test_redaction_drops_truncated_secret():
    assert b"hunt" not in SecretRedactor(["hunter2"]).redact_with(
        (), b"the password is hunte", is_complete=False
    )


def test_log_rate_limiter_suppresses_and_counts_lines_per_key():
    limiter = LogRateLimiter(burst=2, interval=10)
    assert [limiter.try_acquire("a", now) for now in (0, 0, 0, 1, 2)] == [0, 0, None, None, None]
    assert limiter.try_acquire("b", 2) == 0
    assert limiter.try_acquire("a", 11) == 3


def test_long_url_is_not_cached():
    tracemalloc.start()
    for index in range(10):
        parse_url(f"http://{index}{'u' * 100_000}@example.com/")
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert retained_bytes < 100_000
