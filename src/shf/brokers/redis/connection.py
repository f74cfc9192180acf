"""One pipelined Redis connection that many tasks use concurrently."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import hiredis
import redis.asyncio
from redis import exceptions

from shf.brokers.buffers import BatchWriter
from shf.brokers.errors import BrokerConnectionError, BrokerError, MessageTooLargeError
from shf.brokers.redis.errors import translate_response_error
from shf.config import Address
from shf.core.concurrency import TaskSet, gather_or_cancel
from shf.core.encoding import encode

Argument = bytes | str | int

PING_INTERVAL = 5.0
PING_TIMEOUT = 15.0
DEFAULT_MAX_VALUE_BYTES = 512 * 2**20

# The responses of a primary that has become a replica.
_DEMOTION_ERRORS = exceptions.ReadOnlyError, exceptions.MasterDownError


@dataclass
class ServerInfo:
    """What one connection has learned about its server."""

    max_value_bytes: int = DEFAULT_MAX_VALUE_BYTES
    warnings: list[str] = field(default_factory=list)
    sent_script_digests: set[str] = field(default_factory=set)

    def check_value_size(self, value: bytes) -> None:
        """Raise MessageTooLargeError for a `value` that would make Redis close the shared connection."""
        if len(value) > self.max_value_bytes:
            raise MessageTooLargeError(
                f"{len(value)} bytes exceed the server's proto-max-bulk-len of {self.max_value_bytes}"
            )


class CommandExecutor(Protocol):
    """A connection to one server, or to whichever node of a cluster owns a slot."""

    @property
    def server(self) -> ServerInfo: ...

    def get_address(self) -> Address: ...

    def call(self, *command: Argument) -> Awaitable[Any]:
        """Return the raw response. `command` runs at most once. Raises BrokerError."""

    async def call_all(self, commands: Iterable[Sequence[Argument]]) -> None:
        """Pipeline `commands`, which run in order."""

    async def raise_on_close(self) -> None:
        """Wait until the connection is closed or lost, then raise BrokerConnectionError."""


class Connection(CommandExecutor):
    """Pipelines commands, and returns their raw responses in order. It never reconnects.

    redis-py's client would use a connection per concurrent caller, and convert each response in Python.
    """

    def __init__(
        self,
        transport: redis.asyncio.Connection,
        address: Address,
        tasks: TaskSet,
        on_demotion: Callable[[Address, str], None],
    ) -> None:
        """Take over the connected `transport`, and spawn the I/O task in `tasks`."""
        self._transport = transport
        self.address = address
        self._on_demotion = on_demotion
        self._writer: BatchWriter[bytes] = BatchWriter()
        self._pending_responses: deque[asyncio.Future[Any]] = deque()
        self._closed = asyncio.Event()
        self._close_reason = "the connection was closed"
        self._ping_timeout = asyncio.timeout(None)
        self._io_task = tasks.spawn(self._run(), name="redis connection")
        # A task that is cancelled before it starts skips its `finally`.
        self._io_task.add_done_callback(lambda _: self._fail_calls())
        self.on_pubsub_message: Callable[[bytes], None] | None = None
        self._server = ServerInfo()

    def get_address(self) -> Address:
        return self.address

    @property
    def server(self) -> ServerInfo:
        return self._server

    @property
    def is_open(self) -> bool:
        return not self._closed.is_set()

    def call(self, *command: Argument) -> asyncio.Future[Any]:
        """Queue `command` immediately. Cancelling the returned future does not cancel the command."""
        if not self.is_open:
            raise self._create_close_error()
        parts: Any = tuple([encode(part) if type(part) is str else part for part in command])
        self._writer.put(hiredis.pack_command(parts))  # redis-py's wrapper takes several times as long.
        response = asyncio.get_running_loop().create_future()
        self._pending_responses.append(response)
        return response

    async def call_all(self, commands: Iterable[Sequence[Argument]]) -> None:
        for response in [self.call(*command) for command in commands]:
            await response

    async def raise_on_close(self) -> None:
        await self._closed.wait()
        raise self._create_close_error()

    def abort(self, reason: str) -> None:
        """Begin to close the connection, and fail its pending calls with `reason`."""
        if self.is_open:
            self._close_reason = reason
            self._closed.set()
            self._io_task.cancel()

    async def aclose(self) -> None:
        self._io_task.cancel()
        await asyncio.wait([self._io_task])
        await self._disconnect()

    async def _run(self) -> None:
        try:
            async with self._ping_timeout:
                await gather_or_cancel(
                    [self._run_read_loop(), self._run_ping_loop(), self._writer.run(self._write_chunks)]
                )
        except TimeoutError:
            self._close_reason = f"no response to PING within {PING_TIMEOUT:g}s"
        except _DEMOTION_ERRORS:
            self._close_reason = "the server is a read-only replica"
            self._fail_calls()
            self._on_demotion(self.address, self._close_reason)
        except exceptions.BusyLoadingError:
            self._close_reason = "the server is still loading its data"
        except exceptions.RedisError:
            self._close_reason = "the connection was lost"
        finally:
            await self._disconnect()

    async def _disconnect(self) -> None:
        self._fail_calls()
        await self._transport.disconnect(nowait=True)

    def _fail_calls(self) -> None:
        self._closed.set()
        for response in self._pending_responses:
            _set_error(response, self._create_close_error())
        self._pending_responses.clear()

    async def _write_chunks(self, chunks: list[bytes]) -> None:
        if self._transport.is_connected:  # redis-py would reconnect, and run commands that have failed here.
            await self._transport.send_packed_command(chunks, check_health=False)

    async def _run_read_loop(self) -> None:
        while True:
            try:
                value: Any = await self._transport.read_response()
            except _DEMOTION_ERRORS:
                raise  # After a failover, only a new connection can reach the new primary.
            except exceptions.ResponseError as error:
                _set_error(self._pending_responses.popleft(), translate_response_error(error, self.address))
                continue
            if self.on_pubsub_message and isinstance(value, list) and value[0] == b"message":
                self.on_pubsub_message(value[2])
            elif not (response := self._pending_responses.popleft()).done():
                response.set_result(value)

    async def _run_ping_loop(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(PING_INTERVAL)
            self._ping_timeout.reschedule(loop.time() + PING_TIMEOUT)
            await asyncio.wait([self.call("PING")])  # An error response also shows that Redis is reachable.
            self._ping_timeout.reschedule(None)

    def _create_close_error(self) -> BrokerConnectionError:
        return BrokerConnectionError(f"Redis at {self.address}: {self._close_reason}")


def _set_error(response: asyncio.Future[Any], error: BrokerError) -> None:
    if not response.done():
        response.set_exception(error)
        response.exception()  # Marks it as retrieved: asyncio would log it if no caller is waiting.
