"""Tests permissions and limits with frames that the server rejects or ignores, so that nothing is stored."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from shf.brokers.errors import BrokerError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import Json, encode_headers, encode_publish
from shf.brokers.nats.connection import (
    Connection,
    NoRespondersError,
    PermissionDeniedError,
    SubscriptionLimitError,
)
from shf.brokers.nats.heartbeats import get_heartbeat_subject
from shf.core.encoding import decode, encode
from shf.core.subjects import covers_subject

# No stream can have a name with a space.
_INVALID_STREAM_NAME = "shf check"
# Not 0, to which the server does not respond.
_UNUSED_SEQUENCE = 10**18
_USER_INFO_SUBJECT = b"$SYS.REQ.USER.INFO"


@dataclass(frozen=True)
class Probe:
    subject: bytes
    payload: bytes = b""
    header_block: bytes = b""


def create_api_probe(api: JetStreamApi, operation: str) -> Probe:
    """Return a request that lacks a valid name, config or sequence. Not for a purge, which needs none."""
    needs_name = operation.startswith(("STREAM.CREATE.", "STREAM.UPDATE."))
    body = {"name": _INVALID_STREAM_NAME} if needs_name else {}
    return Probe(api.get_subject(operation), json.dumps(body).encode())


def create_write_probe(subject: str) -> Probe:
    """Return a message that no stream stores. Only for internal subjects: a subscriber would receive it."""
    return Probe(
        encode(subject), header_block=encode_headers([("Nats-Expected-Stream", _INVALID_STREAM_NAME)])
    )


def create_ack_probe(stream_name: str, consumer_name: str) -> Probe:
    """Return a lease renewal for a sequence that no message has."""
    return Probe(encode(f"$JS.ACK.{stream_name}.{consumer_name}.1.{_UNUSED_SEQUENCE}.1.1.0"), b"+WPI")


async def check_permissions(connection: Connection, probes: Sequence[Probe]) -> None:
    """Raise PermissionDeniedError for the first of `probes` that the account may not publish."""
    # Without a reply subject, a pull request receives nothing.
    frames = [encode_publish(probe.subject, b"", probe.header_block, probe.payload) for probe in probes]
    await _send_frames(connection, [probe.subject for probe in probes], b"".join(frames))


async def check_heartbeat_permissions(api: JetStreamApi) -> None:
    subject = encode(get_heartbeat_subject(api))
    # Other processes ignore an empty heartbeat.
    frames = b"SUB %b probe\r\nUNSUB probe\r\n%b" % (subject, encode_publish(subject, b"", b"", b""))
    await _send_frames(api.connection, [subject], frames)


async def check_subscription_capacity(connection: Connection, count: int) -> None:
    """Raise SubscriptionLimitError unless the server accepts `count` more subscriptions."""
    inbox = connection.create_inbox()
    # In one write, so that no other subscription is rejected because of these.
    frames = [b"SUB %b probe%d\r\n" % (inbox, index) for index in range(count)]
    frames += [b"UNSUB probe%d\r\n" % index for index in range(count)]
    if not await connection.ping(b"".join(frames)):
        raise SubscriptionLimitError


async def check_route(connection: Connection, probe: Probe) -> None:
    """Raise BrokerError unless `probe` reaches its stream or consumer, which must exist."""
    try:
        await connection.request(probe.subject, probe.payload, probe.header_block)
    except NoRespondersError:
        raise BrokerError(f"{decode(probe.subject)} does not reach JetStream: import it") from None


async def get_publish_permissions(connection: Connection) -> Json | None:
    """Return the user's `allow` and `deny` patterns, or None if the server does not disclose them."""
    try:
        if connection.client.server_version >= (2, 10):
            user_info = json.loads(await connection.request(_USER_INFO_SUBJECT))["data"]
            return (user_info.get("permissions") or {}).get("publish") or {}
    except PermissionDeniedError:
        return None
    except NoRespondersError:
        pass
    return None if connection.client.server_info.get("auth_required") else {}


def is_permitted(permissions: Json, subject: str) -> bool:
    def matches(key: str) -> bool:
        return any(covers_subject(pattern, subject) for pattern in permissions.get(key) or ())

    return (not permissions.get("allow") or matches("allow")) and not matches("deny")


async def _send_frames(connection: Connection, subjects: Sequence[bytes], frames: bytes) -> None:
    errors: list[BrokerError] = []
    with ExitStack() as stack:
        for subject in subjects:
            stack.enter_context(connection.watch_errors(subject, errors.append))
        await connection.ping(frames)  # The server reports each violation before its PONG.
    if errors:
        raise errors[0]
