"""The handler of a request queue: it sends queued requests, skips deleted ones, and marks completed ones."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from shf.brokers.call_batcher import CallBatcher
from shf.brokers.errors import BrokerError
from shf.brokers.request_store import RequestStore
from shf.brokers.retry import BROKER_RETRY_TIMEOUT, WARNING_INTERVAL, retry_broker_call
from shf.config import SubscriptionConfig
from shf.core.logging import LogRateLimiter
from shf.core.models import DeliveryResult, ErrorKind, Message, SendMessage
from shf.core.redaction import SecretRedactor
from shf.http.errors import InvalidRequestError
from shf.http.handler import create_invalid_request_result
from shf.http.request import SendRequest
from shf.request_queue.request_builder import QueuedRequestBuilder
from shf.request_queue.responses import MAX_STORED_BODY_BYTES, StoredResponse
from shf.request_queue.schema import ORDERED_DELAY_MESSAGE, get_not_before, parse_request

PRUNE_INTERVAL = 300.0
MAX_TOTAL_SECRET_LENGTH = 16 * 1024
"""Above this, searching a response for a request's secrets would block the event loop for too long."""
REDACTED_BODY = b"*** (the request has too many secrets to redact individually)"


class RequestQueueHandler:
    def __init__(
        self,
        subscription: SubscriptionConfig,
        send_request: SendRequest,
        store: RequestStore,
        redactor: SecretRedactor,
    ) -> None:
        self._stores_responses = bool(subscription.requests and subscription.requests.keep_responses)
        self._healthy_statuses = subscription.healthy_status
        self._is_ordered = bool(subscription.ordering)
        self._request_builder = QueuedRequestBuilder(subscription)
        self._send_request = send_request
        self._store = store
        self._check_active = CallBatcher[Message, bool](store.check_active).call
        self._mark_completed = CallBatcher[Message, None](store.mark_completed).call
        self._store_response = CallBatcher[tuple[str, bytes], None](store.store_responses).call
        self._redactor = redactor
        self._log = structlog.get_logger(subscription=subscription.name)
        self._log_limiter = LogRateLimiter(1, WARNING_INTERVAL)

    async def find_unsendable(self, messages: Sequence[Message]) -> dict[Message, DeliveryResult]:
        """Return a result for each of `messages` whose request has been deleted, or is not due yet."""
        are_active = await self._check_active_or_assume(messages)
        results = {}
        for message, is_active in zip(messages, are_active, strict=True):
            result = (
                self._check_due(message) if is_active else DeliveryResult(None, error_kind=ErrorKind.DELETED)
            )
            if result is not None:
                results[message] = result
        return results

    async def send_if_active(self, send: SendMessage, message: Message) -> DeliveryResult:
        """Check just before `send` that the request is not deleted, and free its name before the ack."""
        try:
            if not await self._check_active(message):
                return DeliveryResult(None, error_kind=ErrorKind.DELETED)
        except BrokerError as error:
            return DeliveryResult(None, error_kind=ErrorKind.REQUEST_INDEX_UNAVAILABLE, detail=str(error))
        result = await send(message)
        result.response = None  # Free the body: a failed result can stay in memory for a long time.
        if result.status in self._healthy_statuses:
            await self.mark_completed(message, BROKER_RETRY_TIMEOUT)
        elif not all(await self._check_active_or_assume([message])):
            return DeliveryResult(None, error_kind=ErrorKind.DELETED)
        return result

    async def send(self, message: Message) -> DeliveryResult:
        """Send the request that `message` describes, and store its response."""
        try:
            queued_request = parse_request(message.payload)
            request = self._request_builder.build_request(queued_request, message)
        except Exception as error:  # No message may crash the worker.
            return await create_invalid_request_result(error)
        if is_redacted := sum(map(len, request.secrets)) > MAX_TOTAL_SECRET_LENGTH:
            request = replace(request, secrets=[])
        result = await self._send_request(request)
        if is_redacted and result.body:
            result.body = REDACTED_BODY
        if self._stores_responses and queued_request.name and result.status:
            response = self._build_stored_response(message, result, set(request.secrets))
            if is_redacted:
                response = replace(response, redacted_body=REDACTED_BODY)
            store_response = partial(self._store_response, (queued_request.name, response.encode()))
            await self._call_store("store a response", store_response, BROKER_RETRY_TIMEOUT)
        return result

    async def mark_completed(self, message: Message, timeout: float = 0) -> None:
        """Free the name of `message`. Call it before the ack, or a crash could leave the name reserved."""
        await self._call_store("mark a request as completed", partial(self._mark_completed, message), timeout)

    async def run_prune_loop(self) -> None:
        while True:
            await self._call_store("prune the request index", self._store.prune_index, 0)
            await asyncio.sleep(PRUNE_INTERVAL)

    def _check_due(self, message: Message) -> DeliveryResult | None:
        if (not_before := get_not_before(message.payload)) is None:
            return None
        if not_before <= time.time():
            # `retry.max-age` and the delivery delay count from when it became due.
            message.timestamp = max(message.timestamp or 0, int(not_before * 1e9))
            return None
        if self._is_ordered:
            return DeliveryResult(None, error_kind=ErrorKind.INVALID_REQUEST, detail=ORDERED_DELAY_MESSAGE)
        return DeliveryResult(None, error_kind=ErrorKind.NOT_DUE, not_before=not_before)

    async def _check_active_or_assume(self, messages: Sequence[Message]) -> list[bool]:
        """On an error, all `messages` count as active: `send_if_active` checks again."""
        with suppress(BrokerError):
            return await self._store.check_active(messages) if messages else []
        return [True] * len(messages)

    async def _call_store(self, action: str, call: Callable[[], Awaitable[None]], timeout: float) -> None:
        """Retry `call` for `timeout` seconds. Only log a failure: it is no reason to resend a request."""

        def log_error(error: BrokerError) -> None:
            if self._log_limiter.try_acquire(action, time.monotonic()) is not None:
                self._log.warning(f"cannot {action}", cause=str(error))

        try:
            await retry_broker_call(call, log_error, timeout)
        except BrokerError as error:
            log_error(error)

    def _build_stored_response(
        self, message: Message, result: DeliveryResult, request_secrets: set[str]
    ) -> StoredResponse:
        body = result.response.body[: MAX_STORED_BODY_BYTES + 1] if result.response else b""
        is_complete = result.response is not None and len(body) <= MAX_STORED_BODY_BYTES
        # Secrets that middleware added, such as a token, are redacted like the config's.
        added_secrets = set(result.response.secrets if result.response else ()) - request_secrets
        bodies = [
            self._redactor.redact_with(secrets, body, is_complete=is_complete)[:MAX_STORED_BODY_BYTES]
            for secrets in (request_secrets | added_secrets, added_secrets)
        ]
        return StoredResponse(result.status or 0, message.attempt, time.time_ns(), not is_complete, *bodies)


def get_request_origin(message: Message) -> str | None:
    with suppress(InvalidRequestError):
        return parse_request(message.payload).url.origin
    return None
