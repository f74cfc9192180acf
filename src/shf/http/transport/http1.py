"""An HTTP/1.1 connection, which carries one request at a time."""

import asyncio
import re
from collections.abc import Awaitable
from http import HTTPStatus

from shf.core.models import ErrorKind, HeaderPairs
from shf.http.request import Endpoint, Request
from shf.http.transport.base import (
    IDLE_TIMEOUT,
    MAX_HEAD_BYTES,
    MIN_REJECTION_STATUS,
    TransportError,
    translate_connection_error,
)
from shf.http.transport.http1_codec import (
    FINAL_STATUSES,
    PARSE_ERRORS,
    Http1Response,
    ResponseHead,
    StopParsing,
    create_parser,
    format_headers,
)
from shf.http.transport.stream import MAX_TLS_RECORD_BYTES, Stream
from shf.http.transport.timeouts import TimeoutQueue

_METHODS_WITH_BODY = frozenset({"POST", "PUT", "PATCH"})
_REQUEST_TIMEOUT_STATUS = HTTPStatus.REQUEST_TIMEOUT.value
_KEEP_ALIVE_TIMEOUT = re.compile(r"\btimeout=([0-9]{1,6})")


class Http1Connection(asyncio.Protocol):
    """With `proxy_headers`, the peer is a forward proxy, which gets them and the absolute URL."""

    def __init__(
        self,
        stream: Stream,
        timeouts: TimeoutQueue,
        max_body_bytes: int,
        proxy_headers: HeaderPairs | None = None,
    ) -> None:
        self.is_reusable = True
        self.is_retired = False
        self.idle_timeout = IDLE_TIMEOUT
        self.idle_deadline = 0.0
        self._stream = stream
        self._timeouts = timeouts
        self._max_body_bytes = max_body_bytes
        self._proxy_headers = proxy_headers
        self._loop = asyncio.get_running_loop()
        self._parser = create_parser(self)
        self._is_used = False
        self._endpoint: Endpoint | None = None
        self._line_prefix = self._fixed_headers = ""
        self._has_response_body = True
        # The state of the current request:
        self._response: asyncio.Future[Http1Response] | None = None
        self._request_bytes = 0
        self._status = 0
        self._head = b""
        self._body = bytearray()
        self._is_parsed = False
        self._is_body_valid = False
        self._is_keep_alive = False
        stream.tcp_transport.set_write_buffer_limits(0)  # `resume_writing` then means an empty buffer.
        stream.set_protocol(self)

    def send(self, request: Request) -> Awaitable[Http1Response]:
        endpoint, body = request.endpoint, request.body
        if endpoint is not self._endpoint:
            self._set_endpoint(endpoint)
        length = f"Content-Length: {len(body)}\r\n" if body or endpoint.method in _METHODS_WITH_BODY else ""
        target, headers = request.target or endpoint.url.target, format_headers(request.headers)
        head = f"{self._line_prefix}{target} HTTP/1.1\r\n{self._fixed_headers}{headers}{length}\r\n"
        return self._start_request(head.encode(), body)

    def open_tunnel(self, authority: str, headers: HeaderPairs) -> Awaitable[Http1Response]:
        self._has_response_body = False
        head = f"CONNECT {authority} HTTP/1.1\r\n{format_headers([('Host', authority), *headers])}\r\n"
        return self._start_request(head.encode(), b"")

    def close(self) -> None:
        self.is_reusable = False
        self._stream.close()

    def _set_endpoint(self, endpoint: Endpoint) -> None:
        origin = "" if self._proxy_headers is None else endpoint.url.origin
        headers = [("Host", endpoint.authority), *endpoint.headers, *(self._proxy_headers or ())]
        self._line_prefix, self._fixed_headers = f"{endpoint.method} {origin}", format_headers(headers)
        self._has_response_body = endpoint.method != "HEAD"
        self._endpoint = endpoint

    def _start_request(self, head: bytes, body: bytes) -> Awaitable[Http1Response]:
        response = self._loop.create_future()
        if self._is_used:
            # The pool's writes then run back to back, which wakes the receiver less and saves 7% of the CPU.
            self._loop.call_soon(self._write_request, head, body, response)
        else:
            self._write_request(head, body, response)
        return response

    def _write_request(self, head: bytes, body: bytes, response: asyncio.Future[Http1Response]) -> None:
        if response.done():  # It was cancelled.
            return
        stream = self._stream
        self._response = response
        self._timeouts.add(self._on_timeout)
        self._request_bytes = request_bytes = len(head) + len(body)
        # A small first write is one system call, so its failure proves that no byte was written.
        is_small = request_bytes <= MAX_TLS_RECORD_BYTES
        is_open = self.is_reusable and (is_small or not self._is_used or stream.is_idle())
        self.is_reusable = False
        if is_open:
            stream.transport.write(head + body if is_small else head)
        if not is_open or stream.tcp_transport.is_closing():
            self._abort(stream.create_closed_error(is_connection_used=self._is_used))
        elif not is_small:
            stream.transport.write(body)

    # asyncio.Protocol

    def data_received(self, data: bytes) -> None:
        if self._response is None:  # Such as a 408 before the server closes an idle connection.
            self.close()
            return
        if self._is_parsed:
            self._is_keep_alive = False
            return
        if not self._status:
            self._head += data
        try:
            self._parser.feed_data(data)
        except PARSE_ERRORS:
            self._stop_parsing(TransportError(ErrorKind.CONNECTION_LOST, "the response is not valid HTTP"))
        if not self._status and len(self._head) > MAX_HEAD_BYTES:
            detail = f"no final status in {MAX_HEAD_BYTES:,} bytes"
            self._stop_parsing(TransportError(ErrorKind.CONNECTION_LOST, detail))
        if self._is_parsed:
            if not self._stream.tcp_transport.get_write_buffer_size():
                self._resolve()
            elif self._status >= MIN_REJECTION_STATUS:
                self._is_keep_alive = False
                self._resolve()
            # A server that accepts early may still be reading the request, so the rest is written first.

    def resume_writing(self) -> None:
        if self._is_parsed:
            self._resolve()

    def eof_received(self) -> None:
        self.is_reusable = False
        self._stream.record_eof()

    def connection_lost(self, error: Exception | None) -> None:
        self.close()
        if self._response is None:
            return
        if not self._head and self._stream.unacked_bytes_at_eof >= self._request_bytes:
            self._abort(self._stream.create_closed_error(is_connection_used=self._is_used))
            return
        if self._status and error is None and not self._is_parsed:
            headers = ResponseHead(self._head).get_headers()
            self._is_body_valid = "content-length" not in headers and "transfer-encoding" not in headers
        self._abort(translate_connection_error(error, is_connection_used=self._is_used))

    # httptools callbacks

    def on_message_begin(self) -> None:
        if self._is_parsed:  # Data after the response would be attributed to the next request.
            raise StopParsing

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) in FINAL_STATUSES:
            self._status = status
            if not self._has_response_body:  # httptools would wait for the body that the headers announce.
                self._is_body_valid = True
                raise StopParsing

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk
        if len(self._body) > self._max_body_bytes:
            del self._body[self._max_body_bytes :]
            self._is_body_valid = True
            raise StopParsing

    def on_message_complete(self) -> None:
        if self._status:
            self._is_parsed = self._is_body_valid = True
            self._is_keep_alive = self._parser.should_keep_alive()

    # The end of a request

    def _on_timeout(self) -> None:
        self._abort(self._timeouts.create_error())

    def _abort(self, error: TransportError) -> None:
        self._stop_parsing(error)
        self._resolve()

    def _stop_parsing(self, error: TransportError) -> None:
        """Fail with `error`, unless a final status has arrived: that decides, whatever follows it."""
        self._is_parsed, self._is_keep_alive = True, False
        self._status = self._status or ResponseHead(self._head).status
        if not self._status and self._response is not None and not self._response.done():
            self._response.set_exception(error)

    def _is_response_unsolicited(self) -> bool:
        """Return whether the server wrote the response to the idle connection, before the request arrived."""
        return self._is_used and self._stream.count_unacked_bytes() >= self._request_bytes

    def _resolve(self) -> None:
        if (future := self._response) is None:
            return
        self._timeouts.remove(self._on_timeout, None)
        response = Http1Response(self._status, self._head, self._body.take_bytes(), self._is_body_valid)
        if self._status == _REQUEST_TIMEOUT_STATUS and self._is_response_unsolicited() and not future.done():
            self._is_keep_alive = False
            future.set_exception(self._stream.create_closed_error(is_connection_used=True))
        if not future.done():
            future.set_result(response)
        self.is_reusable = self._is_keep_alive
        if not self._is_used:
            self._is_used = True
            if match := _KEEP_ALIVE_TIMEOUT.search(response.get_header("keep-alive") or ""):
                self.idle_timeout = min(IDLE_TIMEOUT, int(match[1]) / 2)
        self._response = None
        self._status = 0
        self._head = b""
        self._is_parsed = self._is_body_valid = False
