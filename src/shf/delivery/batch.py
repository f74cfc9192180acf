"""Several messages as one request: which may join a batch, and its body and headers."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, override

from pydantic_core import from_json

from shf.config import BatchConfig
from shf.core.models import DeliveryResult, ErrorKind, Message
from shf.http.headers import join_encoded_keys

MAX_LISTED_KEYS = 128
"""The limit for `shf-batch-keys`: more keys would exceed the common header size limit of 8 KiB."""


@dataclass(slots=True, eq=False, init=False)
class Batch(Message):
    """Messages sent as one request, whose HTTP headers are `headers`. Logs identify it by `members[0]`."""

    members: Sequence[Message]
    config: BatchConfig

    def __init__(self, members: Sequence[Message], config: BatchConfig) -> None:
        self.config = config
        self.rendering = self.history_id = self.trace_id = None
        self.set_members(members)

    @property
    def message_count(self) -> int:  # type: ignore[override]
        return len(self.members)

    @override
    def list_members(self) -> Sequence[Message]:
        return self.members

    def set_members(self, members: Sequence[Message]) -> None:
        first = members[0]
        keys = join_encoded_keys([member.idempotency_key for member in members])
        self.members = members
        self.subject, self.sequence, self.timestamp = first.subject, first.sequence, first.timestamp
        self.attempt = max([member.attempt for member in members])
        self.failures = next((member.failures for member in members if member.failures), None)
        self.is_unloaded = any(member.is_unloaded for member in members)
        self.idempotency_key = (
            first.idempotency_key
            if len(members) == 1
            else f"batch-{hashlib.sha256(keys.encode()).hexdigest()[:32]}"
        )
        content_type, self.payload = _encode_body(members, self.config)
        self.headers = [("Content-Type", content_type), ("Shf-Batch-Size", str(len(members)))]
        if self.config.max_messages <= MAX_LISTED_KEYS:
            self.headers.append(("Shf-Batch-Keys", keys))

    def split(self) -> tuple[Batch, Batch]:
        middle = len(self.members) // 2
        return Batch(self.members[:middle], self.config), Batch(self.members[middle:], self.config)

    def pop_member(self) -> Batch:
        """Remove the last member, and return it as a batch of one."""
        *remaining, last = self.members
        self.set_members(remaining)
        return Batch([last], self.config)


def get_body(message: Message) -> bytes:
    rendering = message.rendering
    return message.payload if rendering is None or rendering.body is None else rendering.body


def _encode_body(members: Sequence[Message], config: BatchConfig) -> tuple[str, bytes]:
    bodies = list(map(get_body, members))
    if config.format == "json-array":
        array = b"[%b]" % b",".join(bodies)
        return "application/json", _encode_wrapper(config.wrap_key)[
            :-1
        ] + array + b"}" if config.wrap_key else array
    # JSON has a line break only between tokens, where it means nothing.
    lines = [body.replace(b"\n", b"") for body in bodies]
    if config.format == "elasticsearch":
        lines = [*(_encode_action(member), line) for member, line in zip(members, lines, strict=True)]
    return "application/x-ndjson", b"\n".join([*lines, b""]).replace(b"\r", b"")


def _encode_wrapper(wrap_key: str | None) -> bytes:
    """Return the wrapping object without its value."""
    return b"{%b:}" % json.dumps(wrap_key).encode() if wrap_key else b""


def _encode_action(message: Message) -> bytes:
    """With the key as its ID, a document that is sent again replaces itself."""
    return b'{"index":{"_id":%b}}' % json.dumps(message.idempotency_key).encode()


def count_batchable(messages: Sequence[Message], config: BatchConfig) -> int:
    """Return how many of the first `messages` fit in one batch: at least one, however large it is."""
    remaining_bytes = config.max_bytes - 1 - len(_encode_wrapper(config.wrap_key))
    is_bulk = config.format == "elasticsearch"
    for count, message in enumerate(messages[: config.max_messages]):
        remaining_bytes -= len(get_body(message)) + 1
        if is_bulk:
            remaining_bytes -= len(_encode_action(message)) + 1
        if remaining_bytes < 0:
            return max(1, count)
    return min(len(messages), config.max_messages)


async def find_invalid_json(messages: Sequence[Message]) -> dict[Message, DeliveryResult]:
    return {
        message: DeliveryResult(None, error_kind=ErrorKind.NOT_JSON, detail=error)
        for message in messages
        if (error := get_json_error(get_body(message))) is not None
    }


def get_json_error(payload: bytes) -> str | None:
    """Return why `payload` is not one JSON value, without quoting any of it, or None if it is one."""
    try:
        from_json(payload, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        return None if _is_valid_for_stdlib_parser(payload) else str(error)
    return None


def _is_valid_for_stdlib_parser(payload: bytes) -> bool:
    """`from_json` rejects some valid JSON: deep nesting, huge numbers and unpaired surrogates."""
    try:
        json.loads(payload.decode(), parse_int=len, parse_constant=_reject_constant)
    except ValueError, RecursionError:
        return False
    return True


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(constant)
