"""An HTTP/2 connection, on httpunk's private driver. tests/unit/test_httpunk.py detects changes to it.

The public API exposes neither stream IDs nor whether a stream is free, and costs a third more CPU.
"""

import asyncio
import ssl
from contextlib import aclosing, suppress
from functools import partial
from time import monotonic
from typing import Any, cast

from httpunk import H2Connection, H2Reason, HeaderMap, HTTPConnectionError, HTTPunkError, StreamResetError
from httpunk.asyncio import H2ClientProtocol

from shf.core.concurrency import TaskSet
from shf.core.encoding import decode
from shf.core.models import ErrorKind
from shf.http.request import Request
from shf.http.transport.base import (
    IDLE_TIMEOUT,
    MAX_HEAD_BYTES,
    MIN_REJECTION_STATUS,
    RequestNotSentError,
    TransportError,
    translate_connection_error,
)
from shf.http.transport.http2_backend import Http2Backend
from shf.http.transport.stream import Stream
from shf.http.transport.timeouts import TimeoutQueue

_EMPTY_BODY_ITEMS = [None]
"""The queue of a stream whose headers ended it."""


class Http2Response:
    __slots__ = "_headers", "body", "is_body_valid", "status"

    def __init__(self, status: int, headers: HeaderMap) -> None:
        self.status = status
        self.body = b""
        self.is_body_valid = True
        self._headers = headers

    def get_header(self, name: str) -> str | None:
        value = self._headers.get(name)
        return None if value is None else decode(value)

    def get_headers(self) -> dict[str, str]:
        return {name: decode(value) for name, value in reversed(self._headers.items())}


class Http2Connection(H2ClientProtocol):
    """Its owner awaits `handshake`, and then runs `run` in a task."""

    def __init__(self, stream: Stream, timeouts: TimeoutQueue, max_body_bytes: int, tasks: TaskSet) -> None:
        super().__init__()
        self.is_reusable = True
        self.is_retired = False
        self.idle_timeout = IDLE_TIMEOUT
        self.idle_deadline = 0.0
        self.is_shared = False
        self.stream_count = 0
        self._stream = stream
        self._timeouts = timeouts
        self._max_body_bytes = max_body_bytes
        self._tasks = tasks
        self._closed = asyncio.Event()
        self._close_error: Exception | None = None
        self._has_opened_stream = False
        self._response_count = 0
        self._linger_until = 0.0
        stream.tcp_transport.set_write_buffer_limits(0)  # A flush then waits for an empty buffer.
        stream.set_protocol(self)

    async def run(self) -> None:
        """Wait until the connection has closed, and then for httpunk's tasks to end."""
        try:
            await self._closed.wait()
        finally:
            self._abort()
            await self.aclose()

    async def handshake(self) -> None:
        """Wait until the server's SETTINGS allow a stream."""
        try:
            connection = await self.ready()
        except BaseException as error:
            self.close()
            await self.aclose()
            if not isinstance(error, HTTPunkError):
                raise
            if isinstance(self._close_error, ssl.SSLError):
                raise TransportError(ErrorKind.TLS, str(self._close_error)) from None
            if isinstance(error, HTTPConnectionError):
                raise self._stream.create_closed_error(is_connection_used=False) from None
            raise TransportError(ErrorKind.CONNECT, f"HTTP/2 handshake: {error}") from None
        self._driver = cast(Any, connection)._conn

    def can_send(self) -> bool:
        driver = self._driver
        return self.is_reusable and not self.is_retired and driver.can_open() and not driver.is_closed()

    async def send(self, request: Request) -> Http2Response:
        stream = await self._open_stream(request)
        self.stream_count += 1
        previous_response_count = self._response_count
        self._timeouts.add(reset_stream := partial(self._driver._reset, stream, H2Reason.CANCEL))
        response = upload = None
        try:
            if (
                request.body
                and (offset := self._driver._send_body_inline(stream, request.body, None)) is not None
            ):
                upload = self._tasks.spawn(self._write_remainder(stream, request.body, offset))
            await stream.headers_evt.wait()
            if stream.status is not None:
                self._response_count += 1
                response = Http2Response(stream.status, stream.headers)
                # A server that accepts early may still be reading the request, so the rest is written first.
                is_accepted = stream.status < MIN_REJECTION_STATUS
                if stream.body_recv.items != _EMPTY_BODY_ITEMS:
                    await self._read_body(stream, response, upload if is_accepted else None)
                if is_accepted and (upload or self._stream.tcp_transport.get_write_buffer_size()):
                    upload = upload or self._tasks.spawn(self._write_remainder(stream, b"", None))
                    await asyncio.wait([upload], timeout=self._timeouts.timeout)
                    self._linger_until = monotonic() + IDLE_TIMEOUT
        finally:
            is_timed_out = self._timeouts.remove(reset_stream, None) is None
            self.stream_count -= 1
            if response is None or (upload and not upload.done()):
                reset_stream()
            self._driver._aclose_body(stream)
            # Without any response during a timeout, it may have died without a FIN or a reset.
            if self._driver.is_closed() or (is_timed_out and self._response_count == previous_response_count):
                self.is_reusable = False
        if response is None:
            raise self._timeouts.create_error() if is_timed_out else self._translate_error(stream)
        response.is_body_valid &= not is_timed_out
        return response

    def close(self) -> None:
        """Linger after an upload: a server that is still reading it would get a reset for its next frame."""
        self.is_reusable = False
        if (delay := self._linger_until - monotonic()) > 0:
            asyncio.get_running_loop().call_later(delay, self._abort)
        else:
            self._abort()

    def _abort(self) -> None:
        self.is_reusable = False
        self._stream.close()
        self._closed.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._close_error = error  # httpunk passes on only a copy, without the text of an SSLError.
        super().connection_lost(error)  # type: ignore[no-untyped-call]
        self._abort()

    def eof_received(self) -> None:
        # The base class returns True, which would keep the socket open.
        super().eof_received()  # type: ignore[no-untyped-call]

    def _make_client(self) -> H2Connection:
        return H2Connection(self, scheme="https", backend=Http2Backend(), max_header_list_size=MAX_HEAD_BYTES)

    async def _open_stream(self, request: Request) -> Any:
        """Queue the request's headers. It never waits."""
        if not self.can_send():
            raise self._stream.create_closed_error(is_connection_used=self._has_opened_stream)
        endpoint = request.endpoint
        try:
            stream = await self._driver._open_stream(
                endpoint.method,
                f"https://{endpoint.authority}{request.target or endpoint.url.target}",
                HeaderMap([*endpoint.headers, *request.headers]),
                end_stream=not request.body,
                is_head=endpoint.method == "HEAD",
                content_length=len(request.body),
            )
        except HTTPunkError as error:  # Such as when the stream IDs are used up.
            self.is_reusable = False
            raise RequestNotSentError(
                ErrorKind.CONNECTION_LOST, str(error), is_connection_used=self._has_opened_stream
            ) from None
        except ValueError:
            detail = "the URL or a header is not valid in HTTP/2"
            raise TransportError(ErrorKind.INVALID_REQUEST, detail) from None
        self._has_opened_stream = True
        return stream

    async def _write_remainder(self, stream: Any, body: bytes, offset: int | None) -> None:
        """Return when `body` from `offset` on, and all before it, is in the socket, or `stream` has ended."""
        with suppress(HTTPunkError, OSError):
            if offset is not None:
                await self._driver._send_data(stream, body, True, offset)
            await self._driver._flush()

    async def _read_body(
        self, stream: Any, response: Http2Response, upload: asyncio.Task[None] | None
    ) -> None:
        """Discard the excess while `upload` runs, as a server that cannot write may stop reading."""
        body = bytearray()
        try:
            async with aclosing(self._driver._aiter_body(stream)) as chunks:
                async for chunk in chunks:
                    body += chunk
                    if len(body) > self._max_body_bytes:
                        del body[self._max_body_bytes :]
                        if upload is None or upload.done():
                            break
        except HTTPunkError:
            response.is_body_valid = False
        response.body = body.take_bytes()

    def _translate_error(self, stream: Any) -> TransportError:
        """Return the error for a stream that ended without a status."""
        if (goaway := self._driver.goaway_info()) is not None and stream.id > goaway[0]:
            return RequestNotSentError(
                ErrorKind.CONNECT, "the server sent GOAWAY", is_connection_used=goaway[0] > 0
            )
        error = self._driver._stopped_error(stream, stream.stop) if stream.stop else self._driver.conn_error()
        if isinstance(error, StreamResetError):
            if error.error_code != H2Reason.REFUSED_STREAM:
                return TransportError(ErrorKind.CONNECTION_LOST, str(error))
            self.is_reusable = False
            return RequestNotSentError(
                ErrorKind.CONNECT,
                "the server refused the stream",
                is_connection_used=self._response_count > 0,
            )
        self.is_reusable = False
        return translate_connection_error(
            self._close_error or error, is_connection_used=self._response_count > 0
        )
