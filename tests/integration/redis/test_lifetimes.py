"""No task, timer or connection outlives `aclose`."""

import asyncio

import pytest

from shf.brokers.errors import BrokerConnectionError
from tests.harness import wait_until
from tests.harness.consumers import fetch_exactly, run_consumer


def count_shf_connections(system):
    return len(system.broker.client.client_list()) - 1  # without the test's client


def has_blocked_client(system):
    return system.broker.client.info("clients")["blocked_clients"] > 0


async def test_broker_aclose_ends_all_tasks_and_connections(system, open_broker):
    async with open_broker() as (broker, subscription):
        async with run_consumer(broker, subscription) as consumer:
            fetch_task = asyncio.create_task(consumer.fetch(1))
            await asyncio.to_thread(wait_until, lambda: has_blocked_client(system))
            fetch_task.cancel()
        await consumer.aclose()

        await broker.aclose()

        assert asyncio.all_tasks() == {asyncio.current_task()}
        wait_until(lambda: count_shf_connections(system) == 0)
        with pytest.raises(BrokerConnectionError, match="closed"):
            await broker.validate(subscription)


async def test_broker_aclose_fails_connect_in_progress(system, open_broker):
    async with open_broker() as (broker, subscription):
        validate_task = asyncio.create_task(broker.validate(subscription))
        await asyncio.sleep(0)

        await broker.aclose()

        with pytest.raises(BrokerConnectionError, match="closed"):
            await validate_task
        assert asyncio.all_tasks() == {asyncio.current_task()}
        wait_until(lambda: count_shf_connections(system) == 0)


async def test_consumer_aclose_cancels_timer_of_in_memory_retry(system, open_broker):
    max_value_bytes, retry_delay = 2**20, 0.05
    system.broker.client.config_set("proto-max-bulk-len", max_value_bytes)
    async with open_broker() as (broker, subscription), run_consumer(broker, subscription) as consumer:
        await broker.publish(subscription, None, [], [bytes(max_value_bytes)])
        (message,) = await fetch_exactly(consumer, 1)
        consumer.nack(message, retry_delay)

        await consumer.aclose()

        await asyncio.sleep(2 * retry_delay)
        assert consumer.prefetched_count == 0
