"""Leader election, which gives an ordered subscription one active process."""

import asyncio
import math
from collections.abc import Callable
from typing import Any

import structlog

from shf.brokers.base import SupportsLeaderElection
from shf.brokers.errors import BrokerError
from shf.config import SubscriptionConfig
from shf.core.clock import Clock
from shf.core.models import Message
from shf.core.states import Blocker, WorkerState
from shf.delivery.rate_limiter import RateLimiter

RENEWALS_PER_LEASE = 4
POLLS_PER_LEASE = 20
MAX_POLL_INTERVAL = 0.5
LEASE_SAFETY_FACTOR = 0.9
"""Fraction of the lease during which the leader sends. The margin allows for clock drift between hosts."""

_FOLLOWER_REASON = "another process has the leader lease, or had it less than one lease ago"


class LeaderElector:
    """`rate_limiter` issues permits only while the lease is valid. `on_loss` must drop every message."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        consumer: SupportsLeaderElection[Any],
        rate_limiter: RateLimiter,
        clock: Clock,
        on_loss: Callable[[], None],
    ) -> None:
        self._consumer = consumer
        self._lease = subscription.lease
        self._rate_limiter = rate_limiter
        self._clock = clock
        self._on_loss = on_loss
        self._log = structlog.get_logger(subscription=subscription.name)
        self._confirmed = asyncio.Event()
        # Without it, a renewal that is in progress could undo `resign`.
        self._lock = asyncio.Lock()
        self._is_campaigning = True
        self._is_standby_logged = False
        self._is_recovering = False
        self._is_leader = False

    async def run(self) -> None:
        """Campaign for and renew the lease. Raise BrokerError, discarding fetched messages, if it is lost."""
        poll_interval = min(MAX_POLL_INTERVAL, self._lease / POLLS_PER_LEASE)
        try:
            while True:
                async with self._lock:
                    if self._is_leader or self._is_campaigning:
                        await self._acquire_lease()
                await asyncio.sleep(self._lease / RENEWALS_PER_LEASE if self._is_leader else poll_interval)
        finally:
            self._confirmed.clear()

    async def recover_pending(self) -> list[Message]:
        """Wait for the lease, and return the first unacked messages.

        Call it after every connect, since a message may have been lost on its way from the broker.
        """
        await self._confirmed.wait()
        self._is_recovering = True
        try:
            return await self._consumer.recover_pending()
        finally:
            self._is_recovering = False

    def stop_campaigning(self) -> None:
        self._is_campaigning = False

    async def resign(self) -> None:
        """Release the lease, so that a follower need not wait for it to expire. Raises BrokerError."""
        async with self._lock:
            if self._is_leader:
                self._is_leader = False
                await self._consumer.release_leadership()

    def get_blocker(self) -> Blocker | None:
        if not self._is_leader:
            return Blocker(WorkerState.STANDBY, _FOLLOWER_REASON)
        if self._is_recovering:
            reason = "waiting for the broker to redeliver unacked messages, which are sent first"
            return Blocker(WorkerState.TAKING_OVER, reason)
        return None

    async def _acquire_lease(self) -> None:
        requested_at = self._clock.monotonic()
        was_leader, self._is_leader = self._is_leader, await self._consumer.acquire_leadership()
        if self._is_leader:
            self._rate_limiter.set_lease_deadline(requested_at + self._lease * LEASE_SAFETY_FACTOR)
            self._confirmed.set()
            if not was_leader:
                self._log.info("took the turn")
        elif was_leader:
            self._rate_limiter.set_lease_deadline(-math.inf)
            self._on_loss()
            self._consumer.discard_pending()
            self._log.warning("lost the turn", effect="this process becomes a follower")
            raise BrokerError("another process has the leader lease")
        elif not self._is_standby_logged:
            self._is_standby_logged = True
            self._log.info("standby", cause=_FOLLOWER_REASON)
