"""A pending message's payload can be dropped and read again."""

import asyncio

import pytest
from structlog.testing import capture_logs

from shf.brokers.nats import recovery
from shf.core.models import DeadLetter
from tests.harness import SystemUnderTest, generate_payloads
from tests.harness.consumers import fetch_exactly
from tests.integration.nats.helpers import (
    create_restricted_system,
    open_client,
    reload_permissions,
    run_consumer,
    stop_consumer,
)

READ_SUBJECTS = ["$JS.API.STREAM.MSG.GET.>"]


@pytest.mark.parametrize("retention", ["limits", "interest", "workqueue"])
def test_reload_restores_payload_and_headers(nats, endpoint, shf, retention):
    async def run():
        async with run_consumer(system) as consumer:
            system.publish([payload], {"Status": "503", "Tenant": "é"})
            (message,) = await fetch_exactly(consumer, 1)
            headers = message.headers
            assert consumer.unload_payload(message)
            assert (message.payload, message.is_unloaded) == (b"", True)
            assert await consumer.reload_payload(message)
            assert (message.payload, message.headers, message.is_unloaded) == (payload, headers, False)

    payload = bytes(range(256)) * 4000
    system = SystemUnderTest(nats, endpoint, shf, nats.create_subject(retention=retention))
    asyncio.run(run())


def test_reload_restores_chunked_replay(system):
    async def run():
        async with run_consumer(system) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
            await consumer.dead_letter(message, DeadLetter(message, 1, "status 400", 400, b""))
            async with (
                open_client(system) as (broker, subscription),
                broker.open_dead_letters(subscription) as cursor,
            ):
                async for page in cursor:
                    await cursor.replay(page)
            (replay,) = await fetch_exactly(consumer, 1)
            assert replay.chunk_sequences
            assert consumer.unload_payload(replay)
            assert await consumer.reload_payload(replay)
            assert (replay.payload, replay.headers, replay.idempotency_key) == (
                payload,
                [("A", "b")],
                message.idempotency_key,
            )

    (payload,) = system.publish([b"x" * (2**20 - 100)], {"A": "b"})
    asyncio.run(run())


def test_removed_message_is_logged_and_released(system):
    async def run():
        async with run_consumer(system) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
            consumer.unload_payload(message)
            system.broker.call_api(f"STREAM.MSG.DELETE.{system.broker.find_stream(system.subject)}", seq=1)
            assert not await consumer.reload_payload(message)
            await consumer.flush()
            assert (await consumer.get_backlog()).total_count == 0

    system.publish([b"order"])
    with capture_logs() as logs:
        asyncio.run(run())

    assert [(entry["event"], entry["count"]) for entry in logs] == [("entries lost", 1)]


def test_stop_returns_unloaded_message_to_server(system):
    async def run():
        async with run_consumer(system) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
            message.attempt = 2
            consumer.unload_payload(message)
            await stop_consumer(consumer, [message])
        async with run_consumer(system) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
            assert (message.payload, message.attempt) == (b"order", 2)

    system.publish([b"order"])
    asyncio.run(run())


def test_unload_keeps_payload_without_read_permission(create_system):
    async def run():
        async with run_consumer(system) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
            assert not consumer.unload_payload(message)
            assert (message.payload, message.is_unloaded) == (b"order", False)

    system = create_restricted_system(create_system, READ_SUBJECTS)
    system.publish([b"order"])
    asyncio.run(run())


@pytest.mark.parametrize("ordering", ["strict", None])
def test_revoked_read_permission_falls_back_to_redelivery(create_system, ordering):
    async def run():
        async with run_consumer(system, ordering=ordering) as consumer:
            first, second = await fetch_exactly(consumer, 2)
            assert consumer.unload_payload(first)
            reload_permissions(system, READ_SUBJECTS)
            if ordering:
                assert await consumer.reload_payload(first)
            else:
                assert not await consumer.reload_payload(first)
                (first,) = await fetch_exactly(consumer, 1)
            assert (first.payload, first.attempt) == (bodies[0], 1)
            assert not consumer.unload_payload(second)

    system = create_restricted_system(create_system, ["unused"])
    bodies = system.publish(generate_payloads(2))
    with capture_logs() as logs:
        asyncio.run(run())

    assert not logs


def test_recovery_bounds_loaded_payloads_and_keeps_order(system, monkeypatch):
    async def run():
        async with run_consumer(system, ordering="strict") as consumer:
            await stop_consumer(consumer, await fetch_exactly(consumer, 50))
        async with run_consumer(system, ordering="strict") as consumer:
            messages = await consumer.recover_pending()
            assert len(messages) <= 10
            assert len(messages) + consumer.prefetched_count >= 50
            messages += await fetch_exactly(consumer, 60 - len(messages))
            assert [message.payload for message in messages] == bodies

    bodies = system.publish(generate_payloads(60))
    monkeypatch.setattr(recovery, "MAX_PREFETCH_BYTES", 10 * len(bodies[0]))
    asyncio.run(run())
