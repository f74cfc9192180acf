"""Redacts queued requests for the dead-letter service, which cannot import this package."""

from collections.abc import Mapping

from shf.dead_letters.views import RequestRedactor
from shf.http.errors import InvalidRequestError
from shf.request_queue.redaction import redact_request, summarize_request
from shf.request_queue.schema import get_request_name, parse_request


class QueuedRequestRedactor(RequestRedactor):
    def get_name(self, payload: bytes) -> str | None:
        return get_request_name(payload)

    def summarize(self, payload: bytes) -> Mapping[str, str | None]:
        return summarize_request(payload)

    def redact(self, payload: bytes) -> bytes:
        return redact_request(payload)

    def find_problem(self, payload: bytes) -> str | None:
        try:
            parse_request(payload)
        except InvalidRequestError as error:
            return str(error)
        return None
