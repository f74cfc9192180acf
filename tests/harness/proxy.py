"""A TCP proxy between shf and a broker, so that their connection can fail while both keep running."""

import asyncio
import collections
import math

from tests.harness.listener import Listener, reset_connection
from tests.harness.ports import HOST


class Proxy(Listener):
    """Forwards `port` to `target_port`. See `drop_connections`, `stop` and `start`.

    Once clients have sent `stall_after` bytes, any further data from them is silently dropped.
    `delay` seconds of latency are added in each direction.
    """

    def __init__(self, target_port, stall_after=math.inf, delay=0):
        super().__init__()
        self.target_port = target_port
        self._remaining_bytes = stall_after
        self._delay = delay

    @property
    def is_stalled(self):
        return self._remaining_bytes <= 0

    def _create_protocol(self):
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._handle_client)

    async def _handle_client(self, client_reader, client_writer):
        self._transports.add(client_writer.transport)
        try:
            server_reader, server_writer = await asyncio.open_connection(HOST, self.target_port)
        except OSError:
            reset_connection(client_writer.transport)
        else:
            await asyncio.gather(
                _copy_stream(client_reader, server_writer, self._delay, self._truncate_to_limit),
                _copy_stream(server_reader, client_writer, self._delay, self._create_response_filter()),
            )
        finally:
            self._transports.discard(client_writer.transport)

    def _create_response_filter(self):
        """Return a function that rewrites each chunk that the server sends on a new connection."""
        return bytes

    def _truncate_to_limit(self, data):
        data = data[: min(len(data), self._remaining_bytes)]
        self._remaining_bytes -= len(data)
        return data


async def _copy_stream(reader, writer, delay, transform):
    delayed_chunks = collections.deque()

    def write_next_chunk():
        data = delayed_chunks.popleft()  # preserves the order, whichever timer fires first
        if not writer.is_closing():
            writer.write(data)

    try:
        while (data := await reader.read(65536)) and not writer.is_closing():
            delayed_chunks.append(transform(data))
            if delay:
                asyncio.get_running_loop().call_later(delay, write_next_chunk)
            else:
                write_next_chunk()
            await writer.drain()
    except OSError:
        pass  # tests reset connections deliberately
    finally:
        writer.close()
