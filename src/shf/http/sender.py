"""Sends a subscription's requests, and turns each response or error into a `DeliveryResult`."""

import time
from functools import partial
from http import HTTPStatus

from shf.config import SubscriptionConfig, redact_url
from shf.core.encoding import decode, encode, escape_unprintable
from shf.core.models import MAX_STORED_RESPONSE_BYTES, DeliveryResult, ErrorKind, Response
from shf.core.redaction import SecretRedactor
from shf.core.url import parse_url
from shf.http.client import HttpClient
from shf.http.rate_limit_headers import get_reset_delay
from shf.http.request import Request
from shf.http.response_rules import ResponseRules
from shf.http.transport.base import HttpResponse, TransportError

# A response body up to this size is read to its end, so that its connection can be reused.
MAX_DRAINED_BODY_BYTES = 16 * 1024
# No server accepts this many headers.
MAX_HEADER_COUNT = 2000
MAX_DETAIL_LENGTH = 300


class HttpSender:
    """If `max_response_bytes` is set, each result includes its response, with the body up to that size."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        client: HttpClient,
        redactor: SecretRedactor,
        max_response_bytes: int | None,
    ) -> None:
        self._redactor = redactor
        self._healthy_statuses = subscription.healthy_status
        self._max_response_bytes = max_response_bytes
        self._keeps_healthy_body = subscription.history is not None
        self._publishes_replies = subscription.reply_subject is not None
        self._rules = ResponseRules.from_subscription(subscription)
        max_body_bytes = max(
            self._rules.max_body_bytes if self._rules else MAX_DRAINED_BODY_BYTES,
            (max_response_bytes or 0) + 1,
        )
        self._pools = {
            url.origin: client.create_pool(subscription, url, max_body_bytes)
            for url in map(parse_url, subscription.urls)
        }
        """By origin. No other subscription uses them."""

    async def send(self, request: Request) -> DeliveryResult:
        if len(request.headers) > MAX_HEADER_COUNT:
            detail = f"the request has over {MAX_HEADER_COUNT:,} headers ({len(request.headers):,})"
            return DeliveryResult(None, error_kind=ErrorKind.INVALID_REQUEST, detail=detail)
        try:
            response = await self._pools[request.endpoint.url.origin].send(request)
        except TransportError as error:
            return DeliveryResult(
                None, error_kind=error.kind, detail=self._redact_detail(error.detail, request)
            )
        except UnicodeEncodeError:
            return DeliveryResult(None, error_kind=ErrorKind.INVALID_REQUEST, detail="a header is not UTF-8")
        result = DeliveryResult(response.status)
        if response.status not in self._healthy_statuses:
            result.body = self._redact(request, response.body)
            result.retry_after = _get_retry_after(response)
            if HTTPStatus.MULTIPLE_CHOICES <= response.status < HTTPStatus.BAD_REQUEST:
                result.location = self._redact_detail(_format_location(response, request), request)
        elif self._rules is not None and (
            failure := self._rules.find_failure(response, request.message, partial(self._redact, request))
        ):
            failure.overruled_status = response.status
            return failure
        elif self._keeps_healthy_body and response.body:
            result.body = self._redact(request, response.body)
        if self._max_response_bytes is not None and response.is_body_valid:
            body = response.body[: self._max_response_bytes + 1]
            headers = _get_content_headers(response) if self._publishes_replies else ()
            result.response = Response(body, headers, request.secrets)
        return result

    def _redact(self, request: Request, data: bytes) -> bytes:
        data = data[:MAX_DRAINED_BODY_BYTES]
        is_complete = len(data) < MAX_DRAINED_BODY_BYTES
        return self._redactor.redact_with(request.secrets, data, is_complete=is_complete)[
            :MAX_STORED_RESPONSE_BYTES
        ]

    def _redact_detail(self, detail: str, request: Request) -> str:
        redacted = self._redact(request, encode(detail))
        return escape_unprintable(decode(redacted))[:MAX_DETAIL_LENGTH]


def _get_retry_after(response: HttpResponse) -> str | None:
    headers = response.get_headers()
    if "retry-after" in headers or response.status != HTTPStatus.TOO_MANY_REQUESTS:
        return headers.get("retry-after")
    delay = get_reset_delay(headers, time.time())
    return None if delay is None else f"{delay:.3f}"


def _format_location(response: HttpResponse, request: Request) -> str:
    if not (location := response.get_header("location")):
        return ""
    try:
        # `redact_url` needs an absolute URL to find the secret path segments.
        return redact_url(str(parse_url(location, base=request.endpoint.url)))
    except ValueError:
        return "not an HTTP URL"


def _get_content_headers(response: HttpResponse) -> list[tuple[str, str]]:
    values = {name: response.get_header(name.lower()) for name in ("Content-Type", "Content-Encoding")}
    return [
        (name, value) for name, value in values.items() if value and value.isascii() and value.isprintable()
    ]
