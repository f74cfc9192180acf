"""A retried write of a dead letter or replay is stored once, and a new one is never dropped."""

import asyncio
from contextlib import contextmanager

import pytest

from shf.brokers.nats.connection import RequestTimeoutError
from shf.brokers.nats.record_stream import ChunkedRecordStream
from shf.core.models import DeadLetter
from tests.harness.consumers import fetch_exactly
from tests.integration.nats.helpers import find_stream, open_client, run_consumer, stop_consumer

CONFIG = {"dead_letter": {"on_status": [400]}, "lease": "1s"}
CHUNKED_PAYLOAD = b"x" * (2**20 - 100)


@contextmanager
def lose_publish_ack():
    """Make the write of a new record time out after the server has stored it."""
    append = ChunkedRecordStream.append

    async def append_and_time_out(*arguments):
        if (earlier_sequence := await append(*arguments)) is None:
            raise RequestTimeoutError("no response")
        return earlier_sequence

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ChunkedRecordStream, "append", append_and_time_out)
        with pytest.raises(RequestTimeoutError):
            yield


def create_dead_letter(message):
    return DeadLetter(message, 1, "status 400", 400, b"")


async def dead_letter_next_message(system):
    async with run_consumer(system, **CONFIG) as consumer:
        (message,) = await fetch_exactly(consumer, 1)
        await consumer.dead_letter(message, create_dead_letter(message))
        await stop_consumer(consumer)


async def read_dead_letters(system, action=None):
    """Return their payloads, after calling the cursor method named `action` on them."""
    payloads = []
    async with (
        open_client(system, **CONFIG) as (broker, subscription),
        broker.open_dead_letters(subscription) as cursor,
    ):
        async for page in cursor:
            payloads += [dead_letter.message.payload for dead_letter in page]
            if action:
                await getattr(cursor, action)(page)
    return payloads


async def seek_to_first(system):
    async with open_client(system, **CONFIG) as (broker, subscription):
        await broker.seek(subscription, "first", lambda plan: None)


def count_messages(system, stream_prefix):
    return system.broker.get_stream_info(find_stream(system, stream_prefix))["state"]["messages"]


@pytest.mark.parametrize("payload", [b"order", CHUNKED_PAYLOAD], ids=["single chunk", "several chunks"])
def test_deleted_dead_letter_is_stored_again_after_every_seek(system, payload):
    async def run():
        for _ in range(3):
            await dead_letter_next_message(system)
            assert await read_dead_letters(system, "delete") == [payload]
            await seek_to_first(system)

    system.publish([payload])
    asyncio.run(run())

    assert count_messages(system, "SHF_DEAD_") == 0


@pytest.mark.parametrize("follows_seek", [False, True])
@pytest.mark.parametrize("interruption", ["timeout", "server restart", "crash"])
def test_retried_dead_letter_write_is_stored_once(system, follows_seek, interruption):
    async def run():
        if follows_seek:
            await dead_letter_next_message(system)
            await read_dead_letters(system, "delete")
            await seek_to_first(system)
        async with run_consumer(system, **CONFIG) as consumer:
            (message,) = await fetch_exactly(consumer, 1)
            await consumer.stop_fetching()
            with lose_publish_ack():
                await consumer.dead_letter(message, create_dead_letter(message))
            if interruption == "timeout":
                await consumer.dead_letter(message, create_dead_letter(message))
        if interruption == "server restart":
            system.broker.servers[0].restart()
            async with (
                open_client(system, **CONFIG) as (broker, subscription),
                broker.create_consumer(subscription) as consumer,
            ):
                await consumer.connect()
                await consumer.dead_letter(message, create_dead_letter(message))
        elif interruption == "crash":
            await dead_letter_next_message(system)
        assert await read_dead_letters(system) == [b"order"]

    system.publish([b"order"])
    asyncio.run(run())


def test_dead_letter_that_follows_replay_and_seek_is_stored_and_replayed(system):
    async def run():
        for _ in range(2):
            await dead_letter_next_message(system)
            assert await read_dead_letters(system, "replay") == [b"order"]
            async with run_consumer(system, **CONFIG) as consumer:
                (replay,) = await fetch_exactly(consumer, 1)
                assert replay.session.origin == "replay"
                consumer.ack(replay)
                await stop_consumer(consumer)
            await seek_to_first(system)

    system.publish([b"order"])
    asyncio.run(run())


def test_retried_replay_is_stored_once(system):
    async def run():
        await dead_letter_next_message(system)
        with lose_publish_ack():
            await read_dead_letters(system, "replay")
        assert await read_dead_letters(system, "replay") == [b"order"]

    system.publish([b"order"])
    asyncio.run(run())

    assert (count_messages(system, "SHF_DEAD_"), count_messages(system, "SHF_REPLAY_")) == (0, 1)
