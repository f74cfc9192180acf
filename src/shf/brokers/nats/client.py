"""All of shf's overrides of nats-py's internals. tests/unit/test_nats_client.py detects changes to them.

Messages go directly to their listener as bytes. The library's own message path is unusable: it treats a
header named Status as the server's status, stops reading permanently at a subject that is not UTF-8 or
contains a form feed, and drops messages when its queue is full. The library still handles the handshake,
TLS, authentication and pings.
"""

import asyncio
import ssl
from collections.abc import Callable
from typing import Any, cast, override

from nats.aio.client import Client, Srv
from nats.protocol.parser import PERMISSIONS_ERR, Parser

from shf.config import TlsConfig
lazy from shf.brokers.nats.websocket import WebSocketTransport  # It needs an extra.

SUBSCRIPTION_LIMIT_ERROR = "maximum subscriptions exceeded"

type Listener = Callable[[bytes, bytes, bytes, bytes], None]
"""Receives a message's subject, reply subject, header block and payload. Must not raise."""


class RawClient(Client):
    def __init__(self) -> None:
        super().__init__()
        self.listeners: dict[bytes, Listener] = {}
        """By subscription ID."""
        self.fatal_error: str | None = None
        """The -ERR text with which the server closed the connection."""
        self._ps = _MessageParser(self)

    @property
    def server_info(self) -> dict[str, Any]:
        """The server's first INFO, or an empty object until it arrives."""
        return self._server_info

    @property
    def server_version(self) -> tuple[int, int]:
        """The major and minor version of the connected server."""
        version = self.connected_server_version
        return version.major, version.minor

    @property
    @override
    def ssl_context(self) -> ssl.SSLContext:
        """The configured context, or shf's default if only the URL or the server requires TLS."""
        return self.options.get("tls") or TlsConfig().create_ssl_context()

    def write(self, frames: bytes) -> None:
        assert self._transport is not None
        self._transport.write(frames)

    def expect_pong(self) -> asyncio.Future[bool]:
        """Return the future of the PONG for a PING that the caller must write before its next await.

        The result is False if the server rejected a SUB since the previous PING. Its -ERR names no
        subscription, so only this order identifies it.
        """
        pong: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._pongs.append(pong)
        return pong

    @override
    async def _connect_to_server(self, s: Srv) -> None:
        if s.uri.scheme not in ("ws", "wss"):
            await super()._connect_to_server(s)
            return
        if self._transport is not None:
            self._transport.close()  # type: ignore[no-untyped-call]
        transport = self._transport = WebSocketTransport(s.uri)
        # The scheme alone decides: behind a proxy, `tls_required` in INFO describes another connection.
        self._transport_encrypted = True
        ssl_context = self.ssl_context if s.uri.scheme == "wss" else None
        await transport.open(ssl_context, self.options["tls_hostname"], self.options["connect_timeout"])

    @override
    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        # The library reads only the first INFO. A later one has the account's or the user's lower limit.
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

    @override
    async def _process_err(self, err_msg: str) -> None:
        # The library would close the connection, which the server keeps open.
        if SUBSCRIPTION_LIMIT_ERROR in err_msg and self._pongs:
            if not self._pongs[0].done():
                self._pongs[0].set_result(False)
            return
        if PERMISSIONS_ERR not in err_msg:
            self.fatal_error = err_msg.strip("'")
        await super()._process_err(err_msg)


class _MessageParser(Parser):
    """Parses MSG and HMSG, and passes every other line to the library's parser."""

    @override
    def reset(self) -> None:
        super().reset()
        self._chunks: list[bytes] = []
        self._missing_bytes = 0

    @override
    async def parse(self, data: bytes = b"") -> None:
        self._chunks.append(data)
        self._missing_bytes -= len(data)
        if self._missing_bytes > 0:
            return
        data = b"".join(self._chunks)
        listeners = cast(RawClient, self.nc).listeners
        start = self._missing_bytes = 0
        while (line_end := data.find(b"\r\n", start)) >= 0:
            fields = data[start:line_end].split(b" ")
            body_start = line_end + 2
            if fields[0] == b"MSG":
                payload_start = body_start
                reply_subject = fields[3] if len(fields) > 4 else b""
            elif fields[0] == b"HMSG":
                payload_start = body_start + int(fields[-2])
                reply_subject = fields[3] if len(fields) > 5 else b""
            else:
                await super().parse(data[start:body_start])
                start = body_start
                continue
            end = body_start + int(fields[-1])
            if end + 2 > len(data):
                self._missing_bytes = end + 2 - len(data)
                break
            if (listener := listeners.get(fields[2])) is not None:
                listener(fields[1], reply_subject, data[body_start:payload_start], data[payload_start:end])
            start = end + 2
        self._chunks = [data[start:]] if start < len(data) else []
