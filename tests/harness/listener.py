"""A TCP server on a background thread, controlled from synchronous code."""

import asyncio
import socket
import struct
import threading

import uvloop

from tests.harness.ports import HOST, get_free_port


class Listener:
    """Subclasses implement `_create_protocol`. Each protocol registers its transport in `_transports`."""

    def __init__(self, tls=None):
        self.port = get_free_port()
        self._tls_context = tls
        self._server = None
        self._transports = set()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self):
        """Listen on `port`, which stays the same after a `stop`."""

        async def start_server():
            self._server = self._server or await self._loop.create_server(
                self._create_protocol, HOST, self.port, ssl=self._tls_context, backlog=1024
            )

        self._run_coroutine(start_server())

    def stop(self):
        """Refuse new connections and reset the open ones."""

        async def close_server():
            if self._server:
                self._server.close()
                self._server = None

        self._run_coroutine(close_server())
        self.drop_connections()

    def drop_connections(self):
        """Reset every open connection."""

        async def reset_all():
            for transport in list(self._transports):
                reset_connection(transport)

        self._run_coroutine(reset_all())

    def _create_protocol(self):
        raise NotImplementedError

    def _run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout=30)


def reset_connection(transport):
    """Close `transport` with RST, as a crashed peer does."""
    if not transport.is_closing():
        linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    transport.abort()
