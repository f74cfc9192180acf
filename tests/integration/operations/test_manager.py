"""`SubscriptionManager` rolls back a failed reload, and closes every resource that it opens.

It runs in the test's process, because no valid config makes the creation of a worker fail.
"""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import pytest

from shf.brokers import create_broker
from shf.config import load_config
from shf.daemon import factory
from shf.daemon.manager import SubscriptionManager
from shf.delivery.replicas.heartbeat import decode_heartbeat
from shf.http.client import HttpClient
from shf.http.oauth2 import TokenCache
from tests.harness import HANG, Endpoint, Response, get_free_port, wait_until

FAILING_NAME = "failing"


class WorkerCreationError(Exception):
    pass


class ResourceTracker:
    """Records which brokers, HTTP clients and token caches have been created and not yet closed."""

    def __init__(self):
        self.open_resources = {"broker": [], "HTTP client": [], "token cache": []}

    def track(self, kind, resource):
        self.open_resources[kind].append(resource)
        aclose = resource.aclose

        async def record_close():
            await aclose()
            if resource in self.open_resources[kind]:
                self.open_resources[kind].remove(resource)

        resource.aclose = record_close
        return resource

    def get_open_counts(self):
        return {kind: len(resources) for kind, resources in self.open_resources.items() if resources}


@pytest.fixture
def tracker(monkeypatch):
    tracker = ResourceTracker()
    for target, kind, create_resource in [
        ("factory.create_broker", "broker", create_broker),
        ("handler_factory.HttpClient", "HTTP client", HttpClient),
        ("handler_factory.TokenCache", "token cache", TokenCache),
    ]:

        def create_tracked(*arguments, kind=kind, create_resource=create_resource):
            return tracker.track(kind, create_resource(*arguments))

        monkeypatch.setattr(f"shf.daemon.{target}", create_tracked)
    return tracker


@pytest.fixture(autouse=True)
def inject_worker_failure(monkeypatch):
    """Make the creation of a worker fail for the subscription named FAILING_NAME."""
    create_worker = factory.Worker

    def create_worker_or_fail(subscription, *arguments):
        if subscription.name == FAILING_NAME:
            raise WorkerCreationError
        return create_worker(subscription, *arguments)

    monkeypatch.setattr(factory, "Worker", create_worker_or_fail)


@pytest.fixture
def oauth2(enter_context):
    token_server = enter_context(Endpoint(Response(200, b'{"access_token": "c0ffee"}')))
    return {"token_url": token_server.url, "client_id": "shf", "client_secret": "s3cret"}


def build_config(system, **options_by_name):
    system.configure(
        *(system.build_subscription(name=name, **options) for name, options in options_by_name.items())
    )
    return load_config(system.shf.config_path)


def build_redis_options(system):
    """Add a `redis` block with a port on which nothing listens, and return a subscription's options."""
    system.forwarder["redis"] = {"url": f"redis://127.0.0.1:{get_free_port()}"}
    return {"broker": "redis", "durable_name": None}


async def wait_in_thread(condition, **options):
    return await asyncio.to_thread(wait_until, condition, **options)


@asynccontextmanager
async def run_manager(config):
    stopping = asyncio.Event()
    async with SubscriptionManager(config) as manager, asyncio.TaskGroup() as task_group:
        task_group.create_task(manager.run(stopping))
        await wait_in_thread(lambda: all(supervisor.is_ready for supervisor in manager.supervisors.values()))
        yield manager
        stopping.set()


@asynccontextmanager
async def record_heartbeats(config):
    heartbeats = []
    async with create_broker("nats", config) as broker, asyncio.TaskGroup() as task_group:
        exchange_task = task_group.create_task(
            broker.exchange_heartbeats(
                asyncio.Queue(), lambda payload: heartbeats.append(decode_heartbeat(payload))
            )
        )
        yield heartbeats
        exchange_task.cancel()


def test_failed_reload_changes_no_rate_share_or_heartbeat(nats_system, endpoint):
    limited = {"rate_limit": "100/1s"}
    config = build_config(nats_system, changed=limited, removed=limited)
    # The workers of `added` and `changed` are created before the failure.
    rejected_config = build_config(
        nats_system,
        added=limited,
        changed={"rate_limit": "none", "endpoint": f"{endpoint.url}/other"},
        **{FAILING_NAME: limited},
    )

    async def run_test():
        async with record_heartbeats(config) as heartbeats, run_manager(config) as manager:
            await wait_in_thread(
                lambda: heartbeats and not any(claim.is_joining for claim in heartbeats[-1].claims.values())
            )
            expected_heartbeat = heartbeats[-1]
            assert expected_heartbeat.storage_ids == {
                subscription.storage_id for subscription in config.subscriptions
            }
            heartbeats.clear()

            with pytest.raises(WorkerCreationError):
                manager.apply_config(rejected_config)

            await wait_in_thread(lambda: len(heartbeats) >= 3)
            assert heartbeats == [expected_heartbeat] * len(heartbeats)
            assert manager.config is config
            assert list(manager.supervisors) == ["changed", "removed"]
            await asyncio.to_thread(nats_system.publish, [b"order"])
            await asyncio.to_thread(endpoint.wait_for_requests, 2)
            assert {request.path for request in endpoint.requests} == {"/hook"}

    asyncio.run(run_test())


def test_failed_reload_closes_the_broker_and_token_cache_that_it_added(nats_system, tracker, oauth2):
    config = build_config(nats_system, orders={"oauth2": oauth2})
    rejected_config = build_config(
        nats_system,
        orders={"broker": "nats", "oauth2": oauth2, "concurrency": 2},
        **{FAILING_NAME: build_redis_options(nats_system)},
    )

    async def run_test():
        async with run_manager(config) as manager:
            expected_resources = {kind: list(resources) for kind, resources in tracker.open_resources.items()}

            with pytest.raises(WorkerCreationError):
                manager.apply_config(rejected_config)

            assert list(manager.brokers) == ["nats"]
            assert tracker.get_open_counts() == {"broker": 2, "HTTP client": 1, "token cache": 2}
            await wait_in_thread(lambda: tracker.open_resources == expected_resources)

    asyncio.run(run_test())


def test_failed_start_closes_every_resource(nats_system, tracker, oauth2):
    config = build_config(nats_system, orders={"oauth2": oauth2}, **{FAILING_NAME: {}})

    async def run_test():
        with pytest.raises(WorkerCreationError):
            async with SubscriptionManager(config):
                pass

    asyncio.run(run_test())

    assert tracker.get_open_counts() == {}


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["stopped", "cancelled"])
def test_exit_closes_every_resource_including_those_of_a_reload(nats_system, tracker, oauth2, is_cancelled):
    config = build_config(nats_system, orders={"oauth2": oauth2})
    new_config = build_config(
        nats_system,
        orders={"broker": "nats", "oauth2": oauth2},
        added={"oauth2": oauth2, **build_redis_options(nats_system)},
    )

    async def run_test():
        async with asyncio.timeout(None) as timeout, run_manager(config) as manager:
            manager.apply_config(new_config)
            assert tracker.get_open_counts() == {"broker": 2, "HTTP client": 1, "token cache": 2}
            if is_cancelled:
                timeout.reschedule(asyncio.get_running_loop().time() + 0.1)
                await asyncio.Future()

    with pytest.raises(TimeoutError) if is_cancelled else nullcontext():
        asyncio.run(run_test())

    assert tracker.get_open_counts() == {}


def test_retired_token_cache_closes_after_its_last_worker_exits(nats_system, endpoint, tracker, oauth2):
    options = {"oauth2": oauth2, "timeout": "5m"}
    config = build_config(nats_system, first=options, second=options)
    new_options = options | {"concurrency": 2}
    config_with_one_change = build_config(nats_system, first=new_options, second=options)
    config_without_second = build_config(nats_system, first=new_options)
    endpoint.respond = HANG

    async def run_test():
        async with run_manager(config) as manager:
            (old_cache,) = token_caches = tracker.open_resources["token cache"]
            old_worker = manager.supervisors["first"].worker

            manager.apply_config(config_with_one_change)
            await wait_in_thread(lambda: manager.supervisors["first"].worker is not old_worker)
            await asyncio.to_thread(nats_system.publish, [b"order"])
            await asyncio.to_thread(endpoint.wait_for_requests, 2)
            manager.apply_config(config_without_second)
            await asyncio.sleep(0.2)

            _, new_cache = token_caches
            assert token_caches == [old_cache, new_cache], "`second` still has a request in flight"
            endpoint.release()
            await wait_in_thread(lambda: token_caches == [new_cache])

    asyncio.run(run_test())
