"""The interface between a pool and its HTTP/1.1 or HTTP/2 connections."""

import re
import ssl
from collections.abc import Awaitable
from typing import Protocol

from shf.core.models import ErrorKind
from shf.http.request import Request

IDLE_TIMEOUT = 1.5
"""Servers close idle connections after as little as 2s (gunicorn) or 5s (Node.js, uvicorn, Apache)."""
MIN_REJECTION_STATUS = 300
"""A lower status that precedes the end of the request does not stop its upload."""
MAX_HEAD_BYTES = 300 * 1024
"""For a response's status line and headers, interim responses included. It is curl's limit."""

_HANDSHAKE_ALERT = re.compile("_ALERT_.*(CERTIFICATE|UNKNOWN_CA|HANDSHAKE|ACCESS_DENIED|DECRYPT_ERROR)")
"""Matches OpenSSL's reason code for the alerts with which a server rejects a client certificate."""


class TransportError(Exception):
    """A request got no status. `detail` can quote the server, so it must be redacted."""

    def __init__(self, kind: ErrorKind, detail: str = "") -> None:
        super().__init__(detail)
        self.kind = kind
        self.detail = detail


class RequestNotSentError(TransportError):
    """The server provably did not process the request, so it can be resent on another connection.

    `is_connection_used` is True if the connection accepted other requests, so that a new one should work too.
    """

    def __init__(self, kind: ErrorKind, detail: str, *, is_connection_used: bool) -> None:
        super().__init__(kind, detail)
        self.is_connection_used = is_connection_used


class StaleConnectionError(TransportError):
    """A reused connection failed without a response, so its pool's idle connections are suspect too."""


class HttpResponse(Protocol):
    status: int
    body: bytes
    """At most the connection's `max_body_bytes`."""
    is_body_valid: bool
    """False if the body was cut short by anything but `max_body_bytes`."""

    def get_header(self, name: str) -> str | None:
        """Return the value of the header whose lower-case name is `name`."""

    def get_headers(self) -> dict[str, str]:
        """Return the first value of each header, by lower-case name."""


class Connection(Protocol):
    is_reusable: bool
    """Whether it can take another request. Valid whenever a `send` has ended, for any reason."""
    is_retired: bool
    """Set by the pool: the connection gets no further request."""
    idle_timeout: float
    idle_deadline: float
    """Set by the pool: the monotonic time from which the idle connection must not be reused."""

    def send(self, request: Request) -> Awaitable[HttpResponse]:
        """Raise TransportError if no final status arrives."""

    def close(self) -> None:
        """Close, failing any request in flight. Idempotent."""


def translate_connection_error(error: BaseException | None, *, is_connection_used: bool) -> TransportError:
    """Return the error for a connection that ended, with `error` or with EOF, before a status arrived."""
    detail = str(error or "") or "the server closed the connection without a response"
    if is_connection_used:
        return StaleConnectionError(ErrorKind.CONNECTION_LOST, detail)
    # In TLS 1.3 the handshake ends before the server has checked the client certificate.
    is_tls_alert = isinstance(error, ssl.SSLError) and _HANDSHAKE_ALERT.search(
        getattr(error, "reason", None) or ""
    )
    return TransportError(ErrorKind.TLS if is_tls_alert else ErrorKind.CONNECTION_LOST, detail)
