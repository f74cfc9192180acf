"""Reserving a name in JetStream, which has no transactions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from shf.brokers.nats.request_store import hash_name
from tests.harness import JetStream, SystemUnderTest
from tests.integration.request_queue.helpers import (
    configure_queue,
    get_request_paths,
    list_request_names,
    publish_requests,
    run_queue_command,
)


@contextmanager
def publish_in_background(system, max_message_count=2_000_000):
    stop_event = threading.Event()

    def publish_until_stopped():
        with system.broker.connect() as client:
            for _ in range(max_message_count // 50):
                if not stop_event.is_set():
                    client.request_many(system.subject, [b"{}"] * 50)

    with ThreadPoolExecutor(1) as executor:
        publisher = executor.submit(publish_until_stopped)
        try:
            yield
            assert not publisher.done()
        finally:
            stop_event.set()


@pytest.mark.nats
@pytest.mark.parametrize("topology", JetStream.topologies)
@pytest.mark.slow
def test_one_of_concurrent_adds_succeeds_on_busy_stream(topology, enter_context, tmp_path, endpoint, shf):
    system = SystemUnderTest(enter_context(JetStream.create(tmp_path / "nats", topology)), endpoint, shf)
    configure_queue(system)
    run_queue_command(system, "add", endpoint.url, "--name", "first")
    add_arguments = "queue", "add", system.NAME, endpoint.url, "--name", "a"

    with publish_in_background(system):
        processes = [shf.start(*add_arguments) for _ in range(3)]
        assert sorted(process.wait() for process in processes) == [0, 1, 1]
        assert sum("already queued" in process.stderr for process in processes) == 2
        run_queue_command(system, "delete", "a", "--yes")
        shf.run(*add_arguments)


def test_killed_add_either_queues_request_or_reserves_no_name(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf)
    configure_queue(system)
    run_queue_command(system, "add", f"{endpoint.url}/first", "--name", "first")
    (index_stream,) = (stream for stream in nats.list_streams() if stream.startswith("SHF_INDEX"))
    # The index entries of an add that is killed just before its publish, and of one killed just after.
    for name in "before", "after":
        nats.publish(
            f"_SHF.{index_stream.removeprefix('SHF_INDEX_')}.index.name.{hash_name(name)}", f"2 {name}"
        )
    publish_requests(system, "other")
    request = f'{{"name": "after", "url": "{endpoint.url}/after"}}'
    nats.publish(system.subject, request, {"Shf-Name": hash_name("after")})

    run_queue_command(system, "add", f"{endpoint.url}/before", "--name", "before")
    run_queue_command(system, "add", endpoint.url, "--name", "after", expect=1)
    assert list_request_names(system) == ["first", "other", "after", "before"]

    system.drain()
    assert sorted(get_request_paths(endpoint)) == ["after", "before", "first", "other"]
    run_queue_command(system, "add", endpoint.url, "--name", "after")
