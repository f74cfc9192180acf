"""Polls and restarts cause no avoidable errors in RabbitMQ's log."""

import asyncio
import secrets
import time

import pytest

from shf.brokers.rabbitmq.topology import get_dead_letter_queue_name
from shf.config import load_config
from tests.harness import wait_until
from tests.integration.operations.support import DEAD_LETTER_WITHOUT_RETRY, get_cli_status


def read_channel_errors(broker):
    """Return every channel error so far. The log is written asynchronously, so wait for a marker."""
    marker = secrets.token_hex(8)
    broker.server.evaluate(f'logger:warning("{marker}")')
    wait_until(lambda: marker in broker.server.log)
    return [line for line in broker.server.log.splitlines() if "channel exception" in line]


def wait_for_index_entries(broker, count):
    (index_queue,) = (name for name in broker.list_queues() if name.endswith(".delays"))
    wait_until(lambda: broker.count_ready(index_queue) >= count)


@pytest.mark.parametrize(
    ("options", "entry_count"),
    [(DEAD_LETTER_WITHOUT_RETRY, 1), ({}, 2), ({"strategy": "fire-forget"}, 2)],
    ids=["dead-letter queue", "no dead-letter queue", "fire-forget"],
)
def test_status_polls_log_no_error(system, admin, options, entry_count):
    system.start(**options)
    wait_for_index_entries(system.broker, entry_count)
    error_count = len(read_channel_errors(system.broker))

    assert admin.get_status()[system.NAME]["dead"] == 0
    assert admin.get("/metrics").is_success
    assert get_cli_status(system.shf)[system.NAME]["dead"] == 0

    assert read_channel_errors(system.broker)[error_count:] == []


def test_restart_logs_only_errors_of_stream_check_and_dead_letter_queue_lookup(system):
    daemon = system.start()
    wait_for_index_entries(system.broker, 2)
    daemon.stop()
    error_count = len(read_channel_errors(system.broker))

    system.start()
    system.endpoint.wait_for_delivery(system.publish([b"order"]))

    wait_until(lambda: len(read_channel_errors(system.broker)) >= error_count + 2)
    stream_error, lookup_error = read_channel_errors(system.broker)[error_count:]
    assert "x-stream-offset" in stream_error
    assert ".dead'" in lookup_error


def test_status_counts_dead_letters_of_any_earlier_or_later_config(system, endpoint):
    daemon = system.start()
    wait_for_index_entries(system.broker, 2)
    daemon.stop()
    endpoint.respond = 400
    system.publish([b"order"])
    system.drain(**DEAD_LETTER_WITHOUT_RETRY)

    system.configure()

    assert get_cli_status(system.shf)[system.NAME]["dead"] == 1


@pytest.mark.parametrize("options", [{}, DEAD_LETTER_WITHOUT_RETRY], ids=["no policy", "dead-letter policy"])
def test_start_indexes_dead_letter_queue_that_earlier_release_declared(system, options):
    daemon = system.start()
    wait_for_index_entries(system.broker, 2)
    daemon.stop()
    queue = get_dead_letter_queue_name(load_config(system.shf.config_path).subscriptions[0])
    system.broker.declare_queue(queue, {"x-queue-type": "quorum"})
    system.broker.publish_many(queue, [b"record"])

    system.start(**options)
    wait_for_index_entries(system.broker, 3)

    system.configure()
    assert get_cli_status(system.shf)[system.NAME]["dead"] == 1


def test_polls_of_missing_queue_back_off_and_find_it_later(run_scenario, broker):
    async def scenario(client, subscription):
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            await client.get_stats(subscription)
            await asyncio.sleep(0.001)
        await client.publish(subscription, None, (), [b"order"])
        return await client.get_stats(subscription)

    assert run_scenario(scenario, subject="not-declared").backlog.ready_count == 1
    assert sum("'not-declared'" in error for error in read_channel_errors(broker)) < 16
