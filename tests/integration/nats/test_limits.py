"""shf works within the account's and the server's limits, or names the one that it reaches."""

import asyncio
from contextlib import aclosing, suppress
from types import SimpleNamespace

import pytest

from shf.brokers.errors import BrokerConnectionError, MessageTooLargeError, NonRetryableBrokerError
from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.connection import SubscriptionLimitError
from shf.brokers.nats.connection_manager import ConnectionManager
from shf.brokers.nats.internal_streams import StreamKind
from shf.brokers.nats.record_stream import ChunkedRecordStream
from shf.config import NatsConfig
from tests.harness import Response, generate_payloads, wait_until
from tests.harness.nats_client import NatsError
from tests.integration.nats.helpers import build_account, find_stream, open_client, requires_2_10
from tests.integration.request_queue.helpers import configure_queue, run_queue_command


def run_with_connection(system, function):
    async def run():
        async with aclosing(ConnectionManager(NatsConfig(url=system.broker.servers[0].url))) as manager:
            await function(await manager.get_connection())

    asyncio.run(run())


def test_reply_and_dead_letter_over_account_max_payload_keep_connection(create_system, endpoint):
    system = create_system(build_account())
    # Its list of chunks is longer than half of max_payload.
    (payload,) = system.publish([b"x" * 700_000])
    server = system.broker.servers[0]
    server.config = build_account(limits={"max_payload": 3072})
    server.restart()
    endpoint.respond = lambda request: Response(200, b"y" * 5000)

    system.drain(reply_subject="replies")

    (row,) = system.list_dead_letters()
    assert "max_payload of 3072" in row["reason"]
    assert system.run_dead_command("show", row["id"], "--payload").stdout_bytes == payload
    assert "maximum payload" not in server.log.lower()


def test_message_over_stream_max_msg_size_is_too_large(create_system):
    async def run():
        async with open_client(system) as (broker, subscription):
            await broker.publish(subscription, None, [], [b"x" * 101])

    system = create_system(max_msg_size=100)

    with pytest.raises(MessageTooLargeError):
        asyncio.run(run())


def test_subscriptions_within_max_subscriptions_run_and_others_name_it(create_system, endpoint, shf):
    system = create_system(build_account(limits={"max_subscriptions": 6}))
    system.configure(
        *(system.build_subscription(name=name, endpoint=f"{endpoint.url}/{name}") for name in "abc")
    )
    assert "raise max_subscriptions to 8" in shf.run("check", "--connect", expect=1).stderr

    daemon = shf.start()

    assert "maximum subscriptions exceeded" in daemon.wait_for_log("cannot attach")["cause"]
    system.publish([b"order"])
    endpoint.wait_for_requests(2)
    assert not daemon.get_logs("broker unreachable")


def test_rejected_subscription_is_identified_among_pipelined_ones(create_system):
    async def subscribe_three_times(connection):
        errors = {}
        for subject in (b"a", b"b", b"c"):
            connection.subscribe(
                subject,
                print,
                lambda error, key=subject: errors.update({key: error}),
                required_subject=subject,
            )
        assert await connection.ping()
        assert {key: type(error) for key, error in errors.items()} == {b"c": SubscriptionLimitError}

    run_with_connection(create_system("max_subscriptions: 3"), subscribe_three_times)


def test_lost_connection_names_server_error(create_system):
    async def send_long_subject(connection):
        with pytest.raises(BrokerConnectionError, match="lost: maximum control line exceeded"):
            await connection.request(b"x" * 600)

    run_with_connection(create_system("max_control_line: 512"), send_long_subject)


@pytest.mark.parametrize(
    "server_config", ["max_connections: 1", build_account(limits={"max_connections": 1})]
)
def test_max_connections_is_named(create_system, enter_context, server_config):
    def open_only_connection():
        with suppress(NatsError, OSError):  # The server may still count an earlier connection.
            return enter_context(system.broker.connect()).request("$JS.API.INFO")

    system = create_system(server_config, subject="jobs")
    wait_until(open_only_connection)

    with pytest.raises(BrokerConnectionError, match=r"maximum .*connections exceeded|max_connections"):
        run_with_connection(system, None)


def test_request_queue_works_in_account_that_limits_everything(create_system, endpoint, shf):
    limits = {"max_file": 2**28, "disk_max_stream_bytes": 3 * 2**20, "max_mem": 0, "max_bytes_required": True}
    limits |= {"max_streams": 6, "max_consumers": 1, "max_ack_pending": 10}
    system = create_system(
        build_account(jetstream=limits), subject="jobs", jetstream="limits { max_request_batch: 2 }"
    )
    endpoint.respond = lambda request: 500
    configure_queue(system, keep_responses="1h", retry={"max_attempts": 2})
    assert "will reject messages at 3MiB" in shf.run("check", "--connect").stdout

    run_queue_command(system, "add", endpoint.url)
    run = system.drain()

    assert [row["attempts"] for row in system.list_dead_letters()] == [2]
    assert not run.get_logs("cannot record attempts")
    configs = [system.broker.get_stream_info(name)["config"] for name in system.broker.list_streams()]
    assert [(config["max_bytes"], config["discard"]) for config in configs] == [(3 * 2**20, "new")] * 6


def test_full_index_rejects_writes_and_evicts_no_entry(create_system):
    async def delete_one_by_one(store):
        for sequence in range(1, 100):
            await store.delete([f"live.{sequence}.1"])

    async def run():
        async with open_client(system, **config) as (broker, subscription):
            store = broker.create_request_store(subscription)
            await broker.publish(subscription, None, (), [b"{}"])
            with pytest.raises(NonRetryableBrokerError, match=r"SHF_INDEX_.* the store is full"):
                await delete_one_by_one(store)

    system = create_system(
        build_account(jetstream={"max_bytes_required": True, "disk_max_stream_bytes": 1024}), subject="jobs"
    )
    config = {"endpoint": None, "requests": {"allow_urls": [system.endpoint.url]}}
    asyncio.run(run())

    state = system.broker.get_stream_info(find_stream(system, "SHF_INDEX_"))["state"]
    assert state["messages"] == state["last_seq"] > 1


def test_dead_letter_that_almost_fits_evicts_no_other(system):
    async def append_twice(connection):
        api = JetStreamApi(connection, None)
        dead_letter_config = SimpleNamespace(max_bytes=5000)
        subscription = SimpleNamespace(storage_id="orders", dead_letter=dead_letter_config)
        stream = ChunkedRecordStream(StreamKind.DEAD_LETTERS, subscription)
        await stream.ensure(api, 1)
        await stream.append(api, b"x" * 3000, "first")
        free_bytes = 5000 - (await stream.get_info(api))["state"]["bytes"]
        with pytest.raises(ApiError, match="maximum bytes exceeded"):
            await stream.append(api, b"x" * (free_bytes - 50), "second")
        assert await stream.has_message(api, 1)

    run_with_connection(system, append_twice)


@requires_2_10
def test_seek_works_within_inactive_threshold_of_stream(create_system):
    async def run():
        async with open_client(system) as (broker, subscription):
            await broker.seek(subscription, "last", plans.append)

    system, plans = create_system(consumer_limits={"inactive_threshold": 60 * 10**9}), []
    system.publish(generate_payloads(3))
    asyncio.run(run())

    assert [plan.skip_count for plan in plans] == [3]
