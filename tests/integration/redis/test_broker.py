"""Behavior that only the broker's interface exposes, not the commands."""

import asyncio
import random
from datetime import UTC, datetime

import pytest
from redis.crc import key_slot

from shf.brokers.base import Position, SeekPlan
from shf.brokers.errors import BrokerError, MessageTooLargeError, NonRetryableBrokerError
from shf.brokers.redis.consumer import MAX_FETCH_BYTES
from shf.brokers.redis.keys import get_hash_tag
from shf.core.concurrency import gather_or_cancel
from tests.harness import Proxy, generate_payloads, wait_until
from tests.harness.consumers import fetch_exactly, run_consumer


def test_internal_keys_share_cluster_slot_of_any_stream_key():
    random_generator = random.Random(1)
    for key in {
        bytes(random_generator.choices(b"{}ab", k=random_generator.randint(1, 6))) for _ in range(100)
    }:
        assert key_slot(b"shf:{%b}:storage-id:dead" % get_hash_tag(key)) == key_slot(key), key


async def test_fetch_is_limited_by_bytes_when_payloads_grow_and_counts_no_attempt(system, open_broker):
    large_payload_bytes = 2**20
    payloads = system.publish(
        generate_payloads(40)
        + [payload.ljust(large_payload_bytes) for payload in generate_payloads(20, "wide")]
    )
    async with open_broker() as (broker, subscription), run_consumer(broker, subscription) as consumer:
        batches = []
        while sum(map(len, batches)) < len(payloads):
            batches.append(await consumer.fetch(1000))

    assert (
        max(sum(len(message.payload) for message in batch) for batch in batches)
        <= MAX_FETCH_BYTES + large_payload_bytes
    )
    assert [(message.payload, message.attempt) for batch in batches for message in batch] == [
        (payload, 1) for payload in payloads
    ]


async def test_released_message_counts_no_attempt(system, open_broker):
    system.publish([b"order"])
    attempts = []
    async with open_broker(lease="10m") as (broker, subscription):
        for should_fail in False, True, False, False:
            async with run_consumer(broker, subscription) as consumer:
                (message,) = await fetch_exactly(consumer, 1)
                attempts.append(message.attempt)
                message.attempt += should_fail
                consumer.nack(message, 0) if should_fail else consumer.requeue(message)

    assert attempts == [1, 1, 2, 2]


async def test_entries_of_lost_response_are_redelivered_once_without_delay(
    system, open_broker, enter_context
):
    proxy = enter_context(Proxy(system.broker.port))
    system.forwarder = system.broker.build_config([proxy.port])
    payloads = system.publish(generate_payloads(6))
    async with open_broker(lease="10m") as (broker, subscription):
        consumer = broker.create_consumer(subscription)
        await consumer.connect()
        run_task = asyncio.create_task(consumer.run())
        messages_before = await fetch_exactly(consumer, 2)
        # Simulate a read whose response was lost.
        client, (group,) = system.broker.client, system.broker.list_groups(system.subject)
        (consumer_info,) = client.xinfo_consumers(system.subject, group)
        client.xreadgroup(group, consumer_info["name"], {system.subject: ">"}, count=2)
        proxy.drop_connections()
        consumer.ack(messages_before[0])
        with pytest.raises(BrokerError):
            await run_task

        await consumer.connect()
        run_task = asyncio.create_task(consumer.run())
        messages_after = await consumer.fetch(100)
        await consumer.flush()
        run_task.cancel()

    assert [(message.payload, message.attempt) for message in messages_after] == [
        (payload, 1) for payload in payloads[2:]
    ]
    assert system.unfinished_count == 5


async def test_idle_subscriptions_share_few_connections_and_all_receive_new_entries(system, open_broker):
    async def publish_and_fetch(broker, subscription):
        async with run_consumer(broker, subscription) as consumer:
            fetch_task = asyncio.create_task(consumer.fetch(1))
            await asyncio.sleep(random.random() / 2)  # so that they start waiting at different times
            await broker.publish(subscription, None, [], [subscription.subject.encode()])
            return [message.payload.decode() for message in await fetch_task]

    async with open_broker() as (broker, template):
        subscriptions = [template.model_copy(update={"subjects": (f"s{number}",)}) for number in range(300)]
        received = await gather_or_cancel(
            publish_and_fetch(broker, subscription) for subscription in subscriptions
        )
        assert len(system.broker.client.client_list()) <= 11

    assert received == [[subscription.subject] for subscription in subscriptions]


async def test_seek_reports_redelivery_and_skip_counts_and_updates_oldest_timestamp(system, open_broker):
    for second in range(1, 7):
        system.broker.client.xadd(system.subject, {"data": second}, id=f"{second}000-0")
    plans = []
    async with open_broker() as (broker, subscription):
        async with run_consumer(broker, subscription) as consumer:
            one, two, three, four = await fetch_exactly(consumer, 4)
            consumer.ack(one), consumer.nack(two, 3600), consumer.ack(three), consumer.requeue(four)
            with pytest.raises(NonRetryableBrokerError, match="is connected"):
                await broker.seek(subscription, "first", plans.append)
        assert (await broker.get_stats(subscription)).oldest_timestamp == 2 * 10**9

        await broker.seek(subscription, Position("3000-0"), plans.append)
        assert (await broker.get_stats(subscription)).oldest_timestamp == 3 * 10**9
        await broker.seek(subscription, "last", plans.append)
        assert (await broker.get_stats(subscription)).oldest_timestamp is None
        await broker.seek(subscription, "first", plans.append)
        await broker.seek(subscription, datetime.fromtimestamp(5, UTC), plans.append)
        with pytest.raises(NonRetryableBrokerError, match="entry ID"):
            await broker.seek(subscription, Position("next"), plans.append)

        assert plans == [SeekPlan(1, 1), SeekPlan(0, 4), SeekPlan(6, 0), SeekPlan(0, 4)]
        async with run_consumer(broker, subscription) as consumer:
            assert [message.payload for message in await consumer.fetch(10)] == [b"5", b"6"]
            assert consumer.lost_count == 0


async def test_orphaned_consumers_include_only_groups_created_by_shf(system, open_broker):
    async with open_broker(name="old") as (broker, old_subscription), run_consumer(broker, old_subscription):
        pass
    system.broker.client.xgroup_create(system.subject, "billing")

    async with open_broker() as (broker, subscription):
        await broker.create_consumer(subscription).connect()
        assert await broker.list_orphaned_consumers() == [
            f"the consumer group shf_{old_subscription.storage_id} on {system.subject}"
        ]


@pytest.mark.parametrize("is_paused", [False, True], ids=["running", "paused"])
async def test_orphaned_consumers_exclude_group_of_live_process_with_other_config(
    system, open_broker, is_paused
):
    daemon = system.start(name="other", durable_name="other", lease="3s", paused=is_paused)

    async with open_broker() as (broker, _):
        assert await broker.list_orphaned_consumers() == []

    daemon.kill()
    wait_until(lambda: "Not used by this config" in system.shf.run("status").output)


async def test_message_that_reuses_id_of_entry_discarded_by_failover_is_delivered(system, open_broker):
    client = system.broker.client
    client.xadd(system.subject, {"data": "replicated"}, id="1-0")
    async with open_broker() as (broker, subscription), run_consumer(broker, subscription) as consumer:
        consumer.ack(*await fetch_exactly(consumer, 1))
        await consumer.flush()
        keys = system.subject, system.broker.get_internal_key(system.subject, "state")
        replica_state = {key: client.dump(key) for key in keys}
        client.xadd(system.subject, {"data": "discarded"}, id="2-0")
        (discarded_message,) = await fetch_exactly(consumer, 1)

        with client.pipeline() as transaction:
            for key, value in replica_state.items():
                transaction.restore(key, 0, value, replace=True)
            transaction.xadd(system.subject, {"data": "new"}, id="2-0").execute()
        messages = await consumer.fetch(1)
        consumer.ack(discarded_message)
        await consumer.flush()

        assert [message.payload for message in messages] == [b"new"]
        assert system.unfinished_count == 1


async def test_heartbeat_is_delivered_to_its_sender(open_broker):
    outgoing, incoming = asyncio.Queue(), asyncio.Queue()
    outgoing.put_nowait(b"\xffalive")
    async with open_broker() as (broker, _):
        exchange_task = asyncio.create_task(broker.exchange_heartbeats(outgoing, incoming.put_nowait))
        assert await incoming.get() == b"\xffalive"
        exchange_task.cancel()
        await asyncio.wait([exchange_task])


async def test_oversized_publish_is_rejected_and_oversized_retry_stays_in_memory(system, open_broker):
    system.broker.client.config_set("proto-max-bulk-len", 2**20)
    async with open_broker() as (broker, subscription), run_consumer(broker, subscription) as consumer:
        with pytest.raises(MessageTooLargeError, match="proto-max-bulk-len"):
            await broker.publish(subscription, None, [], [bytes(2**20 + 1)])
        await broker.publish(subscription, None, [], [bytes(2**20)])

        (message,) = await fetch_exactly(consumer, 1)
        message.attempt += 1
        consumer.nack(message, 0)

        assert [message.attempt for message in await fetch_exactly(consumer, 1)] == [2]


async def test_corrupt_replay_stays_pending_and_does_not_block_delivery(system, open_broker):
    async with open_broker() as (broker, subscription), run_consumer(broker, subscription) as consumer:
        system.broker.client.xadd(
            system.broker.get_internal_key(system.subject, "again"), {"replay": "key", "record": "?"}
        )
        system.publish([b"order"])

        (message,) = await fetch_exactly(consumer, 1)
        consumer.ack(message)
        assert consumer.get_blocker().state == "unreadable records"

    assert (message.payload, system.unfinished_count) == (b"order", 1)
