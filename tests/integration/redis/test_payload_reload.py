"""Unloading and reloading the payloads of pending messages."""

from structlog.testing import capture_logs

from shf.brokers.base import SupportsPayloadReload
from tests.harness import generate_payloads
from tests.harness.consumers import fetch_exactly, run_consumer


async def test_reload_restores_source_entry_and_retry(system, open_broker):
    system.broker.publish_many(system.subject, [b"retry", b"original"], {"tenant": "a"})
    async with open_broker() as (broker, subscription), run_consumer(broker, subscription) as consumer:
        assert isinstance(consumer, SupportsPayloadReload)
        failed, original = await fetch_exactly(consumer, 2)
        consumer.nack(failed, 0)
        (retry,) = await fetch_exactly(consumer, 1)

        for message, payload in (original, b"original"), (retry, b"retry"):
            message.attempt = 5
            assert consumer.unload_payload(message)
            assert (message.payload, message.headers, message.is_unloaded) == (b"", (), True)
            consumer.requeue(message)
            assert await consumer.fetch(1) == [message]
            assert await consumer.reload_payload(message)
            assert (message.payload, message.headers) == (payload, [("tenant", "a")])
            assert (message.attempt, message.is_unloaded) == (5, False)
            consumer.ack(message)

    assert system.unfinished_count == 0


async def test_reload_of_trimmed_entry_logs_one_loss_and_releases_it(system, open_broker):
    system.publish([b"order"])
    with capture_logs() as logs:
        async with open_broker() as (broker, subscription), run_consumer(broker, subscription) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
            consumer.unload_payload(message)
            system.broker.client.xtrim(system.subject, 0, approximate=False)

            assert not await consumer.reload_payload(message)
            await consumer.flush()
            assert (await consumer.get_backlog()).total_count == 0

    assert [(log["event"], log["count"]) for log in logs] == [("entries lost", 1)]
    assert (
        system.broker.client.hget(system.broker.get_internal_key(system.subject, "state"), "trimmed") == b"1"
    )


async def test_reload_rejects_another_message_with_the_same_id(system, open_broker):
    client = system.broker.client
    client.xadd(system.subject, {"data": "old"}, id="1-1")
    async with open_broker() as (broker, subscription):
        async with run_consumer(broker, subscription, should_stop=False) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
        consumer.unload_payload(message)
        client.flushall()
        client.xadd(system.subject, {"data": "new"}, id="1-1")
        await consumer.connect()

        assert not await consumer.reload_payload(message)
        assert consumer.lost_count == 1


async def test_stop_returns_unloaded_messages_and_retries_in_batches(system, open_broker):
    payloads = system.publish(generate_payloads(5000))
    async with open_broker(lease="10m") as (broker, subscription):
        async with run_consumer(broker, subscription) as consumer:
            messages = await fetch_exactly(consumer, len(payloads))
            system.broker.client.config_resetstat()
            for message in messages[:4000]:
                consumer.unload_payload(message)
                consumer.requeue(message)
            for message in messages[4000:]:
                consumer.nack(message, 0)
        assert system.broker.client.info("commandstats")["cmdstat_evalsha"]["calls"] < 20

        async with run_consumer(broker, subscription) as consumer:
            messages = await fetch_exactly(consumer, len(payloads))

    assert sorted(message.payload for message in messages) == sorted(payloads)
    assert {message.attempt for message in messages} == {1}
