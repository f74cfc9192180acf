"""Recognizes a JSON body."""

import re

import msgspec

MAX_FULLY_CHECKED_BYTES = 8192
_OBJECT_START_PATTERN = re.compile(rb'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
_CONTAINER_STARTS = frozenset({b"{", b"["})
# Skipping a value checks its syntax, and builds no object.
_skip_json = msgspec.json.Decoder(msgspec.Raw).decode


def is_json_container(body: bytes) -> bool:
    """Return whether `body` is one JSON object or array. Of a large one, only its outline is checked."""
    if len(body) > MAX_FULLY_CHECKED_BYTES and _has_object_outline(body):
        return True
    if body.lstrip()[:1] not in _CONTAINER_STARTS:
        return False
    try:
        _skip_json(body)
    except ValueError, RecursionError:
        return False
    return True


def _has_object_outline(body: bytes) -> bool:
    """Whether it starts and ends like an object or an array of them, and is one line, unlike NDJSON."""
    if (match := _OBJECT_START_PATTERN.match(body)) is None:
        return False
    return body[-16:].rstrip().endswith(b"]" if match[1] else b"}") and body.find(b"\n", 0, -2) < 0
