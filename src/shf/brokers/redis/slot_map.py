"""Which node of a Redis Cluster owns each slot."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from redis import exceptions
from redis.asyncio.cluster import ClusterNode, NodesManager

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.redis.connection_manager import DISCOVERY_TIMEOUT
from shf.brokers.redis.transport import TransportFactory
from shf.config import Address
from shf.core.concurrency import preserve_cancellation

# All subscriptions of a failed node request a refresh. They cause one in this many seconds.
MIN_REFRESH_INTERVAL = 0.5
MAX_AGE = 30.0


class SlotMap:
    def __init__(
        self, seed: Address, transports: TransportFactory, on_primary_removed: Callable[[Address], None]
    ) -> None:
        self._seed = seed
        self._transports = transports
        self._on_primary_removed = on_primary_removed
        self._known_nodes: list[Address] = []
        self._owners: dict[int, Address] = {}
        self._refresh_lock = asyncio.Lock()
        self._refresh_error: BrokerError | None = None
        self._refreshed_at = -math.inf
        self._has_redirect = False
        self.primaries: set[Address] = set()

    @property
    def is_stale(self) -> bool:
        return self._has_redirect or monotonic() - self._refreshed_at > MAX_AGE

    def get_owner(self, slot: int) -> Address | None:
        return self._owners.get(slot)

    def set_owner(self, slot: int, owner: Address) -> None:
        """Apply a MOVED response."""
        self._has_redirect = True
        self._owners[slot] = owner
        self.primaries.add(owner)

    async def refresh(self, failed_node: Address | None = None) -> None:
        """Load the map from any node, trying `failed_node` last. Raises BrokerError."""
        async with self._refresh_lock:
            if monotonic() - self._refreshed_at >= MIN_REFRESH_INTERVAL:
                self._has_redirect = False
                try:
                    await self._load(failed_node)
                    self._refresh_error = None
                except BrokerError as error:
                    self._refresh_error = error
                self._refreshed_at = monotonic()
            if self._refresh_error is not None:
                raise type(self._refresh_error)(str(self._refresh_error))

    async def _load(self, failed_node: Address | None) -> None:
        try:
            manager = await self._query_nodes(failed_node)
        except exceptions.RedisClusterException as error:
            raise self._translate_error(error) from None
        except IndexError:  # redis-py assumes at least one primary
            raise BrokerConnectionError(f"the Redis Cluster at {self._seed} has no assigned slots") from None
        addresses = {name: Address(node.host, int(node.port)) for name, node in manager.nodes_cache.items()}
        self._known_nodes = list(addresses.values())
        self._owners = {slot: addresses[primary.name] for slot, (primary, *_) in manager.slots_cache.items()}
        previous_primaries, self.primaries = self.primaries, set(self._owners.values())
        for address in previous_primaries - self.primaries:
            self._on_primary_removed(address)

    async def _query_nodes(self, failed_node: Address | None) -> NodesManager:
        """Return a new manager each time: a reused one would start tasks of its own."""
        # The seed stays a candidate, because its name can resolve to a new node after all were replaced.
        addresses = {*self._known_nodes, self._seed}
        async with self._transports.track_transports(DISCOVERY_TIMEOUT) as options:
            nodes = {address: ClusterNode(*address, **options) for address in addresses}
            manager = NodesManager(
                list(nodes.values()),
                require_full_coverage=False,
                connection_kwargs=options,
                dynamic_startup_nodes=False,
            )
            failed_node_name = nodes[failed_node].name if failed_node in nodes else None
            with preserve_cancellation():
                await manager.initialize(last_failed_node_name=failed_node_name)
        return manager

    def _translate_error(self, error: BaseException) -> BrokerError:
        """Translate the last node's error, which redis-py wraps once or twice."""
        server = f"{'the Redis Cluster' if self._known_nodes else 'Redis'} at {self._seed}"
        cause = error.__cause__
        if isinstance(cause, exceptions.RedisClusterException):
            cause = cause.__context__
        if cause is None:
            return BrokerConnectionError(f"{server}: {error}")
        if str(cause).startswith(("This instance has cluster support disabled", "unknown command")):
            return NonRetryableBrokerError(f"{server} is not a cluster node: remove redis.cluster = true")
        return self._transports.translate_error(cause, server, DISCOVERY_TIMEOUT)
