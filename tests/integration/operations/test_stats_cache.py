"""Concurrent callers share one refresh of the brokers' statistics."""

import asyncio
from types import SimpleNamespace

from shf.admin.stats_cache import BrokerStatsCache
from shf.admin.status import STATS_BATCH_SIZE
from shf.brokers.errors import BrokerConnectionError, NonRetryableBrokerError


def count_broker_requests(error, subscription_count, scrape_count):
    requested_names = []

    async def get_stats(subscription):
        requested_names.append(subscription.name)
        await asyncio.sleep(0)
        raise error

    subscriptions = [SimpleNamespace(name=str(index), broker="nats") for index in range(subscription_count)]
    daemon = SimpleNamespace(
        config=SimpleNamespace(subscriptions=subscriptions),
        brokers={"nats": SimpleNamespace(get_stats=get_stats)},
    )

    async def run_scrapes():
        cache = BrokerStatsCache(daemon)
        async with asyncio.TaskGroup() as task_group:
            cache_task = task_group.create_task(cache.run())
            await asyncio.gather(*(cache.get_stats() for _ in range(scrape_count)))
            assert len(await cache.get_stats()) == subscription_count
            cache_task.cancel()

    asyncio.run(run_scrapes())
    return len(requested_names)


def test_concurrent_scrapes_share_one_refresh():
    error = NonRetryableBrokerError("permission denied")
    assert count_broker_requests(error, subscription_count=1000, scrape_count=20) == 1000


def test_unreachable_broker_is_skipped_after_first_batch():
    error = BrokerConnectionError("connection refused")
    assert count_broker_requests(error, subscription_count=1000, scrape_count=1) == STATS_BATCH_SIZE
