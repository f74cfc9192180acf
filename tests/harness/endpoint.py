"""A scriptable HTTP endpoint that records its requests."""

import asyncio
import collections
import time
from dataclasses import dataclass, field
from functools import cached_property

from tests.harness.listener import Listener, reset_connection
from tests.harness.ports import HOST
from tests.harness.waiting import DEFAULT_TIMEOUT, wait_until

HANG = "hang"  # no response until `Endpoint.release()`
RESET = "reset"  # read the request, then reset the connection
ENDLESS = object()  # as `Response.body`: send chunks for as long as the client reads


@dataclass(frozen=True)
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    delay: float = 0


@dataclass
class Request:
    head: bytes
    body: bytes
    received_at: float  # time.monotonic() on arrival
    occurrence: int  # 1 for the first request with this body, 2 for the second...
    status: int | None = None  # set when the response is sent

    @property
    def method(self):
        return self.head.split(b" ", 1)[0].decode()

    @property
    def path(self):
        return self.head.split(b" ", 2)[1].decode()

    @cached_property
    def headers(self):
        """The headers by lowercase name. The values of a repeated header are joined with commas."""
        headers = {}
        for line in self.head.split(b"\r\n")[1:]:
            name, _, value = line.decode(errors="surrogateescape").partition(":")
            name, value = name.lower(), value.strip(" \t")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        return headers

    @property
    def attempt(self):
        return int(self.headers["shf-attempt"])

    @property
    def idempotency_key(self):
        return self.headers["idempotency-key"]


class Endpoint(Listener):
    """Responds with `respond`: a status, a Response, HANG, RESET, or a function from a Request to one.

    `respond` may be replaced at any time. A function runs on the server's thread and must not block.
    """

    def __init__(self, respond=200, *, tls=None):
        super().__init__(tls)
        self.respond = respond
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.port}/hook"
        self.requests = []
        self.peak_concurrency = 0
        self._pending_requests = {}  # connection -> its request that has no response yet
        self._occurrence_counts = collections.Counter()

    @property
    def in_flight(self):
        return len(self._pending_requests)

    @property
    def bodies(self):
        """The body of every request, in order of arrival."""
        return [request.body for request in self.requests]

    @property
    def delivered(self):
        """The body of every request that got a 2xx response."""
        return [request.body for request in self.requests if request.status and 200 <= request.status < 300]

    def get_requests(self, body):
        return [request for request in self.requests if request.body == body]

    def wait_for_requests(self, count, timeout=DEFAULT_TIMEOUT):
        __tracebackhide__ = True
        wait_until(
            lambda: len(self.requests) >= count,
            f"{count} requests",
            timeout=timeout,
            state=lambda: len(self.requests),
        )
        return list(self.requests)

    def wait_for_delivery(self, bodies, timeout=DEFAULT_TIMEOUT):
        __tracebackhide__ = True

        def get_missing_bodies():
            return set(bodies).difference(self.delivered)

        wait_until(
            lambda: not get_missing_bodies(),
            f"the delivery of {len(bodies)} messages",
            timeout=timeout,
            state=lambda: (
                f"{len(get_missing_bodies())} missing, such as {min(get_missing_bodies(), default=b'')[:40]}"
            ),
        )

    def release(self, status=200):
        """Respond with `status` to every pending request, and to all later ones."""

        async def respond_to_all():
            self.respond = status
            for connection, request in list(self._pending_requests.items()):
                connection.send_response(request, Response(status))

        self._run_coroutine(respond_to_all())

    def _create_protocol(self):
        return _Connection(self)

    def _handle_request(self, connection, head, body):
        self._occurrence_counts[body] += 1
        request = Request(head, body, time.monotonic(), self._occurrence_counts[body])
        self._pending_requests[connection] = request
        self.peak_concurrency = max(self.peak_concurrency, len(self._pending_requests))
        respond = self.respond
        response = respond(request) if callable(respond) else respond
        self.requests.append(request)  # last, so that a test that sees it may change `respond`
        if response == RESET:
            reset_connection(connection.transport)
        elif isinstance(response, int):
            connection.send_response(request, Response(response))
        elif response != HANG and response.delay:
            self._loop.call_later(response.delay, connection.send_response, request, response)
        elif response != HANG:
            connection.send_response(request, response)


class _Connection(asyncio.Protocol):
    """A minimal HTTP/1.1 server: keep-alive, and request bodies with a Content-Length."""

    _CHUNK = b"10000\r\n" + b"x" * 0x10000 + b"\r\n"

    def __init__(self, endpoint):
        self._endpoint = endpoint
        self._buffer = bytearray()
        self._is_streaming = False
        self._is_paused = False

    def connection_made(self, transport):
        self.transport = transport
        self._endpoint._transports.add(transport)

    def connection_lost(self, error):
        self._endpoint._transports.discard(self.transport)
        self._endpoint._pending_requests.pop(self, None)

    def data_received(self, data):
        self._buffer += data
        if (head_end := self._buffer.find(b"\r\n\r\n")) < 0:
            return
        head = bytes(self._buffer[:head_end])
        length = head.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0]
        end = head_end + 4 + int(length or 0)
        if len(self._buffer) >= end:
            body = bytes(self._buffer[head_end + 4 : end])
            del self._buffer[:end]
            self._endpoint._handle_request(self, head, body)

    def send_response(self, request, response):
        if self._endpoint._pending_requests.get(self) is not request or self.transport.is_closing():
            return
        del self._endpoint._pending_requests[self]
        request.status = response.status
        head = f"HTTP/1.1 {response.status} Scripted\r\n"
        head += "".join(f"{name}: {value}\r\n" for name, value in response.headers.items())
        if response.body is ENDLESS:
            self.transport.write(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
            self._is_streaming = True
            self._write_chunks()
        else:
            self.transport.write(
                f"{head}Content-Length: {len(response.body)}\r\n\r\n".encode() + response.body
            )

    def pause_writing(self):
        self._is_paused = True

    def resume_writing(self):
        self._is_paused = False
        self._write_chunks()

    def _write_chunks(self):
        if self._is_streaming and not self._is_paused and not self.transport.is_closing():
            self.transport.write(self._CHUNK)
            asyncio.get_running_loop().call_soon(self._write_chunks)
