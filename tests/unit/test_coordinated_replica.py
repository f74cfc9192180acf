"""Several processes' coordinators and replicas, on an in-memory broker.

They read the system clock, so `run_async` runs these tests in real time.
"""

import asyncio
import functools
import json
import time
from contextlib import asynccontextmanager
from time import monotonic

import pytest
from structlog.testing import capture_logs

from shf.brokers.errors import NonRetryableBrokerError
from shf.config import SubscriptionConfig
from shf.core.states import WorkerState
from shf.delivery.rate_limiter import RateLimiter
from shf.delivery.replicas import coordinator as coordinator_module
from shf.delivery.replicas.coordinator import ReplicaCoordinator
from shf.delivery.replicas.heartbeat import hash_endpoint
from shf.delivery.replicas.replica import CoordinatedReplica

ENDPOINT = "http://user:password@127.0.0.1:1/hook?token=secret"
OTHER_ENDPOINT = "http://127.0.0.1:1/other"
ORIGIN_A, ORIGIN_B, ORIGIN_C = (f"http://127.0.0.1:{port}" for port in (1, 2, 3))


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    for name in "JOIN_DELAY", "HEARTBEAT_INTERVAL", "RETRY_DELAY":
        monkeypatch.setattr(coordinator_module, name, 0.05)


def run_async(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), 20))

    return run


async def wait_until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


class FakeBroker:
    """Also the store of every subscription."""

    def __init__(self):
        self.listeners = []
        self.heartbeats = []
        self.saved_values = []
        self.heartbeat_error = self.store_error = None
        self.is_publishing_blocked = False

    async def exchange_heartbeats(self, outgoing, receive):
        self.listeners.append(receive)
        try:
            while self.heartbeat_error is None:
                payload = await outgoing.get()
                if not self.is_publishing_blocked:
                    self.broadcast(payload)
            raise self.heartbeat_error
        finally:
            self.listeners.remove(receive)

    def broadcast(self, payload):
        self.heartbeats.append(payload)
        for receive in self.listeners:
            receive(payload)

    async def load(self):
        return self.saved_values[-1] if self.saved_values else None

    async def save(self, value):
        if self.store_error:
            raise self.store_error
        if self.is_publishing_blocked:
            await asyncio.Future()
        self.saved_values.append(value)


class Process:
    def __init__(self, broker):
        self.broker = broker
        self.coordinator = ReplicaCoordinator("nats", broker)
        self.is_connected = True
        self.replica_task = None

    async def start_worker(self, **settings):
        await cancel_task(self.replica_task)
        if "requests" not in settings:
            settings.setdefault("endpoint", ENDPOINT)
        subscription = SubscriptionConfig(subject="orders", **settings)
        self.coordinator.reconfigure([subscription])
        self.limiter = RateLimiter(subscription.rate_limit, subscription.burst)
        self.replica = CoordinatedReplica(subscription, self.limiter, self.coordinator, self.broker)
        self.replica_task = asyncio.create_task(self.replica.run(lambda: self.is_connected, on_command=None))

    async def acquire_permits(self, max_count=1000):
        """Return how many permits are available now, after waiting only for their reservations."""
        await self.replica.wait_until_active()
        count = 0
        while count < max_count and (delay := self.limiter.try_acquire(monotonic())) < 0.1:
            count += not delay
            await asyncio.sleep(delay)
        return count

    @property
    def retry_after_delay(self):
        return max(0, self.limiter.retry_after_deadline - monotonic())

    def get_retry_after_delays(self):
        """Return the delays by origin ("" for the whole subscription), rounded to 10 seconds."""
        deadlines = self.limiter.origin_deadlines | {"": self.limiter.retry_after_deadline}
        now = monotonic()
        return {origin: round(deadline - now, -1) for origin, deadline in deadlines.items() if deadline > now}


async def cancel_task(task):
    if task:
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.exception() is None


@asynccontextmanager
async def run_process(broker, *, expect_standby=False, **settings):
    """Leaving the context is like a kill: the peers are not told."""
    process = Process(broker)
    heartbeat_task = asyncio.create_task(process.coordinator.run())
    try:
        await process.start_worker(**settings)
        await (
            wait_until(process.replica.get_blocker) if expect_standby else process.replica.wait_until_active()
        )
        yield process
    finally:
        await cancel_task(process.replica_task)
        await cancel_task(heartbeat_task)


@run_async
async def test_replicas_divide_rate_and_leaving_process_returns_its_share():
    broker = FakeBroker()
    async with run_process(broker) as first, run_process(broker) as second:
        assert [round(process.limiter.interval, 1) for process in (first, second)] == [0.2, 0.2]
        await second.coordinator.announce_shutdown()
        await wait_until(lambda: first.limiter.interval < 0.15)


@run_async
async def test_replica_that_never_runs_is_not_announced():
    broker = FakeBroker()
    async with run_process(broker) as process:
        unused = SubscriptionConfig(subject="unused", endpoint=ENDPOINT)
        CoordinatedReplica(unused, RateLimiter(None, 1), process.coordinator, broker)
        heartbeat_count = len(broker.heartbeats)
        await wait_until(lambda: len(broker.heartbeats) > heartbeat_count + 1)
    assert not any(b"unused" in payload for payload in broker.heartbeats)


@run_async
async def test_reload_and_resume_do_not_repeat_join_delay(monkeypatch):
    async with run_process(FakeBroker()) as process:
        monkeypatch.setattr(coordinator_module, "JOIN_DELAY", 1000)
        for settings in {"paused": True}, {}, {"endpoint": OTHER_ENDPOINT}:
            await process.start_worker(**settings)
            await process.replica.wait_until_active()


@run_async
async def test_broker_that_takes_no_publishes_does_not_block_permits():
    broker = FakeBroker()
    broker.is_publishing_blocked = True
    async with run_process(broker, rate_limit="1/1m") as process:
        assert await process.acquire_permits() == 1


@run_async
async def test_refused_login_keeps_share_and_is_retried_without_long_delay():
    broker = FakeBroker()
    async with run_process(broker) as process, run_process(broker):
        process.is_connected = False
        listener = broker.listeners[0]
        broker.heartbeat_error = NonRetryableBrokerError("wrong password")
        await wait_until(lambda: not broker.listeners)
        broker.heartbeat_error = None
        await wait_until(lambda: listener in broker.listeners)
        assert round(process.limiter.interval, 1) == 0.2


@run_async
async def test_denied_heartbeats_and_store_are_each_logged_once():
    broker = FakeBroker()
    broker.heartbeat_error = broker.store_error = NonRetryableBrokerError("denied")
    with capture_logs() as logs:
        async with run_process(broker, rate_limit="1/1m", burst=3) as process:
            assert await process.acquire_permits() == 3
            await process.start_worker(rate_limit="1/1m", burst=2)
            assert await process.acquire_permits() == 2
    assert [record["event"] for record in logs] == ["rate limits are per process", "rate state not stored"]


@run_async
async def test_retry_after_reaches_only_same_endpoint_and_is_capped():
    broker, settings = FakeBroker(), {"queue_group": "shared", "rate_limit": "none"}
    async with (
        run_process(broker, **settings) as sender,
        run_process(broker, **settings, endpoint=OTHER_ENDPOINT) as unrelated,
        run_process(broker, **settings, retry={"max": "30s"}) as capped,
    ):
        sender.replica.announce_retry_after(monotonic() + 100)
        await wait_until(lambda: capped.retry_after_delay)
        assert 20 < capped.retry_after_delay <= 30
        assert unrelated.retry_after_delay == 0
    assert not any(
        b"secret" in value or b"password" in value for value in broker.heartbeats + broker.saved_values
    )


@run_async
async def test_new_process_learns_retry_after_from_peer_after_its_sender_is_gone():
    broker = FakeBroker()
    broker.store_error = NonRetryableBrokerError("denied")
    async with run_process(broker) as peer:
        async with run_process(broker) as sender:
            sender.replica.announce_retry_after(monotonic() + 100)
            await wait_until(lambda: peer.retry_after_delay)
        async with run_process(broker) as new:
            assert 90 < new.retry_after_delay < 101


@run_async
async def test_retry_after_received_just_before_leaving_reaches_peer():
    broker = FakeBroker()
    async with run_process(broker) as peer, run_process(broker) as sender:
        sender.replica.announce_retry_after(monotonic() + 100)
        await sender.coordinator.announce_shutdown()
        await wait_until(lambda: peer.limiter.interval < 0.15)
        assert 90 < peer.retry_after_delay < 101


@pytest.mark.parametrize(("endpoint", "is_applied"), [(ENDPOINT, True), (OTHER_ENDPOINT, False)])
@run_async
async def test_long_retry_after_survives_restart_with_same_endpoint(endpoint, is_applied):
    broker = FakeBroker()
    async with run_process(broker) as process:
        process.replica.announce_retry_after(monotonic() + 100)
    async with run_process(broker, endpoint=endpoint) as process:
        assert (90 < process.retry_after_delay < 101) == is_applied


def build_queue_settings(*origins):
    return {"requests": {"allow_urls": origins}, "rate_limit": "none"}


@run_async
async def test_retry_after_of_each_origin_reaches_peers_that_have_that_origin_and_is_capped():
    broker, settings = FakeBroker(), build_queue_settings(ORIGIN_A, ORIGIN_B, ORIGIN_C)
    broker.store_error = NonRetryableBrokerError("denied")
    async with (
        run_process(broker, **settings) as sender,
        run_process(broker, **settings, retry={"max": "60s"}) as capped,
        run_process(broker, **build_queue_settings(ORIGIN_B, ORIGIN_C)) as without_a,
    ):
        sender.replica.announce_retry_after(monotonic() + 100, ORIGIN_A)
        sender.replica.announce_retry_after(monotonic() + 30, ORIGIN_B)
        await wait_until(
            lambda: len(capped.get_retry_after_delays()) == 2 and without_a.get_retry_after_delays()
        )
        assert capped.get_retry_after_delays() == {ORIGIN_A: 60, ORIGIN_B: 30}
        assert without_a.get_retry_after_delays() == {ORIGIN_B: 30}
        async with run_process(broker, **settings) as new:
            assert new.get_retry_after_delays() == {ORIGIN_A: 100, ORIGIN_B: 30}


@pytest.mark.parametrize(
    ("old_origins", "announced_origin", "new_origins", "expected"),
    [
        ([ORIGIN_A, ORIGIN_B], ORIGIN_A, [ORIGIN_A, ORIGIN_B], {ORIGIN_A: 100}),
        ([ORIGIN_A, ORIGIN_B], ORIGIN_A, [ORIGIN_B, ORIGIN_C], {}),
        ([ORIGIN_A, ORIGIN_B], ORIGIN_A, [ORIGIN_A], {"": 100}),
        ([ORIGIN_A, ORIGIN_B], ORIGIN_A, [ORIGIN_B], {}),
        ([ORIGIN_A], "", [ORIGIN_A], {"": 100}),
        ([ORIGIN_A], "", [ORIGIN_A, ORIGIN_B], {ORIGIN_A: 100}),
        ([ORIGIN_A], "", [ORIGIN_B], {}),
    ],
)
@run_async
async def test_retry_after_stays_with_its_origin_after_reload_and_restart(
    old_origins, announced_origin, new_origins, expected
):
    broker = FakeBroker()
    async with run_process(broker, **build_queue_settings(*old_origins)) as process:
        process.replica.announce_retry_after(monotonic() + 100, announced_origin)
        await process.start_worker(**build_queue_settings(*new_origins))
        await process.replica.wait_until_active()
        assert process.get_retry_after_delays() == expected
    async with run_process(broker, **build_queue_settings(*new_origins)) as process:
        assert process.get_retry_after_delays() == expected


@run_async
async def test_concurrent_retry_afters_of_two_origins_are_both_stored():
    broker, settings = FakeBroker(), build_queue_settings(ORIGIN_A, ORIGIN_B)
    async with run_process(broker, **settings) as first, run_process(broker, **settings) as second:
        first.replica.announce_retry_after(monotonic() + 100, ORIGIN_A)
        second.replica.announce_retry_after(monotonic() + 50, ORIGIN_B)
        await wait_until(lambda: first.get_retry_after_delays() and second.get_retry_after_delays())
    async with run_process(broker, **settings) as process:
        assert process.get_retry_after_delays() == {ORIGIN_A: 100, ORIGIN_B: 50}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (100, {}),
        ([100], {}),
        ({ORIGIN_A: "x", ORIGIN_B: 50, "": float("nan"), ORIGIN_C: 50}, {ORIGIN_B: 50}),
        ({ORIGIN_A: 3600, ORIGIN_B: -1}, {ORIGIN_A: 60}),
    ],
    ids=["number", "list", "malformed and unknown entries", "capped and expired"],
)
@run_async
async def test_only_valid_stored_retry_afters_are_restored(stored, expected):
    broker, settings = FakeBroker(), build_queue_settings(ORIGIN_A, ORIGIN_B)
    fields = {"time": time.time(), "retry_after": stored, "endpoint": hash_endpoint("", "s"), "salt": "s"}
    broker.saved_values.append(json.dumps(fields).encode())
    async with run_process(broker, **settings, retry={"max": "60s"}) as process:
        assert process.get_retry_after_delays() == expected


@run_async
async def test_rolling_reload_changes_endpoint():
    broker = FakeBroker()
    async with run_process(broker) as older, run_process(broker) as newer:
        await older.start_worker(endpoint=OTHER_ENDPOINT)
        await newer.replica_task
        await newer.start_worker()
        assert (await get_blocker(newer)).state == WorkerState.STANDBY
        await wait_until(lambda: older.limiter.interval < 0.15)
        await newer.start_worker(endpoint=OTHER_ENDPOINT)
        await newer.replica.wait_until_active()
        assert older.replica.get_blocker() is None


async def get_blocker(process):
    await wait_until(process.replica.get_blocker)
    return process.replica.get_blocker()


@run_async
async def test_standby_starts_when_older_process_removes_subscription():
    broker = FakeBroker()
    async with (
        run_process(broker, paused=True) as older,
        run_process(broker, endpoint=OTHER_ENDPOINT, expect_standby=True) as standby,
    ):
        older.coordinator.reconfigure([])
        await cancel_task(older.replica_task)
        await standby.replica.wait_until_active()


@pytest.mark.parametrize("settings", [{}, {"rate_limit": "none"}, {"rate_limit": "1000/1s", "burst": 500}])
@run_async
async def test_fast_rate_and_short_retry_after_are_not_stored(settings):
    broker = FakeBroker()
    async with run_process(broker, **settings) as process:
        await process.acquire_permits(500 if settings else 1)
        process.replica.announce_retry_after(monotonic() + 1)
    assert broker.saved_values == []


@run_async
async def test_permit_is_stored_before_it_is_issued():
    broker = FakeBroker()
    async with run_process(broker, rate_limit="1/1m") as process:
        assert await process.acquire_permits(1) == 1
        assert len(broker.saved_values) == 1


@run_async
async def test_restarts_do_not_refill_burst():
    broker, counts = FakeBroker(), []
    for max_count in 2, 1000, 1000:
        async with run_process(broker, rate_limit="1/1m", burst=5) as process:
            counts.append(await process.acquire_permits(max_count))
    # The last permit of the burst is delayed by the reservation margin.
    assert counts[0] == 2
    assert 4 <= sum(counts) <= 5


@run_async
async def test_new_leader_continues_rate_of_former_leader():
    broker, settings = FakeBroker(), {"rate_limit": "1/1m", "ordering": "strict"}
    async with run_process(broker, **settings) as leader, run_process(broker, **settings) as follower:
        assert await leader.acquire_permits() == 1
        assert await follower.acquire_permits() == 0


@pytest.mark.parametrize(
    ("value", "max_delay"),
    [
        ({"next_permit": 3600}, 67),
        ({"next_permit": 60, "time": 1e12}, 67),
        ({"next_permit": 60, "time": 0}, 0),
        ({"next_permit": float("nan"), "retry_after": "x"}, 0),
        ({"time": None}, 0),
    ],
    ids=["slower config", "clock ahead", "expired", "malformed", "no time"],
)
@run_async
async def test_stored_value_delays_by_at_most_one_interval(value, max_delay):
    broker = FakeBroker()
    broker.saved_values.append(json.dumps({"time": time.time()} | value).encode())
    async with run_process(broker, rate_limit="1/1m") as process:
        assert max_delay - 10 < process.limiter.try_acquire(monotonic()) < max_delay + 0.1
