"""Caches the brokers' statistics, so that the load on a broker does not grow with the number of clients."""

import asyncio
from collections.abc import Sequence
from time import monotonic

import structlog

from shf.admin.runtime import DaemonRuntime
from shf.admin.status import fetch_broker_stats
from shf.brokers.base import BrokerStats
from shf.brokers.errors import BrokerError
from shf.config import SubscriptionConfig
from shf.core.concurrency import wait_for_event

MIN_CACHE_TTL = 0.5
CACHE_TTL_PER_SUBSCRIPTION = 0.03
REFRESH_TIMEOUT = 2.0


class BrokerStatsCache:
    """Refreshes only on demand. Concurrent callers share one refresh, which `run` performs."""

    def __init__(self, daemon: DaemonRuntime) -> None:
        self._daemon = daemon
        self._stats_by_name: dict[str, BrokerStats | BrokerError] = {}
        self._expires_at = 0.0
        self._refresh_needed = asyncio.Event()
        self._refresh_finished = asyncio.Event()

    async def get_stats(self) -> dict[str, BrokerStats | BrokerError]:
        """Return the statistics by subscription name: stale ones, if a refresh exceeds REFRESH_TIMEOUT."""
        if monotonic() > self._expires_at:
            self._refresh_finished.clear()
            self._refresh_needed.set()
            await wait_for_event(REFRESH_TIMEOUT, self._refresh_finished)
        return self._stats_by_name

    async def run(self) -> None:
        while True:
            await self._refresh_needed.wait()
            subscriptions = self._daemon.config.subscriptions
            try:
                await self._refresh_stats(subscriptions)
            except Exception:  # A monitoring failure must not stop the daemon.
                structlog.get_logger().exception("broker statistics not fetched")
                self._stats_by_name = {}
            ttl = max(MIN_CACHE_TTL, CACHE_TTL_PER_SUBSCRIPTION * len(subscriptions))
            self._expires_at = monotonic() + ttl
            self._refresh_needed.clear()
            self._refresh_finished.set()

    async def _refresh_stats(self, subscriptions: Sequence[SubscriptionConfig]) -> None:
        async for subscription, stats_or_error in fetch_broker_stats(self._daemon.brokers, subscriptions):
            self._stats_by_name[subscription.name] = stats_or_error
        # Evicts the subscriptions that a reload has removed.
        self._stats_by_name = {
            subscription.name: self._stats_by_name[subscription.name] for subscription in subscriptions
        }
