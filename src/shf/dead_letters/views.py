"""Dead letters in the form in which they may be displayed."""

import base64
from collections.abc import Mapping
from typing import Any, Protocol

from shf.brokers.record import CorruptDeadLetter
from shf.core.models import DeadLetter, HeaderPairs
from shf.core.redaction import REDACTED
from shf.core.timestamps import format_timestamp


class RequestRedactor(Protocol):
    """Extracts what may be displayed from a request queue's payload, which contains credentials."""

    def get_name(self, payload: bytes) -> str | None: ...

    def summarize(self, payload: bytes) -> Mapping[str, str | None]:
        """Return the fields that a listing adds for the request."""

    def redact(self, payload: bytes) -> bytes: ...

    def find_problem(self, payload: bytes) -> str | None:
        """Return why `payload` is not a request, without quoting it, or None if it is one."""


class DeadLetterView:
    """A dead letter for display. Only `unredacted` exposes the credentials of a queued request."""

    __slots__ = ("_redactor", "unredacted")

    def __init__(self, dead_letter: DeadLetter, redactor: RequestRedactor | None) -> None:
        """`redactor` is None only if the subscription is not a request queue."""
        self.unredacted = dead_letter
        # A corrupt record has neither a payload nor headers.
        self._redactor = None if self.is_corrupt else redactor

    @property
    def id(self) -> str:
        return self.unredacted.id

    @property
    def failed_at(self) -> int:
        return self.unredacted.dead_lettered_at

    @property
    def subject(self) -> str:
        return self.unredacted.message.subject

    @property
    def status(self) -> int | None:
        return self.unredacted.status

    @property
    def reason(self) -> str:
        return self.unredacted.reason

    @property
    def attempt_count(self) -> int:
        return self.unredacted.message.attempt

    @property
    def response(self) -> bytes:
        """The start of the last response body. It was redacted before it was stored."""
        return self.unredacted.response

    @property
    def is_corrupt(self) -> bool:
        return isinstance(self.unredacted, CorruptDeadLetter)

    def get_request_name(self) -> str | None:
        return None if self._redactor is None else self._redactor.get_name(self.unredacted.message.payload)

    def get_redacted_content(self) -> tuple[HeaderPairs, bytes]:
        """Return the message's headers and payload."""
        message = self.unredacted.message
        if self._redactor is None:
            return message.headers, message.payload
        return [(name, REDACTED) for name, _ in message.headers], self._redactor.redact(message.payload)

    def to_summary_dict(self) -> dict[str, Any]:
        """Return the documented JSON fields of a listing."""
        message = self.unredacted.message
        summary = {
            "id": self.id,
            "subject": self.subject,
            "status": self.status,
            "attempts": self.attempt_count,
            "reason": self.reason,
            "position": message.sequence,
            "key": message.idempotency_key,
            "published": None if message.timestamp is None else format_timestamp(message.timestamp),
            "died": format_timestamp(self.failed_at),
            "size": len(message.payload),
        }
        if self._redactor is not None:
            summary.update(self._redactor.summarize(message.payload))
        return summary

    def to_detail_dict(self, max_payload_bytes: int | None = None) -> dict[str, Any]:
        """Return the summary, headers, response and the first `max_payload_bytes` of the payload."""
        headers, payload = self.get_redacted_content()
        return self.to_summary_dict() | {
            "headers": headers,
            "response": self.response.decode(errors="replace"),
            "payload_base64": base64.b64encode(payload[:max_payload_bytes]).decode(),
        }
