"""A TCP connection with any number of TLS layers, on aiofastnet's transports."""

import asyncio
import fcntl
import select
import socket
import ssl
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiofastnet

from shf.core.models import ErrorKind
from shf.http.transport.base import RequestNotSentError

MAX_TLS_RECORD_BYTES = 16 * 1024
# aiofastnet's default is 256 KiB in each direction, for each connection.
_TLS_INPUT_BUFFER_BYTES = MAX_TLS_RECORD_BYTES + 256
_TLS_OUTPUT_BUFFER_BYTES = 4 * (MAX_TLS_RECORD_BYTES + 64)
_MAX_DRAINED_BYTES = 256 * 1024


class Stream:
    """Create it with `open_stream`. It reads nothing until `set_protocol`."""

    def __init__(
        self, sock: socket.socket, tcp_transport: asyncio.Transport, on_close: Callable[[Stream], None]
    ) -> None:
        self.tcp_transport = tcp_transport
        self.transport = tcp_transport
        """The innermost layer, which carries HTTP."""
        self.unacked_bytes_at_eof = 0
        """How many written bytes the server had not received when it closed the connection."""
        self._socket = sock
        self._on_close = on_close

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self.transport = await aiofastnet.start_tls(
            asyncio.get_running_loop(),
            self.transport,
            _PendingInput(),
            context,
            server_hostname=host.removesuffix("."),
            ssl_incoming_bio_size=_TLS_INPUT_BUFFER_BYTES,
            ssl_outgoing_bio_size=_TLS_OUTPUT_BUFFER_BYTES,
        )

    def get_alpn_protocol(self) -> str | None:
        ssl_object: ssl.SSLObject | None = self.transport.get_extra_info("ssl_object")
        return ssl_object.selected_alpn_protocol() if ssl_object else None

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        """Pass `protocol` everything that is received. Raise TransportError if the stream is closed."""
        if self.tcp_transport.is_closing():
            raise self.create_closed_error(is_connection_used=False)
        previous = self.transport.get_protocol()
        self.transport.set_protocol(protocol)
        if not isinstance(lowest := self.tcp_transport.get_protocol(), _SocketMonitor):
            self.tcp_transport.set_protocol(_SocketMonitor(self, lowest))
        protocol.connection_made(self.transport)
        if isinstance(previous, _PendingInput) and previous.data:
            protocol.data_received(previous.data)

    def close(self) -> None:
        """Send TLS close_notify if it fits in the socket's buffer, and wait for nothing."""
        if not self.tcp_transport.is_closing():
            self.transport.close()
        self.tcp_transport.abort()
        self._on_close(self)

    def create_closed_error(self, *, is_connection_used: bool) -> RequestNotSentError:
        """Return the error for a request that the server had not received when it closed the connection."""
        kind, detail = ErrorKind.CONNECT, "the server closed the connection before it received the request"
        if self.transport is not self.tcp_transport and not is_connection_used:
            # In TLS 1.3 the server rejects a client after the handshake, and a reset can hide its alert.
            kind, detail = ErrorKind.TLS, f"{detail}; it may require a valid client certificate"
        return RequestNotSentError(kind, detail, is_connection_used=is_connection_used)

    def is_idle(self) -> bool:
        """Return False if data, a FIN or a reset has arrived, even if the event loop has not handled it."""
        if self.tcp_transport.is_closing():
            return False
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return not poller.poll(0)

    def count_unacked_bytes(self) -> int:
        """Return how many written bytes the server has not acknowledged, or 0 if that is unknown."""
        try:
            return int.from_bytes(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        except OSError, ValueError:  # Only Linux has this request for sockets.
            return 0

    def record_eof(self) -> None:
        # The segment with the server's FIN acknowledges all that it had received.
        self.unacked_bytes_at_eof = self.count_unacked_bytes() or self.unacked_bytes_at_eof

    def drain_into(self, protocol: Any) -> None:
        """Pass `protocol` what is left in the socket's receive buffer."""
        remaining_bytes = _MAX_DRAINED_BYTES
        with suppress(OSError):
            while remaining_bytes > 0:
                if not isinstance(protocol, asyncio.BufferedProtocol):
                    protocol.data_received(self._socket.recv(remaining_bytes))
                    return
                if not (byte_count := self._socket.recv_into(protocol.get_buffer(-1))):
                    return
                protocol.buffer_updated(byte_count)
                remaining_bytes -= byte_count


async def open_stream(sock: socket.socket, on_close: Callable[[Stream], None]) -> Stream:
    transport, _ = await aiofastnet.create_connection(asyncio.get_running_loop(), _PendingInput, sock=sock)
    return Stream(sock, transport, on_close)


class _PendingInput(asyncio.Protocol):
    """Holds what arrives before ALPN has selected the real protocol, such as HTTP/2 SETTINGS."""

    data = b""

    def data_received(self, data: bytes) -> None:
        self.data += data


class _SocketMonitor(asyncio.Protocol):
    """Sits directly above the socket, and inspects it before the transport closes it."""

    def __init__(self, stream: Stream, protocol: Any) -> None:
        self._stream = stream
        self._protocol = protocol
        # Bound methods, so that reading costs no additional Python call.
        for name in ("data_received", "get_buffer", "buffer_updated", "pause_writing", "resume_writing"):
            setattr(self, name, getattr(protocol, name, None))

    def is_buffered_protocol(self) -> bool:
        return isinstance(self._protocol, asyncio.BufferedProtocol)

    def eof_received(self) -> None:
        self._stream.record_eof()
        self._protocol.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        if isinstance(error, ConnectionError):
            # A failed write closes the transport without reading the response that preceded the reset.
            self._stream.drain_into(self._protocol)
        self._protocol.connection_lost(error)
