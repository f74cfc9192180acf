"""The heartbeat that each process broadcasts through a broker, and its JSON encoding.

Every release reads `process`, `places` and `answer`. With other names, old and new replicas would ignore
each other during a rolling upgrade, and each would use the full rate.
"""

import hashlib
import hmac
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from shf.config import SubscriptionConfig
from shf.core.encoding import encode

HASH_LENGTH = 12
MAX_NUMBER = 2**53
# An idle process repeats the same bytes, so with 1,000 subscriptions it is decoded once and not every time.
DECODE_CACHE_SIZE = 16


class EndpointClaim(NamedTuple):
    """A process's statement that it runs a subscription, and for which endpoint."""

    endpoint_hash: str
    """From `hash_endpoint`, with the process ID as the salt."""
    joined_at: int
    """Unix milliseconds. With the process ID it orders the processes, in the same way for all of them."""
    is_joining: bool
    """Whether the process still waits for its peers' responses, which can raise `joined_at`."""


class RetryAfterNotice(NamedTuple):
    """A `Retry-After` in progress, in seconds relative to the heartbeat, as hosts' clocks differ."""

    elapsed: float
    remaining: float


@dataclass(frozen=True, slots=True)
class Heartbeat:
    process_id: str
    storage_ids: frozenset[str] = frozenset()
    """The subscriptions and groups of whose rate limit the process takes a share."""
    is_response: bool = False
    """True if it responds to a new or changed peer. Peers do not respond to it."""
    claims: Mapping[str, EndpointClaim] = field(default_factory=dict)
    """By `get_claim_key`, like `retry_afters`. Older releases send neither."""
    retry_afters: Mapping[str, Mapping[str, RetryAfterNotice]] = field(default_factory=dict)
    """The inner key is an origin of a request queue, or "" for the whole subscription."""


def get_claim_key(subscription: SubscriptionConfig) -> str:
    """Return the key that is equal in processes that take each other's messages.

    The storage ID alone is also equal for subscriptions of one name on different queues or streams.
    """
    identity = json.dumps([subscription.storage_id, subscription.subject])
    return hashlib.sha256(identity.encode()).hexdigest()[:HASH_LENGTH]


def hash_endpoint(endpoint: str, salt: str) -> str:
    """Return a value by which endpoints can be compared. The URL itself may contain secrets."""
    return hmac.digest(encode(salt), encode(endpoint), "sha256").hex()[:HASH_LENGTH]


def encode_heartbeat(heartbeat: Heartbeat) -> bytes:
    fields = {
        "process": heartbeat.process_id,
        "places": sorted(heartbeat.storage_ids),
        "answer": heartbeat.is_response,
        "claims": heartbeat.claims,
        "retry_after": heartbeat.retry_afters,
    }
    return json.dumps(fields, separators=(",", ":")).encode()


@lru_cache(DECODE_CACHE_SIZE)
def decode_heartbeat(payload: bytes) -> Heartbeat | None:
    """Return None if `payload` is not a heartbeat. A malformed claim or notice is omitted by itself."""
    try:
        fields = json.loads(payload)
    except ValueError, RecursionError:
        return None
    match fields:
        case {"process": str(process_id), "places": list(storage_ids), "answer": is_response}:
            if not process_id.isascii():
                return None
            return Heartbeat(
                process_id,
                frozenset(storage_id for storage_id in storage_ids if isinstance(storage_id, str)),
                bool(is_response),
                _decode_values(fields.get("claims"), _decode_claim),
                _decode_values(fields.get("retry_after"), _decode_notices),
            )
    return None


def _decode_values[T](mapping: Any, decode_value: Callable[[Any], T | None]) -> dict[str, T]:
    if not isinstance(mapping, dict):
        return {}
    return {key: decoded for key, value in mapping.items() if (decoded := decode_value(value)) is not None}


def _decode_claim(value: Any) -> EndpointClaim | None:
    match value:
        case [str(endpoint_hash), int(joined_at), bool(is_joining), *_] if 0 <= joined_at < MAX_NUMBER:
            return EndpointClaim(endpoint_hash, joined_at, is_joining)
    return None


def _decode_notices(value: Any) -> dict[str, RetryAfterNotice] | None:
    return _decode_values(value, _decode_retry_after) or None


def _decode_retry_after(value: Any) -> RetryAfterNotice | None:
    match value:
        case [int() | float() as elapsed, int() | float() as remaining, *_]:
            # NaN fails these comparisons too.
            if 0 <= elapsed < MAX_NUMBER and 0 < remaining < MAX_NUMBER:
                return RetryAfterNotice(elapsed, remaining)
    return None
