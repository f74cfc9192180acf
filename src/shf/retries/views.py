"""Waiting retries in the form in which they may be displayed."""

from typing import Any

from shf.brokers.waiting_retries import WaitingRetry
from shf.core.timestamps import format_timestamp
from shf.dead_letters.views import RequestRedactor


class RetryView:
    __slots__ = ("_redactor", "unredacted")

    def __init__(self, retry: WaitingRetry, redactor: RequestRedactor | None) -> None:
        """`redactor` is None only if the subscription is not a request queue."""
        self.unredacted = retry
        self._redactor = redactor

    @property
    def id(self) -> str:
        return self.unredacted.id

    @property
    def subject(self) -> str:
        return self.unredacted.subject

    @property
    def status(self) -> int | None:
        return self.unredacted.failures.status if self.unredacted.failures else None

    @property
    def failed_at(self) -> int:
        return int(self.unredacted.failures.first_failed_at * 1e9) if self.unredacted.failures else 0

    def get_request_name(self) -> str | None:
        message = self.unredacted.message
        return self._redactor.get_name(message.payload) if self._redactor and message else None

    def to_summary_dict(self) -> dict[str, Any]:
        """Return the documented JSON fields of a listing."""
        retry, failures = self.unredacted, self.unredacted.failures
        summary = {
            "id": retry.id,
            "subject": retry.subject,
            "attempts": failures.count if failures else retry.attempt - 1,
            "status": self.status,
            "reason": failures.reason if failures else "",
            "first_failed": format_timestamp(self.failed_at) if failures else None,
            "next_attempt": retry.next_attempt_at and format_timestamp(int(retry.next_attempt_at * 1e9)),
        }
        if self._redactor is not None and retry.message is not None:
            summary.update(self._redactor.summarize(retry.message.payload))
        return summary
