"""The consumer returns a redelivered message with the `attempt` and `failures` that it was nacked with."""

import asyncio
import base64
import json
import time

import pytest
from structlog.testing import capture_logs

from shf.brokers.nats.session import ConsumerSession
from shf.core.models import DeadLetter
from tests.harness import generate_payloads
from tests.harness.consumers import fetch_exactly
from tests.harness.nats_client import NatsError
from tests.integration.nats.helpers import (
    FAILURES,
    count_attempt_records,
    create_restricted_system,
    find_stream,
    open_client,
    run_consumer,
    stop_consumer,
)

ATTEMPT_SUBJECTS = ["$JS.API.STREAM.*.*.*", "$JS.API.STREAM.CREATE.*", "_SHF.>"]


async def nack_first(system, attempt, delay=0.0, **overrides):
    async with run_consumer(system, **overrides) as consumer:
        (message,) = await fetch_exactly(consumer, 1)
        message.attempt, message.failures = attempt, FAILURES
        consumer.nack(message, delay)
        await stop_consumer(consumer)
    return message


async def peek_first(system, **overrides):
    async with run_consumer(system, **overrides) as consumer:
        (message,) = await fetch_exactly(consumer, 1)
        await stop_consumer(consumer, [message])
    return message


def test_nack_preserves_attempt_and_failures_across_processes_until_ack(system):
    async def run():
        for attempt in (1, 1, 7):
            await nack_first(system, attempt)
            message = await peek_first(system)
            assert (message.attempt, message.failures) == (attempt, FAILURES)
        async with run_consumer(system) as consumer:
            consumer.ack((await fetch_exactly(consumer, 1))[0])
            await consumer.flush()

    system.publish([b"order"])
    asyncio.run(run())

    assert count_attempt_records(system) == 0


def test_record_is_stored_in_documented_format(system):
    system.publish([b"order"])
    message = asyncio.run(nack_first(system, 3, delay=60))

    stream = find_stream(system, "SHF_ATTEMPTS_")
    stored = system.broker.call_api(f"STREAM.MSG.GET.{stream}", seq=1)["message"]
    fields = json.loads(base64.b64decode(stored["data"]))
    storage_id = stream.removeprefix("SHF_ATTEMPTS_")
    assert stored["subject"] == f"_SHF.{storage_id}.attempts.live.1.{message.timestamp}"
    assert fields.pop("failures")["reason"] == "status 503"
    assert fields.pop("next_attempt_at") == pytest.approx(time.time() + 60, abs=30)
    assert fields == {"format": 1, "attempt": 3, "deliveries": 1, "subject": system.subject, "sequence": "1"}


def test_healthy_path_creates_no_attempts_stream(system):
    async def run():
        async with run_consumer(system) as consumer:
            for message in await fetch_exactly(consumer, 3):
                consumer.ack(message)
            await stop_consumer(consumer)

    system.publish(generate_payloads(3))
    asyncio.run(run())

    assert find_stream(system, "SHF_ATTEMPTS_") is None


def test_stop_with_many_unsent_messages_counts_no_attempt(system):
    async def run():
        for _ in range(2):
            async with run_consumer(system) as consumer:
                messages = await fetch_exactly(consumer, 1200)
                assert {(message.attempt, message.failures) for message in messages} == {(1, None)}
                await stop_consumer(consumer, messages)

    system.publish(generate_payloads(1200))
    asyncio.run(run())


def test_repeated_crashes_count_no_attempt(system):
    async def run():
        for _ in range(3):
            async with run_consumer(system, lease="1s") as consumer:
                assert (await fetch_exactly(consumer, 1))[0].attempt == 1

    system.publish([b"order"])
    asyncio.run(run())


def test_retry_of_release_without_records_keeps_delivery_count(system):
    async def run():
        async with run_consumer(system) as consumer:
            for _ in range(2):
                (message,) = await fetch_exactly(consumer, 1)
                message.session.nak(message, 0)
            await stop_consumer(consumer)

    system.publish([b"order"])
    asyncio.run(run())
    stream = system.broker.find_stream(system.subject)
    (info,) = system.broker.list_consumers(stream)
    config = info["config"] | {"description": ""}
    system.broker.call_api(
        f"CONSUMER.DURABLE.CREATE.{stream}.{info['name']}", stream_name=stream, config=config
    )
    system.broker.call_api(f"STREAM.PURGE.{find_stream(system, 'SHF_ATTEMPTS_')}")

    assert [asyncio.run(peek_first(system)).attempt for _ in range(2)] == [3, 3]


def test_nack_after_expired_lease_does_not_overwrite_later_record(system):
    async def run():
        async with run_consumer(system) as stale_consumer:
            (stale_message,) = await fetch_exactly(stale_consumer, 1)
            with system.broker.connect() as client, pytest.raises(NatsError):
                client.request(
                    stale_message.ack_subject, b"-NAK"
                )  # the client rejects the empty confirmation
            await nack_first(system, 5)
            stale_message.attempt = 2
            stale_consumer.nack(stale_message, 0)
            await stop_consumer(stale_consumer)
        assert (await peek_first(system)).attempt == 5

    system.publish([b"order"])
    asyncio.run(run())


def test_replay_preserves_attempt(system):
    async def run():
        async with run_consumer(system) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
            await consumer.dead_letter(message, DeadLetter(message, 1, "status 400", 400, b""))
            await stop_consumer(consumer)
        async with (
            open_client(system) as (broker, subscription),
            broker.open_dead_letters(subscription) as cursor,
        ):
            async for page in cursor:
                await cursor.replay(page)
        await nack_first(system, 4)
        message = await peek_first(system)
        assert (message.payload, message.attempt, message.failures) == (b"order", 4, FAILURES)

    system.publish([b"order"])
    asyncio.run(run())


def test_seek_deletes_records(system):
    async def run():
        await nack_first(system, 4)
        async with open_client(system) as (broker, subscription):
            await broker.seek(subscription, "first", lambda plan: None)
        assert count_attempt_records(system) == 0
        assert (await peek_first(system)).attempt == 1

    system.publish([b"order"])
    asyncio.run(run())


def test_ordered_recovery_returns_saved_attempts_in_stream_order(system):
    overrides = {"ordering": "strict", "lease": "1s"}

    async def run():
        async with run_consumer(system, **overrides) as consumer:
            messages = await fetch_exactly(consumer, 600)
            messages[1].attempt = 3
            consumer.save_attempt(messages[1])
            await consumer.flush()
        async with run_consumer(system, **overrides) as consumer:
            messages = await consumer.recover_pending()
            messages += await fetch_exactly(consumer, 700 - len(messages))
            assert [message.payload for message in messages] == bodies
            assert [message.attempt for message in messages] == [1, 3] + [1] * 698

    bodies = system.publish(generate_payloads(700))
    asyncio.run(run())


@pytest.mark.parametrize("restriction", ["permissions", "max_streams"])
def test_unavailable_records_fall_back_to_cache_then_delivery_count(create_system, restriction):
    async def run():
        async with run_consumer(system) as consumer:
            for _ in range(3):
                (message,) = await fetch_exactly(consumer, 1)
                assert message.attempt == 1
                consumer.nack(message, 0)
            await stop_consumer(consumer)
        assert [entry["event"] for entry in logs] == ["cannot record attempts"]
        assert (await peek_first(system)).attempt == 4

    if restriction == "permissions":
        system = create_restricted_system(create_system, ATTEMPT_SUBJECTS)
    else:
        system = create_system(
            "accounts { A { jetstream { max_streams: 1 }, users: [{user: app}] } }\nno_auth_user: app"
        )
    system.publish([b"order"])
    with capture_logs() as logs:
        asyncio.run(run())


def test_redelivery_that_the_server_repeats_as_a_first_delivery_keeps_its_attempt(system, monkeypatch):
    receive = ConsumerSession._receive

    def receive_twice(session, subject, ack_subject, *content):
        tokens = ack_subject.split(b".")
        receive(session, subject, ack_subject, *content)
        receive(session, subject, b".".join([*tokens[:4], b"1", *tokens[5:]]), *content)

    system.publish([b"order"])
    asyncio.run(nack_first(system, 7))
    monkeypatch.setattr(ConsumerSession, "_receive", receive_twice)

    message = asyncio.run(peek_first(system))

    assert (message.attempt, message.failures) == (7, FAILURES)


def test_retry_is_redelivered_although_its_run_is_cancelled(system):
    async def run():
        await nack_first(system, 2, delay=3600)
        async with open_client(system) as (broker, subscription), broker.open_retries(subscription) as cursor:
            task = asyncio.create_task(cursor.run(await anext(aiter(cursor))))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        assert (await peek_first(system)).attempt == 2

    system.publish([b"order"])
    asyncio.run(run())
