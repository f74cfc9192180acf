"""Encodes and decodes NATS protocol frames, header blocks, ack subjects and stored messages."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from shf.core.encoding import decode, encode
from shf.core.models import HeaderPairs

type Json = dict[str, Any]

NANOSECONDS_PER_SECOND = 10**9
MESSAGE_ID_HEADER = "Nats-Msg-Id"
"""A stream stores one message per value within its duplicate window, two minutes by default."""

_EXPECTED_REVISION_HEADER = "Nats-Expected-Last-Subject-Sequence"
_HEADER_VERSION = b"NATS/1.0"


@dataclass(slots=True)
class StoredMessage:
    sequence: int
    timestamp: int
    """Unix nanoseconds."""
    subject: str
    headers: HeaderPairs
    data: bytes


def encode_publish(subject: bytes, reply_subject: bytes, header_block: bytes, payload: bytes) -> bytes:
    if not header_block:
        return b"PUB %b %b %d\r\n%b\r\n" % (subject, reply_subject, len(payload), payload)
    sizes = len(header_block), len(header_block) + len(payload)
    return b"HPUB %b %b %d %d\r\n%b%b\r\n" % (subject, reply_subject, *sizes, header_block, payload)


def encode_ack_commands(commands: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Return one PUB frame for each pair of an ack subject and a body."""
    return b"".join([b"PUB %b %d\r\n%b\r\n" % (subject, len(body), body) for subject, body in commands])


def encode_headers(headers: HeaderPairs) -> bytes:
    if not headers:
        return b""
    # A line break in a name or value would start another header.
    lines = [f"{name}: {value}".replace("\r", " ").replace("\n", " ") for name, value in headers]
    return b"%b\r\n%b\r\n\r\n" % (_HEADER_VERSION, encode("\r\n".join(lines)))


def encode_expected_revision(revision: int | None) -> bytes:
    """Return the header block of a compare-and-set publish, or an empty one if `revision` is None.

    `revision` is the sequence of the subject's last message, or 0 if the subject must have none.
    """
    return b"" if revision is None else encode_headers([(_EXPECTED_REVISION_HEADER, str(revision))])


def parse_headers(header_block: bytes) -> HeaderPairs:
    """Return the headers in order, including repeated names."""
    headers = []
    for line in decode(header_block).split("\r\n")[1:]:
        name, colon, value = line.partition(":")
        if colon:
            headers.append((name, value.strip(" \t")))
    return headers


def parse_status(header_block: bytes) -> str:
    """Return the server's status, such as "409 Consumer Deleted", or "" if `header_block` has none."""
    return decode(header_block.partition(b"\r\n")[0][len(_HEADER_VERSION) :].strip())


def parse_ack_subject(ack_subject: bytes) -> list[str]:
    """Return a message's delivery count, stream sequence, consumer sequence and timestamp."""
    # They follow $JS.ACK.stream.consumer, or $JS.ACK.domain.account.stream.consumer.
    tokens = ack_subject.decode().split(".")
    return tokens[4:8] if len(tokens) == 9 else tokens[6:10]


def decode_stored_message(response: Json) -> StoredMessage:
    """Decode a STREAM.MSG.GET response."""
    message = response["message"]
    header_block, data = (base64.b64decode(message.get(key, "")) for key in ("hdrs", "data"))
    timestamp = parse_timestamp(message["time"])
    return StoredMessage(message["seq"], timestamp, message["subject"], parse_headers(header_block), data)


def parse_timestamp(text: str) -> int:
    """Convert RFC 3339 `text` to Unix nanoseconds. A datetime alone would truncate it to microseconds."""
    fraction = re.search(r"\.(\d+)", text)
    seconds = int(datetime.fromisoformat(re.sub(r"\.\d+", "", text)).timestamp())
    return seconds * NANOSECONDS_PER_SECOND + (int(fraction[1].ljust(9, "0")) if fraction else 0)
