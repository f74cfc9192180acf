"""One TCP connection to one server: requests and subscriptions, from the handshake until it closes."""

import asyncio
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

from shf.brokers.errors import (
    BrokerConnectionError,
    BrokerError,
    MessageTooLargeError,
    NonRetryableBrokerError,
)
from shf.brokers.nats.client import SUBSCRIPTION_LIMIT_ERROR, Listener, RawClient
from shf.brokers.nats.codec import encode_publish, parse_status
from shf.core.encoding import decode, encode

REQUEST_TIMEOUT = 5.0
CLOSE_TIMEOUT = 1.0

_VIOLATION_PATTERN = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"')

type Request = tuple[bytes, bytes, bytes]
"""A subject, a payload and a header block."""


class PermissionDeniedError(NonRetryableBrokerError):
    """The account lacks a permission."""


class SubscriptionLimitError(NonRetryableBrokerError):
    """The server rejected a SUB, because the connection has `max_subscriptions`. It stays open."""

    def __init__(self, message: str = f"NATS: {SUBSCRIPTION_LIMIT_ERROR}: raise max_subscriptions") -> None:
        super().__init__(message)


class RequestTimeoutError(BrokerError):
    """No response arrived in time. The request may or may not have taken effect."""


class NoRespondersError(BrokerError):
    """The subject has no subscriber, so the request had no effect."""


@dataclass(slots=True)
class _PendingRequest:
    """A request or subscription that fails if the connection closes or access to `subject` is denied."""

    subject: bytes
    on_error: Callable[[BrokerError], None]


class Connection:
    def __init__(self, inbox_prefix: str) -> None:
        self.client = RawClient()
        self.inbox_prefix = inbox_prefix
        self.close_error: BrokerError | None = None
        """Why the connection is unusable, or None while it is open."""
        self.last_client_error: Exception | None = None
        self._inbox_root = encode(f"{inbox_prefix}.{secrets.token_hex(11)}")
        self._ids = (b"%d" % number for number in count(1))
        self._pending_requests: dict[bytes, _PendingRequest] = {}
        self._responses: dict[bytes, asyncio.Future[bytes]] = {}
        self._response_inbox = b""

    async def subscribe_to_responses(self) -> None:
        """Call once `client` has connected. The account's `max_payload` is known when this returns."""
        self._response_inbox = self.create_inbox()
        subject = self._response_inbox + b".*"
        self.subscribe(subject, self._on_response, self._mark_closed, required_subject=subject)
        await self.ping()  # The server announces that limit after the PONG that ends the handshake.

    async def aclose(self) -> None:
        """Fail the pending requests, close the socket and end the client's tasks."""
        self._mark_closed(BrokerConnectionError("the connection to NATS was closed"))
        with suppress(Exception):  # The client may be in any state, and is discarded.
            async with asyncio.timeout(CLOSE_TIMEOUT):
                await self.client.close()

    def write(self, frames: bytes) -> None:
        """Send `frames` without confirmation. Do nothing if the connection is closed."""
        if self.close_error is None:
            try:
                self.client.write(frames)
            except OSError, RuntimeError:  # uvloop raises RuntimeError if the transport has just closed.
                self._mark_lost()

    async def ping(self, frames: bytes = b"") -> bool:
        """Send `frames` and wait until the server has processed them. False if it rejected a SUB."""
        self._check_open()
        pong = self.client.expect_pong()
        with self.watch_errors(b"", partial(_set_error, pong)):
            self.write(frames + b"PING\r\n")
            try:
                return await asyncio.wait_for(pong, REQUEST_TIMEOUT)
            except TimeoutError:
                raise _create_timeout_error(b"NATS") from None

    @contextmanager
    def watch_errors(self, subject: bytes, on_error: Callable[[BrokerError], None]) -> Iterator[None]:
        """Call `on_error` if the connection closes, or access to `subject` is denied, within the block."""
        key = next(self._ids)
        self._pending_requests[key] = _PendingRequest(subject, on_error)
        try:
            yield
        finally:
            del self._pending_requests[key]

    async def request(self, subject: bytes, payload: bytes = b"", header_block: bytes = b"") -> bytes:
        """Return the response. The write precedes the first await, so requests arrive in call order."""
        self._check_open()
        self._check_size(len(header_block) + len(payload))
        reply_subject = b"%b.%b" % (self._response_inbox, next(self._ids))
        loop = asyncio.get_running_loop()
        response: asyncio.Future[bytes] = loop.create_future()
        self._responses[reply_subject] = response
        self._pending_requests[reply_subject] = _PendingRequest(subject, partial(_set_error, response))
        # asyncio.timeout would cost as much as the rest of the request.
        timer = loop.call_later(REQUEST_TIMEOUT, _fail_with_timeout, response, subject)
        try:
            self.write(encode_publish(subject, reply_subject, header_block, payload))
            return await response
        finally:
            timer.cancel()
            del self._responses[reply_subject], self._pending_requests[reply_subject]

    async def request_many(self, requests: Sequence[Request]) -> list[bytes]:
        """Pipeline `requests` in one write, with one timeout. Raises the first error among them."""
        self._check_open()
        loop = asyncio.get_running_loop()
        responses: dict[bytes, asyncio.Future[bytes]] = {}
        frames = []
        try:
            for subject, payload, header_block in requests:
                self._check_size(len(header_block) + len(payload))
                reply_subject = b"%b.%b" % (self._response_inbox, next(self._ids))
                response = responses[reply_subject] = self._responses[reply_subject] = loop.create_future()
                on_error = partial(_set_error, response)
                self._pending_requests[reply_subject] = _PendingRequest(subject, on_error)
                frames.append(encode_publish(subject, reply_subject, header_block, payload))
            self.write(b"".join(frames))
            async with asyncio.timeout(REQUEST_TIMEOUT):
                return [await response for response in responses.values()]
        except TimeoutError:
            raise _create_timeout_error(requests[0][0]) from None
        finally:
            for reply_subject, response in responses.items():
                del self._responses[reply_subject], self._pending_requests[reply_subject]
                if response.done() and not response.cancelled():
                    response.exception()  # asyncio logs an exception that was never retrieved.

    def find_size_error(self, size: int) -> BrokerError | None:
        """Return the error for a message of `size` bytes, if the server would close the connection for it."""
        if size <= (limit := self.client.max_payload):
            return None
        return MessageTooLargeError(f"a message of {size} bytes exceeds the server's max_payload of {limit}")

    def create_inbox(self) -> bytes:
        return b"%b.%b" % (self._inbox_root, next(self._ids))

    def subscribe(
        self,
        subject: bytes,
        listener: Listener,
        on_error: Callable[[BrokerError], None],
        *,
        required_subject: bytes,
    ) -> bytes:
        """Return the subscription ID.

        `on_error` is called if the connection closes, if access to `required_subject` is denied, or if the
        server rejects the subscription.
        """
        self._check_open()
        subscription_id = next(self._ids)
        self.client.listeners[subscription_id] = listener
        self._pending_requests[subscription_id] = _PendingRequest(required_subject, on_error)

        def on_pong(pong: asyncio.Future[bool]) -> None:
            if not pong.result() and subscription_id in self._pending_requests:
                on_error(SubscriptionLimitError())

        self.client.expect_pong().add_done_callback(on_pong)
        self.write(b"SUB %b %b\r\nPING\r\n" % (subject, subscription_id))
        return subscription_id

    async def run_subscription(self, subject: bytes, listener: Listener) -> None:
        """Pass the messages on `subject` to `listener`. Ends only with BrokerError."""
        errors: asyncio.Queue[BrokerError] = asyncio.Queue()
        subscription_id = self.subscribe(subject, listener, errors.put_nowait, required_subject=subject)
        try:
            raise await errors.get()
        finally:
            self.remove_listener(subscription_id)

    def unsubscribe(self, subscription_id: bytes) -> None:
        """Tell the server to stop sending. Messages in transit reach the listener until `remove_listener`."""
        self.write(b"UNSUB %b\r\n" % subscription_id)

    def remove_listener(self, subscription_id: bytes) -> None:
        self.unsubscribe(subscription_id)
        del self.client.listeners[subscription_id], self._pending_requests[subscription_id]

    async def on_client_error(self, error: Exception) -> None:
        self.last_client_error = error
        # nats-py converts the server's text to lower case.
        violation = _VIOLATION_PATTERN.search(str(error))
        if violation is None:
            return
        verb = "publish" if violation[1] == "publish" else "subscribe"
        if violation[2].startswith(decode(self._inbox_root).lower()):
            error = create_permission_error("subscribe", f"{self.inbox_prefix}.>")
            self._mark_closed(PermissionDeniedError(f"{error}; allow that, or set nats.inbox-prefix"))
        for request in list(self._pending_requests.values()):
            if (subject := decode(request.subject)).lower() == violation[2]:
                request.on_error(create_permission_error(verb, subject))

    async def on_client_closed(self) -> None:
        self._mark_lost()

    def _on_response(self, subject: bytes, _reply: bytes, header_block: bytes, payload: bytes) -> None:
        response = self._responses.get(subject)
        if response is None or response.done():
            return
        if header_block and parse_status(header_block).startswith("503"):
            request_subject = decode(self._pending_requests[subject].subject)
            response.set_exception(NoRespondersError(f"no responders on {request_subject}"))
        else:
            response.set_result(payload)

    def _check_open(self) -> None:
        if self.close_error is not None:
            raise type(self.close_error)(str(self.close_error))

    def _check_size(self, size: int) -> None:
        if error := self.find_size_error(size):
            raise error

    def _mark_lost(self) -> None:
        cause = f": {self.client.fatal_error}" if self.client.fatal_error else ""
        self._mark_closed(BrokerConnectionError(f"the connection to NATS was lost{cause}"))

    def _mark_closed(self, error: BrokerError) -> None:
        if self.close_error is None:
            self.close_error = error
            for request in list(self._pending_requests.values()):
                request.on_error(type(error)(str(error)))


def create_permission_error(verb: str, subject: str) -> PermissionDeniedError:
    return PermissionDeniedError(f"NATS permissions: this account may not {verb} to {subject}")


def _create_timeout_error(subject: bytes) -> RequestTimeoutError:
    return RequestTimeoutError(f"no response from {decode(subject)} in {REQUEST_TIMEOUT:g}s")


def _fail_with_timeout(response: asyncio.Future[bytes], subject: bytes) -> None:
    _set_error(response, _create_timeout_error(subject))


def _set_error[T](response: asyncio.Future[T], error: BrokerError) -> None:
    if not response.done():
        response.set_exception(error)
