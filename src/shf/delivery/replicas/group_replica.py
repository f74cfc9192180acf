"""Shares a rate limit group between processes, and keeps its state across restarts."""

import asyncio
from time import monotonic

from shf.brokers.base import Broker
from shf.config import SubscriptionConfig
from shf.core.concurrency import race
from shf.delivery.rate_limit_group import RateLimitGroup
from shf.delivery.rate_limiter import RateLimiter
from shf.delivery.replicas.coordinator import ReplicaCoordinator
from shf.delivery.replicas.replica import CoordinatedReplica

MIN_IDLE_TIME = 1.0
IDLE_INTERVAL_COUNT = 2
"""A process that rejoins sends at once, so it must have left at least that one permit unused."""


def describe_group(member: SubscriptionConfig) -> SubscriptionConfig:
    """Return the subscription that stands for the group of `member` in heartbeats and in stored state."""
    return SubscriptionConfig.model_construct(
        name=f"group:{member.rate_limit_group}",
        subjects=member.subjects,
        stream=member.stream,
        broker=member.broker,
        durable_name="",
        queue_group="",
        rate_limit=member.group_rate,
    )


class GroupReplica:
    """A process takes a share only while a member has messages, so that the busy ones get all of the rate."""

    def __init__(
        self, subscription: SubscriptionConfig, broker: Broker, coordinator: ReplicaCoordinator
    ) -> None:
        """`subscription` is from `describe_group`."""
        assert subscription.rate_limit is not None
        self.group = RateLimitGroup(subscription.rate_limit)
        self._subscription = subscription
        self._broker = broker
        self._coordinator = coordinator
        self._demanded = asyncio.Event()
        self._reconfigured = asyncio.Event()
        self.group.on_demand = self._demanded.set

    def reconfigure(self, subscription: SubscriptionConfig) -> None:
        if subscription != self._subscription:
            self._subscription = subscription
            self._reconfigured.set()

    async def run(self) -> None:
        """Run until cancelled."""
        while True:
            await self._demanded.wait()
            if self._reconfigured.is_set():
                self._reconfigured.clear()
                self._replace_limiter()
            store = self._broker.create_rate_state_store(self._subscription)
            replica = CoordinatedReplica(self._subscription, self.group.limiter, self._coordinator, store)
            await race(
                [
                    replica.run(lambda: True, on_command=lambda *_: None),
                    self._issue_permits(replica),
                    self._reconfigured.wait(),
                ]
            )
            self._demanded.clear()
            self.group.on_demand = self._demanded.set

    def _replace_limiter(self) -> None:
        previous, limiter = self.group.limiter, RateLimiter(self._subscription.rate_limit, burst=1)
        limiter.block_until(min(previous.next_permit_time, monotonic() + limiter.interval))
        self.group.limiter = limiter

    async def _issue_permits(self, replica: CoordinatedReplica) -> None:
        """Return once the members are idle."""
        await replica.wait_until_active()
        group = self.group
        group.on_demand = None
        while True:
            idle_time = max(MIN_IDLE_TIME, IDLE_INTERVAL_COUNT * group.limiter.interval)
            if (delay := group.demanded_until + idle_time - monotonic()) <= 0:
                return
            await asyncio.sleep(delay)
