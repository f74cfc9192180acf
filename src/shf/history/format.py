"""The stored form of history. docs/history.md describes it; every later release must be able to read it.

A block of records is in the bucket of their sequences. A block of the index, in the bucket of an ID's hash,
lists the buckets that have the ID's records.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple
from zlib import crc32
lazy from compression import zstd

from shf.brokers.record import CorruptRecordError
from shf.core.encoding import encode
from shf.core.timestamps import format_timestamp

FORMAT_VERSION = 1
RECORDS_KIND = "records"
INDEX_KIND = "ids"
SEQUENCES_PER_BUCKET = 512
INDEX_BUCKET_COUNT = 256
MAX_RESPONSE_BYTES = 1024

_VERSION_LINE = b"%d\n" % FORMAT_VERSION
# JetStream's key ends with a timestamp, and that of Redis with a checksum.
_KEY_PATTERN = re.compile(r"[0-9a-f]{12}-([0-9]{1,20}(?:-[0-9]{1,20})?)-[0-9a-f]+")
SEQUENCE_PATTERN = re.compile(r"[0-9]{1,20}(-[0-9]{1,20})?")

type Outcome = Literal["delivered", "failed", "dead", "filtered"]
type RecordFields = tuple[int, str, str, str | None, str, int, Outcome, int | None, int | None, str, str]
"""Those of `HistoryRecord`. Creating a plain tuple takes a fifth of the time."""


class HistoryRecord(NamedTuple):
    time: int
    """When the attempt ended, in Unix microseconds."""
    sequence: str
    key: str
    custom_id: str | None
    subject: str
    attempt: int
    outcome: Outcome
    status: int | None
    duration: int | None
    """Microseconds, or None if no request was started."""
    reason: str
    response: str

    def to_summary_dict(self) -> dict[str, Any]:
        """Return the documented JSON fields."""
        return {
            "time": format_timestamp(self.time * 1000),
            "id": self.key if self.custom_id is None else self.custom_id,
            "sequence": self.sequence,
            "key": self.key,
            "subject": self.subject,
            "attempt": self.attempt,
            "outcome": self.outcome,
            "status": self.status,
            "duration": None if self.duration is None else self.duration / 1e6,
            "reason": self.reason,
            "response": self.response,
        }


def get_record_bucket(sequence: str) -> str:
    """`sequence` is a stream sequence or an entry ID."""
    first, _, second = sequence.partition("-")
    if not second:
        return f"{RECORDS_KIND}.{int(first) // SEQUENCES_PER_BUCKET}"
    return f"{RECORDS_KIND}.{int(first) // SEQUENCES_PER_BUCKET}-{int(second) // SEQUENCES_PER_BUCKET}"


def get_key_sequence(key: str) -> str | None:
    """Return the sequence in an `Idempotency-Key`, which therefore needs no index."""
    return match[1] if (match := _KEY_PATTERN.fullmatch(key)) else None


def hash_id(custom_id: str) -> int:
    return crc32(encode(custom_id))


def get_index_bucket(id_hash: int) -> str:
    return f"{INDEX_KIND}.{id_hash % INDEX_BUCKET_COUNT}"


def encode_records(records: Sequence[RecordFields]) -> bytes:
    return _VERSION_LINE + zstd.compress(json.dumps(records, separators=(",", ":")).encode(), 1)


def decode_records(block: bytes, required_text: str | None = None) -> list[HistoryRecord]:
    """Return nothing, without parsing, if no field can equal `required_text`. Raises CorruptRecordError."""
    try:
        data = zstd.decompress(_strip_version(block))
        if required_text is not None and json.dumps(required_text).encode() not in data:
            return []
        return list(map(HistoryRecord._make, json.loads(data)))
    except ValueError, TypeError, zstd.ZstdError:
        raise CorruptRecordError("a block of the history is malformed") from None


def format_index_line(id_hash: int, record_bucket: str) -> str:
    return f"{id_hash:08x} {record_bucket}\n"


def encode_index(lines: Sequence[str]) -> bytes:
    return _VERSION_LINE + "".join(lines).encode()


def find_record_buckets(block: bytes, id_hash: int) -> Iterator[str]:
    """Raises CorruptRecordError."""
    pattern = rb"%08x (%b\.[0-9-]+)\n" % (id_hash, RECORDS_KIND.encode())
    return (bucket.decode() for bucket in re.findall(pattern, _strip_version(block)))


def _strip_version(block: bytes) -> bytes:
    if not block.startswith(_VERSION_LINE):
        raise CorruptRecordError(f"a block of the history is not in format {FORMAT_VERSION}: upgrade shf")
    return block.removeprefix(_VERSION_LINE)
