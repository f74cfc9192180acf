"""Routes commands to the nodes of a Redis Cluster, and follows failovers and slot migrations."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from redis.crc import key_slot

from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.brokers.reconnect import LazyConnection
from shf.brokers.redis.connection import Argument, CommandExecutor, Connection, ServerInfo
from shf.brokers.redis.connection_manager import MONITOR_INTERVAL, ConnectionManager
from shf.brokers.redis.errors import SlotMovedError, SlotUnavailableError
from shf.brokers.redis.slot_map import SlotMap
from shf.config import Address, RedisConfig
from shf.core.backoff import exponential_delays
from shf.core.concurrency import TaskSet, gather_or_cancel, race

# A node whose response to PING takes this long may have been replaced, and cannot report that itself.
STALL_TIMEOUT = 1.0
# For how long, and how often, a command that the cluster refused is sent again.
REDIRECT_TIMEOUT = 5.0
INITIAL_REDIRECT_DELAY = 0.005
MAX_REDIRECT_DELAY = 0.25


class ClusterConnectionManager(ConnectionManager):
    """Has a shared connection to each primary that is in use."""

    def __init__(self, config: RedisConfig, tasks: TaskSet) -> None:
        super().__init__(config, tasks)
        reason = "the node is no longer a primary of the cluster"
        self.slot_map = SlotMap(
            self._url_address, self._transports, lambda address: self._abort_connections(address, reason)
        )
        self._node_connections: dict[Address, LazyConnection[Connection]] = {}
        self._monitor_task: asyncio.Task[None] | None = None

    async def get_shared_connection(self, key: bytes) -> SlotConnection:
        slot = key_slot(key)
        return SlotConnection(self, slot, await self.get_owner_connection(slot))

    async def get_any_shared_connection(self) -> Connection:
        """Try the primaries in the same order in every process. Pub/Sub messages reach all nodes."""
        if not self.slot_map.primaries:
            await self._refresh_slot_map()
        *addresses, last_address = sorted(self.slot_map.primaries)
        for address in addresses:
            with suppress(BrokerConnectionError):
                return await self.get_node_connection(address)
        return await self.get_node_connection(last_address)

    async def get_owner_connection(self, slot: int) -> Connection:
        """Return the shared connection to the owner of `slot`. If that fails, look for a new owner once."""
        error = None
        if owner := self.slot_map.get_owner(slot):
            try:
                return await self.get_node_connection(owner)
            except BrokerConnectionError as connect_error:
                error = connect_error
        await self._refresh_slot_map(owner)
        new_owner = self.slot_map.get_owner(slot)
        if new_owner is None or new_owner == owner:
            raise error or BrokerConnectionError(f"no node of the Redis Cluster serves slot {slot}")
        return await self.get_node_connection(new_owner)

    async def get_node_connection(self, address: Address) -> Connection:
        if address not in self._node_connections:
            connect = partial(self.connect, address)
            self._node_connections[address] = LazyConnection(connect, lambda connection: connection.is_open)
        return await self._node_connections[address].get()

    async def _refresh_slot_map(self, failed_node: Address | None = None) -> None:
        self._check_usable()
        await self.slot_map.refresh(failed_node)
        self._check_usable()
        if self._monitor_task is None:
            self._monitor_task = self._tasks.spawn(self._run_monitor_loop(), name="redis cluster monitor")

    async def _run_monitor_loop(self) -> None:
        """Refresh the map while a node stalls, so that its connections fail once it has been replaced."""
        while True:
            await asyncio.sleep(MONITOR_INTERVAL)
            stalled_node = await self._find_stalled_node()
            if stalled_node or self.slot_map.is_stale:
                with suppress(BrokerError):  # The affected subscriptions report their own errors.
                    await self.slot_map.refresh(stalled_node)

    async def _find_stalled_node(self) -> Address | None:
        addresses_by_ping = {
            connection.call("PING"): address
            for address, lazy_connection in self._node_connections.items()
            if (connection := lazy_connection.current) and connection.is_open
        }
        if not addresses_by_ping:
            return None
        _, pending_pings = await asyncio.wait(addresses_by_ping, timeout=STALL_TIMEOUT)
        return addresses_by_ping[pending_pings.pop()] if pending_pings else None


class SlotConnection(CommandExecutor):
    """Sends commands for one slot to its owner, and follows the slot to other nodes.

    It resends only a command that a node refused to run. A lost connection fails the call.
    """

    def __init__(self, connections: ClusterConnectionManager, slot: int, connection: Connection) -> None:
        self._connections = connections
        self._slot = slot
        self._connection = connection
        self._connection_changed = asyncio.Event()
        # Refused commands are resent one at a time, so that a pipeline keeps its order.
        self._resend_lock = asyncio.Lock()

    @property
    def server(self) -> ServerInfo:
        return self._connection.server

    def get_address(self) -> Address:
        return self._connection.address

    async def call(self, *command: Argument) -> Any:
        try:
            return await self._connection.call(*command)
        except SlotMovedError, SlotUnavailableError:
            deadline = monotonic() + REDIRECT_TIMEOUT
        async with self._resend_lock:
            return await self._resend(command, deadline)

    async def call_all(self, commands: Iterable[Sequence[Argument]]) -> None:
        await gather_or_cancel(self.call(*command) for command in commands)

    async def raise_on_close(self) -> None:
        while True:
            self._connection_changed.clear()
            await race([self._connection.raise_on_close(), self._wait_for_connection_change()])

    async def _wait_for_connection_change(self) -> None:
        await self._connection_changed.wait()

    async def _resend(self, command: Sequence[Argument], deadline: float) -> Any:
        slot_map = self._connections.slot_map
        delays = exponential_delays(INITIAL_REDIRECT_DELAY, MAX_REDIRECT_DELAY)
        while True:
            connection = await self._connections.get_owner_connection(self._slot)
            if connection is not self._connection:
                self._connection = connection
                self._connection_changed.set()
            try:
                return await self._call_owner_or_importing_node(command)
            except SlotMovedError as error:
                slot_map.set_owner(self._slot, error.owner)
                cause = "the nodes disagree on the owner of the stream's cluster slot"
            except SlotUnavailableError as error:
                cause = str(error)
                with suppress(BrokerError):  # A node that is cut off from the others never sends MOVED.
                    await slot_map.refresh(self._connection.address)
            if monotonic() > deadline:
                raise BrokerConnectionError(
                    f"Redis at {self._connection.address}: {cause} (slot {self._slot})"
                )
            await asyncio.sleep(next(delays))

    async def _call_owner_or_importing_node(self, command: Sequence[Argument]) -> Any:
        try:
            return await self._connection.call(*command)
        except SlotUnavailableError as error:
            if error.importing_node is None:
                raise
            importing_connection = await self._connections.get_node_connection(error.importing_node)
        importing_connection.call("ASKING")  # applies to the next command only, so no await separates them
        return await importing_connection.call(*command)
