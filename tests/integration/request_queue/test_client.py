"""The Python client, and delayed requests."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from types import MappingProxyType

import pytest

from shf import (
    AsyncRequestQueue,
    DuplicateNameError,
    InvalidRequestError,
    RequestQueue,
    UnsupportedSubscriptionError,
)
from tests.harness import Response, wait_until
from tests.integration.request_queue.helpers import configure_queue, get_request_paths, list_request_names


def run_with_client(system, operation):
    async def run_operation():
        async with AsyncRequestQueue(system.shf.config_path, system.NAME) as client:
            return await operation(client)

    return asyncio.run(run_operation())


def test_client_adds_and_deletes_requests_and_reads_response(system, endpoint):
    async def add_and_delete(client):
        await client.add(f"{endpoint.url}/sent", name="sent", headers=MappingProxyType({"X-Key": "hunter2"}))
        random_name = await client.add(f"{endpoint.url}/deleted")
        with pytest.raises(DuplicateNameError):
            await client.add(endpoint.url, name="sent")
        assert [await client.delete(random_name) for _ in range(2)] == [1, 0]
        assert await client.get_response("sent") is None

    endpoint.respond = Response(200, b"hunter2")
    configure_queue(system)
    run_with_client(system, add_and_delete)
    system.drain()

    assert get_request_paths(endpoint) == ["sent"]
    response = run_with_client(system, lambda client: client.get_response("sent"))
    assert (response.status, response.body, "hunter2" in repr(response)) == (200, b"hunter2", False)


def test_clear_skips_requests_added_after_snapshot(system, endpoint):
    async def add_and_clear(client):
        await client.add(endpoint.url, name="before")
        snapshot = await client.take_snapshot()
        await asyncio.sleep(0.01)  # Redis timestamps have a resolution of 1 ms.
        await client.add(endpoint.url, name="after")
        return snapshot.request_count, await client.clear(snapshot)

    configure_queue(system)

    assert run_with_client(system, add_and_clear) == (1, 1)
    assert list_request_names(system) == ["after"]


@pytest.mark.worker_policy
def test_add_rejects_invalid_request(system, endpoint):
    async def add_invalid_requests(client):
        for fields in (
            {"url": f"{endpoint.url}-outside"},
            {"json": object()},
            {"delay": 1e20},
            {"not_before": datetime(2030, 1, 1)},
        ):
            with pytest.raises(InvalidRequestError):
                await client.add(**{"url": endpoint.url} | fields)

    configure_queue(system)
    run_with_client(system, add_invalid_requests)

    assert list_request_names(system) == []


@pytest.mark.worker_policy
def test_subscription_without_requests_block_is_rejected(system):
    system.configure()

    with pytest.raises(UnsupportedSubscriptionError):
        run_with_client(system, lambda client: client.take_snapshot())
    assert "not a request queue" in system.shf.run("queue", "list", system.NAME, expect=2).stderr


def test_blocking_client_manages_dead_letters_and_is_shared_by_threads(system, endpoint):
    endpoint.respond = 422
    configure_queue(system, dead_letter={"on_status": [422]})
    with RequestQueue(str(system.shf.config_path), system.NAME) as queue:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: queue.add(f"{endpoint.url}/{name}?token=hunter2", name=name), "abcd"))
        assert sorted(request.name for request in queue.list_requests()) == list("abcd")
        system.drain()
        dead_requests = {request.name: request for request in queue.list_dead_letters()}
        assert (dead_requests["a"].status, "hunter2" in repr(dead_requests)) == (422, False)

        assert queue.delete_dead_letters([]) == 0
        assert queue.delete_dead_letters([dead_requests["a"].id]) == 1
        assert queue.replay_dead_letters(name="b") == 1
        assert queue.clear_dead_letters() == 2
        assert [request.name for request in queue.list_requests()] == ["b"]
        assert queue.clear() == 1
    with pytest.raises(RuntimeError, match="closed"):
        queue.list_requests()


@pytest.mark.worker_policy
def test_script_that_does_not_close_its_client_exits_silently(system, endpoint):
    configure_queue(system)
    script = f"from shf import RequestQueue; RequestQueue(None, 'orders').add({endpoint.url!r}, name='a')"

    process = subprocess.run([sys.executable, "-c", script], cwd=system.shf.directory, capture_output=True)

    assert (process.returncode, process.stdout + process.stderr) == (0, b"")
    assert list_request_names(system) == ["a"]


def test_delayed_request_waits_in_the_broker_and_holds_up_nothing(system, endpoint):
    configure_queue(system, concurrency=1, retry={"max_age": "1s"})
    daemon = system.start()
    system.shf.run("queue", "add", system.NAME, f"{endpoint.url}/later", "--name", "later", "--delay", "1h")
    with RequestQueue(system.shf.config_path, system.NAME) as queue:
        due_at = time.time() + 3
        queue.add(f"{endpoint.url}/soon", delay=timedelta(seconds=3))
        queue.add(f"{endpoint.url}/now")
        endpoint.wait_for_requests(1)
        daemon.stop()
        sent_times = []
        endpoint.respond = lambda request: sent_times.append(time.time()) or 200
        system.start()

        endpoint.wait_for_requests(2)
        assert get_request_paths(endpoint) == ["now", "soon"]
        assert (sent_times[0] >= due_at, endpoint.requests[1].attempt) == (True, 1)
        wait_until(
            lambda: [(item.name, item.state) for item in queue.list_requests()] == [("later", "delayed")]
        )
        with pytest.raises(DuplicateNameError):
            queue.add(endpoint.url, name="later")
    assert system.shf.run("retries", "list", system.NAME, "--json").json_lines == []
