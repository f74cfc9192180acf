"""The watermark of the index in JetStream, and scans of a long queue."""

import pytest

from shf.brokers.nats.stream_queries import MIN_CONSUMER_SCAN_LENGTH
from tests.harness import HANG, SystemUnderTest
from tests.integration.request_queue.helpers import (
    configure_queue,
    get_request_paths,
    list_request_names,
    publish_requests,
    run_queue_command,
)


@pytest.fixture
def system(nats, endpoint, shf):
    return SystemUnderTest(nats, endpoint, shf)


def count_api_calls(nats):
    return nats.call_api("INFO")["api"]["total"]


def test_backlog_needs_no_index_read_for_each_request(system, nats):
    configure_queue(system)
    run_queue_command(system, "add", system.endpoint.url, "--name", "deleted")
    run_queue_command(system, "delete", "deleted", "--yes")
    publish_requests(system, *map(str, range(2000)))
    initial_count = count_api_calls(nats)

    system.drain()

    assert len(system.endpoint.requests) == 2000
    assert count_api_calls(nats) - initial_count < 2000


def test_deletion_holds_in_an_index_without_watermark(system, nats, endpoint):
    configure_queue(system, concurrency=1)
    publish_requests(system, "first", "second", "deleted", "last")
    run_queue_command(system, "delete", "deleted", "--yes")
    (index_stream,) = (stream for stream in nats.list_streams() if stream.startswith("SHF_INDEX"))
    subject = f"_SHF.{index_stream.removeprefix('SHF_INDEX_')}.index.watermark.0"
    assert nats.call_api(f"STREAM.PURGE.{index_stream}", filter=subject)["purged"] == 1

    system.drain()

    assert get_request_paths(endpoint) == ["first", "second", "last"]


@pytest.mark.parametrize("cause", ["seek", "deleted consumer"])
def test_repeated_request_is_listed_while_in_flight(system, nats, endpoint, cause):
    configure_queue(system, timeout="60s")
    publish_requests(system, "repeated")
    system.drain()
    if cause == "seek":
        system.shf.run("seek", system.NAME, "--to", "first", "--yes")
    else:
        nats.delete_consumer(system.subject)
    endpoint.respond = HANG

    system.start()
    endpoint.wait_for_requests(2)

    assert list_request_names(system) == ["repeated"]


@pytest.mark.parametrize("stream_config", [{}, {"max_consumers": 1}, {"retention": "workqueue"}], ids=str)
def test_long_queue_is_listed_whether_or_not_a_consumer_can_read_it(nats, endpoint, shf, stream_config):
    system = SystemUnderTest(nats, endpoint, shf, nats.create_subject(**stream_config))
    configure_queue(system)
    run_queue_command(system, "add", endpoint.url, "--name", "deleted")
    run_queue_command(system, "delete", "deleted", "--yes")
    names = list(map(str, range(MIN_CONSUMER_SCAN_LENGTH + 1)))
    publish_requests(system, *names)

    assert list_request_names(system) == names
