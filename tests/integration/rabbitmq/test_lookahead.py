"""The prefetch follows a caller that holds many messages, as it does while its circuit breaker is open."""

import asyncio
from time import monotonic

import pytest

from shf.brokers.errors import BrokerError
from shf.brokers.rabbitmq import receiver, republisher
from shf.brokers.rabbitmq.publisher import Publisher
from tests.harness import generate_payloads, wait_until
from tests.harness.consumers import fetch_exactly, run_consumer


async def fetch_geometrically(consumer, total_count):
    messages, count = [], 32
    while len(messages) < total_count:
        messages += await fetch_exactly(consumer, min(count, total_count - len(messages)))
        count *= 2
    return messages


async def wait_until_async(condition):
    await asyncio.to_thread(wait_until, condition)


def test_lookahead_follows_demand_under_rate_limit_and_shrinks_afterwards(run_scenario, broker):
    async def scenario(client, subscription):
        await asyncio.to_thread(broker.publish_many, subscription.subject, generate_payloads(5000))
        async with run_consumer(client, subscription) as consumer:
            held = await fetch_geometrically(consumer, 3000)
            await wait_until_async(lambda: consumer._receiver._consumer_tag is None)
            assert consumer.prefetched_count <= 2 * subscription.concurrency

            # New messages flow on a channel whose acks need not scan the held ones.
            for _ in range(10):
                for message in await fetch_exactly(consumer, 10):
                    consumer.ack(message)
            assert len(message.channel.unacked) < 2 * receiver.CHANNEL_ROTATION_THRESHOLD

            for message in held:
                consumer.ack(message)
            await wait_until_async(lambda: len(consumer._receiver.channels) == 1)
            assert consumer.prefetched_count < 200
        await wait_until_async(lambda: broker.count_ready(subscription.subject) == 1900)

    run_scenario(scenario, **{"rate-limit": "10/1s"})


def test_held_messages_that_nearly_fill_the_prefetch_do_not_reduce_concurrency(run_scenario, broker):
    async def scenario(client, subscription):
        await asyncio.to_thread(broker.publish_many, subscription.subject, generate_payloads(300))
        async with run_consumer(client, subscription) as consumer:
            *_, last = await fetch_exactly(consumer, 16)
            batch = [last]
            for _ in range(20):
                for message in batch:
                    consumer.ack(message)
                batch = await consumer.fetch(16)
                await asyncio.sleep(0.05)  # the endpoint's latency
                if len(batch) + consumer.prefetched_count >= 16:
                    return
            pytest.fail("the 15 held messages still occupy the prefetch")

    run_scenario(scenario, concurrency=16, **{"rate-limit": "none"})


def test_stop_returns_held_messages_of_every_channel(run_scenario, broker):
    async def scenario(client, subscription):
        await asyncio.to_thread(broker.publish_many, subscription.subject, generate_payloads(2000))
        async with run_consumer(client, subscription) as consumer:
            for message in await fetch_geometrically(consumer, 2000):
                consumer.requeue(message)
            started_at = monotonic()
            await consumer.stop_fetching()
            await consumer.flush()
            assert monotonic() - started_at < 3
            await wait_until_async(lambda: broker.count_ready(subscription.subject) == 2000)

    run_scenario(scenario)


def test_failure_of_one_channel_ends_all_and_held_messages_are_not_duplicated(run_scenario, broker):
    async def scenario(client, subscription):
        await asyncio.to_thread(broker.publish_many, subscription.subject, generate_payloads(1000))
        consumer = client.create_consumer(subscription)
        await consumer.connect()
        held = await fetch_geometrically(consumer, 1000)
        assert held[0].channel is not held[-1].channel

        await held[0].channel.channel.close()
        with pytest.raises(BrokerError):
            await consumer.run()
        await consumer.connect()
        await client.publish(subscription, None, (), [b"new"])

        (message,) = await fetch_exactly(consumer, 1)
        assert message.payload == b"new"
        for held_message in [*held, message]:
            consumer.ack(held_message)
        await consumer.flush()
        await wait_until_async(lambda: broker.count_unfinished(subscription.subject) == 0)

    run_scenario(scenario)


def test_fetch_waits_while_republishing_lags(run_scenario, broker, monkeypatch):
    monkeypatch.setattr(republisher, "MAX_PENDING_BYTES", 2**20)
    publish = Publisher.publish

    async def scenario(client, subscription):
        can_publish = asyncio.Event()

        async def publish_when_allowed(*arguments):
            await can_publish.wait()
            await publish(*arguments)

        monkeypatch.setattr(Publisher, "publish", publish_when_allowed)
        await asyncio.to_thread(broker.publish_many, subscription.subject, [bytes(2**18)] * 8)
        async with run_consumer(client, subscription) as consumer:
            for message in await fetch_exactly(consumer, 4):
                consumer.nack(message, 60)
            fetch_task = asyncio.create_task(consumer.fetch(4))
            await wait_until_async(lambda: consumer.prefetched_count == 4)
            assert not fetch_task.done()

            can_publish.set()
            assert len(await fetch_task) == 4

    run_scenario(scenario, concurrency=16, **{"rate-limit": "none"})
