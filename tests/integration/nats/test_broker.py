"""The lifetimes of the broker, its consumers and its cursors, and the polled statistics."""

import asyncio
from contextlib import suppress

import pytest
from structlog.testing import capture_logs

from shf.brokers.base import Backlog
from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.brokers.nats import ephemeral_consumer
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.connection import Connection
from shf.brokers.nats.connection_manager import ConnectionManager
from shf.brokers.nats.internal_streams import SingleValueStream, StreamKind
from shf.config import NatsConfig
from shf.core.models import DeadLetter
from tests.harness import SystemUnderTest, generate_payloads, wait_until
from tests.harness.consumers import fetch_exactly, get_counts
from tests.integration.nats.helpers import (
    create_restricted_system,
    find_stream,
    open_client,
    run_consumer,
    stop_consumer,
)

CONFIG = {"dead_letter": {"on_status": [400]}}


async def store_dead_letters(system, count):
    async with run_consumer(system, **CONFIG) as consumer:
        for message in await fetch_exactly(consumer, count):
            await consumer.dead_letter(message, DeadLetter(message, 1, "status 400", 400, b""))
        await stop_consumer(consumer)


async def get_stats(system, **overrides):
    async with open_client(system, **overrides) as (broker, subscription):
        return await broker.get_stats(subscription)


def observe_requests(monkeypatch, on_request):
    """Call `on_request` with the subject of each request, just before it is written."""
    request = Connection.request

    def observed_request(connection, subject, *arguments):
        on_request(subject.decode())
        return request(connection, subject, *arguments)

    monkeypatch.setattr(Connection, "request", observed_request)


@pytest.mark.parametrize(
    "exit_kind", ["last page", "break", "exception", "cancellation", "cancelled creation", "lost connection"]
)
def test_cursor_deletes_ephemeral_consumer_on_exit(system, monkeypatch, exit_kind):
    def cancel_on_creation(subject):
        if "CONSUMER.CREATE" in subject:
            asyncio.current_task().cancel()

    async def read_pages(broker, subscription):
        async with broker.open_dead_letters(subscription) as cursor:
            async for _ in cursor:
                assert len(system.broker.list_consumers(find_stream(system, "SHF_DEAD_"))) == 1
                match exit_kind:
                    case "break":
                        break
                    case "exception":
                        raise BrokerError("injected")
                    case "cancellation":
                        asyncio.current_task().cancel()
                        await asyncio.sleep(0)
                    case "lost connection":
                        await (await broker._connection_manager.get_connection()).aclose()

    async def run():
        await store_dead_letters(system, 3)
        if exit_kind == "cancelled creation":
            observe_requests(monkeypatch, cancel_on_creation)
        async with open_client(system, **CONFIG) as (broker, subscription):
            with suppress(BrokerError, asyncio.CancelledError):
                await asyncio.create_task(read_pages(broker, subscription))
            assert system.broker.list_consumers(find_stream(system, "SHF_DEAD_")) == []

    monkeypatch.setattr(ephemeral_consumer, "PAGE_SIZE", 1)
    system.publish(generate_payloads(3))
    asyncio.run(run())


def test_no_task_or_timer_outlives_consumer_and_broker(system):
    async def run():
        async with run_consumer(system, **CONFIG) as consumer:
            messages = await fetch_exactly(consumer, 2)
            system.broker.call_api(f"STREAM.PURGE.{system.broker.find_stream(system.subject)}")
            # The second loss is logged by a timer.
            for message in messages:
                consumer.unload_payload(message)
                assert not await consumer.reload_payload(message)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert all(timer.cancelled() for timer in asyncio.get_running_loop()._scheduled)

    system.publish(generate_payloads(2))
    with capture_logs() as logs:
        asyncio.run(run())

    assert [(entry["event"], entry["count"]) for entry in logs] == [("entries lost", 1)] * 2


def test_cancelled_connect_closes_socket(system, monkeypatch):
    transports = []

    async def cancel_handshake(client):
        transports.append(client._transport)
        raise asyncio.CancelledError

    async def run():
        async with open_client(system) as (broker, subscription):
            with pytest.raises(asyncio.CancelledError):
                await broker.validate(subscription)
        assert transports[0]._io_writer.is_closing()

    monkeypatch.setattr("shf.brokers.nats.client.RawClient._process_connect_init", cancel_handshake)
    asyncio.run(run())


def test_stats_match_validation_and_need_five_requests(system, monkeypatch):
    async def run():
        await store_dead_letters(system, 3)
        system.publish(generate_payloads(4))
        async with run_consumer(system, **CONFIG) as consumer:
            (oldest_message,) = await fetch_exactly(consumer, 1)
        async with open_client(system, **CONFIG) as (broker, subscription):
            async with broker.open_dead_letters(subscription, ["1"]) as cursor:
                async for page in cursor:
                    await cursor.replay(page)
            wait_until(lambda: system.unfinished_count == 5)
            backlog = (await broker.validate(subscription)).backlog
            await broker.get_stats(subscription)  # A connection's first read of a stream takes one more.
            subjects = []
            observe_requests(monkeypatch, subjects.append)
            assert get_counts(await broker.get_stats(subscription)) == (backlog, oldest_message.timestamp, 2)
        assert backlog == Backlog(4, 1)
        assert len(subjects) == 5

    system.publish(generate_payloads(3))
    asyncio.run(run())


@pytest.mark.parametrize(("start", "ready_count"), [("all", 2), ("new", 0)])
def test_stats_without_consumer_count_initial_backlog_and_create_nothing(system, start, ready_count):
    system.publish(generate_payloads(2))

    stats = asyncio.run(get_stats(system, start=start))

    assert (stats.backlog, stats.dead_letter_count) == (Backlog(ready_count, 0), 0)
    assert (stats.oldest_timestamp is None) == (ready_count == 0)
    (stream_name,) = system.broker.list_streams()
    assert system.broker.list_consumers(stream_name) == []


def test_stats_skip_validation(nats, endpoint, shf):
    async def run():
        async with open_client(system, start="new") as (broker, subscription):
            with pytest.raises(NonRetryableBrokerError, match="work-queue"):
                await broker.validate(subscription)
            assert get_counts(await broker.get_stats(subscription)) == (Backlog(0, 0), None, 0)

    system = SystemUnderTest(nats, endpoint, shf, nats.create_subject(retention="workqueue"))
    asyncio.run(run())


def test_stats_omit_values_that_account_may_not_read(create_system):
    async def run():
        async with run_consumer(system, stream=stream_name):
            return await get_stats(system, stream=stream_name)

    system = create_restricted_system(create_system, ["$JS.API.STREAM.>"])
    stream_name = system.broker.find_stream(system.subject)
    system.publish([b"order"])

    assert get_counts(asyncio.run(run())) == (Backlog(1, 0), None, None)


def test_reads_of_a_stream_that_is_being_created_do_not_crash_the_server(nats):
    async def read_until_written(api, stream):
        while await stream.get(api) is None:
            pass

    async def write(api, stream):
        await stream.create(api, 1)
        await stream.put(api, b"value")

    async def run():
        managers = [ConnectionManager(NatsConfig(url=nats.servers[0].url)) for _ in range(3)]
        writer, *readers = [JetStreamApi(await manager.get_connection(), None) for manager in managers]
        for index in range(20):
            stream = SingleValueStream(StreamKind.RATE_STATE, str(index))
            await asyncio.gather(write(writer, stream), *(read_until_written(api, stream) for api in readers))
            assert (await stream.get(writer)).data == b"value"
        for manager in managers:
            await manager.aclose()

    asyncio.run(run())
