"""The stored form of a response: one line of JSON, the redacted body, and then the body.

Records outlive the release that wrote them, so the JSON keys must not change.
"""

import json
from dataclasses import dataclass, field

FORMAT_VERSION = 1
MAX_STORED_BODY_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class StoredResponse:
    status: int
    attempt: int
    received_at: int
    """Unix nanoseconds."""
    is_truncated: bool
    redacted_body: bytes
    """The body with the secrets of the config and of the request redacted."""
    body: bytes = field(repr=False)
    """The body with only the secrets of the config redacted."""

    def encode(self) -> bytes:
        metadata = {
            "status": self.status,
            "attempt": self.attempt,
            "received": self.received_at,
            "truncated": self.is_truncated,
            "masked": len(self.redacted_body),
            "body": len(self.body),
            "format": FORMAT_VERSION,
        }
        return b"%b\n%b%b" % (json.dumps(metadata).encode(), self.redacted_body, self.body)

    @classmethod
    def decode(cls, record: bytes) -> StoredResponse | None:
        """Return the response in `record`, or None if it is malformed or has another format version."""
        metadata_line, _, bodies = record.partition(b"\n")
        try:
            metadata = json.loads(metadata_line)
            if metadata["format"] != FORMAT_VERSION:
                return None
            return cls(
                status=metadata["status"],
                attempt=metadata["attempt"],
                received_at=metadata["received"],
                is_truncated=metadata["truncated"],
                redacted_body=bodies[: metadata["masked"]],
                body=bodies[metadata["masked"] :],
            )
        except ValueError, KeyError, TypeError:
            return None
