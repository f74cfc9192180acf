"""Finds the primary through Redis Sentinel, and leaves it as soon as the sentinels have replaced it."""

import asyncio
from typing import Any, NamedTuple

import redis.asyncio
import structlog
from redis import exceptions

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.redis.connection import Connection
from shf.brokers.redis.connection_manager import DISCOVERY_TIMEOUT, MONITOR_INTERVAL, ConnectionManager
from shf.brokers.redis.transport import TransportFactory
from shf.config import Address, RedisConfig
from shf.core.concurrency import TaskSet, gather_or_cancel, preserve_cancellation


class PrimaryReport(NamedTuple):
    """One sentinel's view."""

    config_epoch: int
    """Increases with each failover."""
    address: Address


class SentinelConnectionManager(ConnectionManager):
    """Polls the sentinels, because a replaced primary can hang, or accept writes that it later discards.

    redis-py's `discover_master` would trust the first sentinel, also one that has missed the failover.
    """

    def __init__(self, config: RedisConfig, tasks: TaskSet) -> None:
        super().__init__(config, tasks)
        sentinel = config.sentinel
        assert sentinel is not None
        self._master_name = sentinel.master
        self._sentinel_transports = TransportFactory(config, "redis.sentinel.password")
        options = self._sentinel_transports.get_options(DISCOVERY_TIMEOUT)
        self._clients = {
            address: redis.asyncio.Redis.from_pool(
                redis.asyncio.ConnectionPool(host=address.host, port=address.port, **options)
            )
            for address in sentinel.addresses
        }
        self._primary: PrimaryReport | None = None
        self._log = structlog.get_logger(broker="redis")

    def set_credentials(self, config: RedisConfig) -> None:
        super().set_credentials(config)
        assert config.sentinel is not None
        user, secret = config.sentinel.user, config.sentinel.password
        password = secret.get_secret_value() if secret else None
        self._sentinel_transports.set_credentials(user, password)
        for client in self._clients.values():
            pool = client.connection_pool
            if (pool.connection_kwargs["username"], pool.connection_kwargs["password"]) != (user, password):
                pool.connection_kwargs |= {"username": user, "password": password}
                pool.reset()  # Its connections would reconnect with their old credentials.  # type: ignore[no-untyped-call]

    async def aclose(self) -> None:
        try:
            await super().aclose()
        finally:
            await gather_or_cancel(client.aclose() for client in self._clients.values())

    async def _connect_to_primary(self) -> Connection:
        if self._primary is None:
            self._check_usable()
            primary = await self._discover_primary()
            self._check_usable()
            if self._primary is None:
                self._primary = primary
                self._tasks.spawn(self._run_monitor_loop(primary), name="redis sentinel monitor")
        return await self.connect(self._primary.address)

    async def _run_monitor_loop(self, primary: PrimaryReport) -> None:
        has_warned = False
        while True:
            await asyncio.sleep(MONITOR_INTERVAL)
            previous_address = primary.address
            try:
                self._primary = primary = await self._discover_primary()
                has_warned = False
            except BrokerError as error:
                if not has_warned:
                    has_warned = True
                    effect = f"shf keeps using {previous_address}, and cannot follow a failover"
                    self._log.warning("sentinels unavailable", cause=str(error), effect=effect)
            if primary.address != previous_address:
                self._log.info(
                    "primary changed", previous=str(previous_address), current=str(primary.address)
                )
            # On every poll, because a connect to the previous primary can have been in progress.
            for address in {connection.address for connection in self._connections} - {primary.address}:
                self._abort_connections(address, f"the sentinels have replaced it with {primary.address}")

    async def _discover_primary(self) -> PrimaryReport:
        """Return the report with the highest epoch. Raise BrokerError if no sentinel has a current one."""
        results = await gather_or_cancel(map(self._query_sentinel, self._clients))
        if reports := [result for result in results if isinstance(result, PrimaryReport)]:
            latest = max(reports, key=lambda report: (report.config_epoch, report == self._primary))
            if not self._is_outdated(latest):
                return latest
            raise BrokerConnectionError(
                f"the reachable sentinels still report {latest.address} as the primary"
            )
        for result in results:
            if isinstance(result, NonRetryableBrokerError):
                raise result
        raise BrokerConnectionError("; ".join(map(str, results)))

    def _is_outdated(self, report: PrimaryReport) -> bool:
        """Reinstalled sentinels restart at epoch 0, so a lower epoch counts once the primary is lost."""
        known = self._primary
        return (
            known is not None
            and report.config_epoch < known.config_epoch
            and report.address != known.address
            and any(other.is_open and other.address == known.address for other in self._connections)
        )

    async def _query_sentinel(self, address: Address) -> PrimaryReport | BrokerError:
        client, server = self._clients[address], f"the sentinel at {address}"
        try:
            with preserve_cancellation():
                state: Any = await client.sentinel_master(self._master_name, return_responses=True)
                # During a failover `state` has the new epoch, but still the old address.
                primary: Any = await client.sentinel_get_master_addr_by_name(self._master_name, True)
        except (exceptions.RedisError, OSError) as error:
            if str(error).startswith("No such master"):
                return self._create_unknown_master_error(server)
            if str(error).startswith("unknown command"):
                return NonRetryableBrokerError(
                    f"Redis at {address} is not a sentinel: check redis.sentinel.addresses"
                )
            return self._sentinel_transports.translate_error(error, server, DISCOVERY_TIMEOUT)
        if primary is None:
            return self._create_unknown_master_error(server)
        return PrimaryReport(int(state["config-epoch"]), Address(primary[0].decode(), primary[1]))

    def _create_unknown_master_error(self, server: str) -> BrokerError:
        return NonRetryableBrokerError(
            f"{server} monitors no primary named {self._master_name}: check redis.sentinel.master"
        )
