"""Broker behavior that is tested in process: it needs no daemon, or a shortened timeout."""

import asyncio
import gc

import aiormq
import pytest

from shf.brokers.base import SupportsSeek
from shf.brokers.errors import BrokerError, MessageTooLargeError
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.queue_index import QueueIndex
from shf.brokers.rabbitmq.topology import get_auxiliary_queue_name
from shf.core.concurrency import race
from tests.harness import generate_payloads, wait_until
from tests.harness.consumers import fetch_exactly


def test_oversized_message_is_rejected_with_size_limit_and_next_message_is_stored(run_scenario, broker):
    async def scenario(client, subscription):
        with pytest.raises(MessageTooLargeError, match=f"max_message_size of {broker.max_payload}"):
            await client.publish(subscription, None, (), [bytes(broker.max_payload + 1)])
        await client.publish(subscription, None, (), [b"small"])
        assert not isinstance(client, SupportsSeek)
        return subscription.subject

    queue = run_scenario(scenario)

    wait_until(lambda: broker.count_unfinished(queue) == 1)


def test_heartbeat_reaches_other_subscriber(run_scenario):
    async def scenario(client, _):
        received = [asyncio.Queue(), asyncio.Queue()]
        outgoing = [asyncio.Queue(), asyncio.Queue()]
        heartbeats = []

        async def send_heartbeats():
            outgoing[1].put_nowait(b"listening")
            await received[1].get()
            outgoing[0].put_nowait(b"hello")
            heartbeats.append(await received[1].get())

        subscribers = [
            client.exchange_heartbeats(outgoing_queue, received_queue.put_nowait)
            for outgoing_queue, received_queue in zip(outgoing, received, strict=True)
        ]
        await race([send_heartbeats(), *subscribers])
        return heartbeats

    assert run_scenario(scenario) == [b"hello"]


def test_long_unacked_message_is_requeued_before_consumer_timeout(run_scenario, broker, monkeypatch):
    monkeypatch.setattr("shf.brokers.rabbitmq.consumer.UNACKED_AGE_CHECK_INTERVAL", 0.05)

    async def scenario(client, subscription):
        await client.publish(subscription, None, (), generate_payloads(2))
        consumer = client.create_consumer(subscription)
        await consumer.connect()
        (in_flight,), (unsent,) = await consumer.fetch(1), await consumer.fetch(1)
        with pytest.raises(BrokerError, match="consumer timeout"):
            await consumer.run()
        consumer.requeue(unsent)
        await consumer.connect()
        (redelivery,) = await consumer.fetch(2)
        assert redelivery is not unsent
        assert (redelivery.idempotency_key, redelivery.attempt) == (unsent.idempotency_key, 1)
        consumer.ack(in_flight)
        consumer.ack(redelivery)
        await consumer.flush()
        await asyncio.to_thread(wait_until, lambda: broker.count_unfinished(subscription.subject) == 0)

    run_scenario(scenario)


def test_publish_waits_until_queue_declared_by_other_client_is_on_disk(run_scenario, broker):
    (queue_names_path,) = broker.server.directory.rglob("quorum/*/names.dets")

    async def scenario(client, subscription):
        await client.publish(subscription, None, (), [b"order"])
        return subscription.subject

    assert run_scenario(scenario).encode() in queue_names_path.read_bytes()


async def schedule_retries(delays, client, subscription):
    await client.publish(subscription, None, (), generate_payloads(len(delays)))
    consumer = client.create_consumer(subscription)
    await consumer.connect()
    for delay in delays:
        (message,) = await consumer.fetch(1)
        consumer.nack(message, delay)
    await consumer.flush()
    await consumer._tasks.wait()  # for the index entries that `connect` adds in the background


def test_concurrent_index_readers_all_count_every_retry(run_scenario):
    async def scenario(client, subscription):
        await schedule_retries([100, 1000, 10_000], client, subscription)
        return await asyncio.gather(*[client.validate(subscription) for _ in range(6)])

    assert [info.backlog.unacked_count for info in run_scenario(scenario)] == [3] * 6


def test_stalled_index_reader_hides_only_its_unacked_entries(run_scenario, broker):
    async def scenario(client, subscription):
        await schedule_retries([100, 1000, 10_000], client, subscription)
        async with aiormq.connect(broker.url) as stalled_connection:
            channel = await stalled_connection.channel()
            index_queue = get_auxiliary_queue_name(subscription.subject, "delays")
            while not (await channel.basic_get(index_queue)).body.isdigit():
                pass  # Hold entries up to the first delay tier.
            return await client.validate(subscription)

    assert run_scenario(scenario).backlog.unacked_count == 2


def test_index_entry_read_before_its_confirm_does_not_hide_later_entry(run_scenario, monkeypatch):
    async def scenario(client, subscription):
        index, other_index = (QueueIndex(subscription.subject, client._topology) for _ in range(2))
        publisher = Publisher(client._publish_connection)
        publish = Publisher.publish

        async def publish_and_refresh(*arguments):
            await publish(*arguments)
            await index.refresh()

        with monkeypatch.context() as patch:
            patch.setattr(Publisher, "publish", publish_and_refresh)
            await index.add_tier(10, publisher)
        await other_index.add_tier(15, publisher)
        await index.refresh()
        return index.tiers_ms

    assert run_scenario(scenario) == {10, 15}


@pytest.mark.parametrize("action", ["call", "close"])
def test_call_that_fails_while_caller_is_canceled_logs_no_traceback(
    run_scenario, caplog, monkeypatch, action
):
    async def scenario(client, _):
        async def cancel_caller_and_raise():
            caller.cancel()
            raise aiormq.ChannelInvalidStateError

        channel = await client._consume_connection.open_channel()
        with monkeypatch.context() as patch:
            patch.setattr(channel.raw, "close", cancel_caller_and_raise)
            caller = asyncio.create_task(
                channel.call(cancel_caller_and_raise()) if action == "call" else channel.close()
            )
            await asyncio.wait([caller])
        return caller.cancelled()

    assert run_scenario(scenario)
    gc.collect()
    assert "never retrieved" not in caplog.text


def test_harness_restarts_stopped_dead_letter_supervisor(run_scenario, broker):
    async def scenario(client, subscription):
        await schedule_retries([100], client, subscription)
        return await client.validate(subscription)

    broker.server.evaluate("gen_server:stop(rabbit_fifo_dlx_sup, shutdown, 5000)")

    broker.delete_stale_state()

    assert run_scenario(scenario).backlog.unacked_count == 1


def test_aclose_requeues_unacked_messages_and_leaves_no_task(run_scenario, broker):
    async def scenario(client, subscription):
        await client.publish(subscription, None, (), generate_payloads(3))
        async with client.create_consumer(subscription) as consumer:
            await consumer.connect()
            acked, nacked, _ = await fetch_exactly(consumer, 3)
            consumer.ack(acked)
            await consumer.flush()
            consumer.nack(nacked, 60)  # Its publish is still pending at `aclose`.
        await consumer.aclose()
        await asyncio.to_thread(wait_until, lambda: broker.count_ready(subscription.subject) == 2)

        await client.aclose()
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert run_scenario(scenario) == set()
