"""What the client lists. Only `payload` has a request's credentials, and `repr` omits it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, Self

from shf.brokers.request_store import QueuedRequestInfo
from shf.dead_letters.views import DeadLetterView
from shf.request_queue.redaction import summarize_request
from shf.request_queue.schema import get_not_before


@dataclass(frozen=True, slots=True)
class PendingRequest:
    """`name`, `method` and `url` are None where the payload lacks a valid one."""

    name: str | None
    method: str | None
    url: str | None
    state: Literal["waiting", "delayed", "started"]
    published: datetime
    not_before: datetime | None
    payload: bytes = field(repr=False)

    @classmethod
    def from_info(cls, info: QueuedRequestInfo) -> Self:
        summary, not_before = summarize_request(info.payload), get_not_before(info.payload)
        due_at = None if not_before is None else datetime.fromtimestamp(not_before, UTC)
        is_delayed = due_at is not None and due_at > datetime.now(UTC)
        return cls(
            summary["name"],
            summary["method"],
            summary["url"],
            "delayed" if is_delayed else "started" if info.is_started else "waiting",
            _to_datetime(info.published_at),
            due_at,
            info.payload,
        )


@dataclass(frozen=True, slots=True)
class DeadRequest:
    id: str
    name: str | None
    method: str | None
    url: str | None
    status: int | None
    attempts: int
    reason: str
    died: datetime
    response: bytes = field(repr=False)
    payload: bytes = field(repr=False)

    @classmethod
    def from_view(cls, view: DeadLetterView) -> Self:
        payload = view.unredacted.message.payload
        summary = summarize_request(payload)
        return cls(
            view.id,
            summary["name"],
            summary["method"],
            summary["url"],
            view.status,
            view.attempt_count,
            view.reason,
            _to_datetime(view.failed_at),
            view.response,
            payload,
        )


def _to_datetime(unix_nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(unix_nanoseconds // 1000 / 1e6, UTC)
