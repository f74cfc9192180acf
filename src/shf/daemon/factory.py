"""Builds a subscription's worker from its config."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from shf.brokers import create_broker
from shf.brokers.base import Broker
from shf.config import ForwarderConfig, SubscriptionConfig
from shf.core.concurrency import AsyncResource, close_all, gather_or_cancel
from shf.daemon.handler_factory import HandlerFactory
from shf.daemon.tracing import create_tracing_middleware
from shf.delivery.events import BrokerLogger, ConnectionLogger
from shf.delivery.handler import Handler
from shf.delivery.rate_limit_group import RateLimitGroup
from shf.delivery.rate_limiter import RateLimiter
from shf.delivery.replicas.coordinator import ReplicaCoordinator
from shf.delivery.replicas.group_replica import GroupReplica, describe_group
from shf.delivery.replicas.replica import CoordinatedReplica
from shf.delivery.stats import DeliveryStats
from shf.delivery.worker import Worker


class WorkerFactory(AsyncResource):
    """Owns what workers share: the brokers, their replica coordinators, and the handlers' resources."""

    def __init__(self) -> None:
        self.brokers: dict[str, Broker] = {}
        """By broker kind, like the loggers and the coordinators."""
        self._broker_loggers: dict[str, BrokerLogger] = {}
        self._coordinators: dict[str, ReplicaCoordinator] = {}
        self._new_jobs: asyncio.Queue[Callable[[], Coroutine[Any, Any, None]]] = asyncio.Queue()
        self._retired_brokers: set[Broker] = set()
        """Those that were created for a config that then failed to apply."""
        self._handler_factory = HandlerFactory(create_tracing_middleware())
        self._handlers: WeakKeyDictionary[Worker, Handler] = WeakKeyDictionary()
        self._groups: dict[tuple[ReplicaCoordinator, str], GroupReplica] = {}
        self._config: ForwarderConfig | None = None

    @contextmanager
    def reconfigure(self, config: ForwarderConfig) -> Iterator[None]:
        """Adopt `config`, and restore the previous config if the block raises an exception.

        Existing brokers keep their connection settings, except for credentials. Raises ConfigError.
        """
        kinds = {subscription.broker for subscription in config.subscriptions}
        new_kinds = kinds - self.brokers.keys()
        with self._handler_factory.reconfigure(config):
            try:
                for kind in kinds:
                    if kind in new_kinds:
                        self._add_broker(kind, config)
                    else:
                        self.brokers[kind].reconfigure(config)
                yield
            except BaseException:
                self._roll_back_brokers(new_kinds)
                raise
        # The coordinators change last, so that a failed reload has no effect on the heartbeats.
        self._config = config
        for kind in new_kinds:
            self._new_jobs.put_nowait(self._coordinators[kind].run)
        members = [subscription for subscription in config.subscriptions if subscription.group_rate]
        groups = {member.rate_limit_group: describe_group(member) for member in members}.values()
        for group in groups:
            if group_replica := self._groups.get((self._coordinators[group.broker], group.name)):
                group_replica.reconfigure(group)
        for broker_kind, coordinator in self._coordinators.items():
            coordinator.reconfigure(
                subscription
                for subscription in (*config.subscriptions, *groups)
                if subscription.broker == broker_kind
            )

    def create_worker(self, subscription: SubscriptionConfig, stats: DeliveryStats) -> Worker:
        """Return a worker that owns nothing until it runs, and so can be discarded."""
        broker, coordinator = self.brokers[subscription.broker], self._coordinators[subscription.broker]
        consumer = broker.create_consumer(subscription)
        rate_limiter = RateLimiter(subscription.rate_limit, subscription.burst, self._get_group(subscription))
        rate_state_store = broker.create_rate_state_store(subscription)
        replica = CoordinatedReplica(subscription, rate_limiter, coordinator, rate_state_store)
        logger = ConnectionLogger(subscription, self._broker_loggers[subscription.broker])
        handler = self._handler_factory.create_handler(subscription, broker)
        worker = Worker(subscription, consumer, handler, rate_limiter, replica, stats, logger)
        self._handlers[worker] = handler
        return worker

    async def run_coordinators(self) -> None:
        """Coordinate every broker and rate limit group, also those that a reload adds, until cancelled."""
        async with asyncio.TaskGroup() as task_group:
            while True:
                run_job = await self._new_jobs.get()
                task_group.create_task(run_job(), name="heartbeats")

    async def announce_shutdown(self) -> None:
        await gather_or_cancel(coordinator.announce_shutdown() for coordinator in self._coordinators.values())

    async def close_unused_resources(self, workers_in_use: Iterable[Worker]) -> None:
        """Close the token caches and brokers that a reload has retired, except those of `workers_in_use`."""
        await self._handler_factory.close_unused_token_caches(
            self._handlers[worker] for worker in workers_in_use
        )
        unused_brokers = set(self._retired_brokers)
        await close_all(unused_brokers)
        self._retired_brokers -= unused_brokers

    async def aclose(self) -> None:
        await close_all([self._handler_factory, *self.brokers.values(), *self._retired_brokers])

    def _get_group(self, subscription: SubscriptionConfig) -> RateLimitGroup | None:
        if subscription.group_rate is None:
            return None
        kind, description = subscription.broker, describe_group(subscription)
        key = self._coordinators[kind], description.name
        if key not in self._groups:
            self._groups[key] = GroupReplica(description, self.brokers[kind], self._coordinators[kind])
            self._new_jobs.put_nowait(self._groups[key].run)
        return self._groups[key].group

    def _add_broker(self, kind: str, config: ForwarderConfig) -> None:
        self.brokers[kind] = create_broker(kind, config)
        self._broker_loggers[kind] = BrokerLogger(kind)
        self._coordinators[kind] = ReplicaCoordinator(kind, self.brokers[kind])

    def _roll_back_brokers(self, new_kinds: Iterable[str]) -> None:
        # A new broker that stayed would impose the rejected connection settings on the next reload.
        for kind in self.brokers.keys() & new_kinds:
            self._retired_brokers.add(self.brokers.pop(kind))
            del self._broker_loggers[kind], self._coordinators[kind]
        if self._config is not None:
            for kind in {subscription.broker for subscription in self._config.subscriptions}:
                self.brokers[kind].reconfigure(self._config)
