"""Carries the NATS byte stream in WebSocket frames, whose boundaries have no meaning to NATS.

nats-py's own transport is unusable: it sends nothing until `drain`, and takes a frame for a line. It also
needs aiohttp, which nats-py imports at every start once it is installed.
"""

import asyncio
import ssl
from typing import override
from urllib.parse import ParseResult

from nats.aio.transport import TcpTransport
from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, CloseCode, Frame
from websockets.protocol import State
from websockets.uri import parse_uri

READ_SIZE = 2**18


class WebSocketTransport(TcpTransport):
    def __init__(self, url: ParseResult) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._url = url
        self._protocol = ClientProtocol(parse_uri(url.geturl()), max_size=None)
        self._buffer = bytearray()

    async def open(self, ssl_context: ssl.SSLContext | None, tls_hostname: str, timeout: int) -> None:
        """Connect, with TLS if there is an `ssl_context`, and upgrade to WebSocket. Raises OSError."""
        await self.connect(self._url, READ_SIZE, timeout)
        if ssl_context is not None:
            await self.connect_tls(tls_hostname, ssl_context, READ_SIZE, timeout)
        self._protocol.send_request(self._protocol.connect())
        self._flush()
        async with asyncio.timeout(timeout):
            while self._protocol.state is State.CONNECTING and self._protocol.handshake_exc is None:
                await self._receive()
        if (error := self._protocol.handshake_exc) is not None:
            raise ConnectionError(f"the WebSocket handshake failed ({error})")

    @override
    def write(self, payload: bytes) -> None:
        # After a close frame, the read loop is about to report the lost connection.
        if self._protocol.state is State.OPEN:
            self._protocol.send_binary(payload)
            self._flush()

    @override
    def writelines(self, payload: list[bytes]) -> None:
        self.write(b"".join(payload))

    @override
    async def read(self, buffer_size: int) -> bytes:
        while not self._buffer and self._protocol.state is State.OPEN:
            await self._receive()
        return self._buffer.take_bytes()

    @override
    async def readline(self) -> bytes:
        while b"\n" not in self._buffer and self._protocol.state is State.OPEN:
            await self._receive()
        return self._buffer.take_bytes(self._buffer.find(b"\n") + 1 or None)

    @override
    def at_eof(self) -> bool:
        return not self._buffer and self._protocol.state is not State.OPEN

    @override
    def close(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush()
        super().close()  # type: ignore[no-untyped-call]

    async def _receive(self) -> None:
        if data := await super().read(READ_SIZE):
            self._protocol.receive_data(data)
            self._flush()  # The protocol responds to ping and close frames.
        else:
            self._protocol.receive_eof()
        for event in self._protocol.events_received():
            if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                self._buffer += event.data

    def _flush(self) -> None:
        assert self._io_writer is not None
        if not self._io_writer.is_closing():
            self._io_writer.write(b"".join(self._protocol.data_to_send()))
