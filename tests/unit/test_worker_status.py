"""Status names the cause of a stall, and a worker that crashes is restarted."""

import asyncio

import pytest

from shf.core.models import ErrorKind
from shf.core.states import WorkerState
from tests.harness.memory_system import MemorySystem


@pytest.mark.parametrize(
    ("status", "settings"), [(500, {"rate_limit": "2/1s"}), (422, {"dead_letter": {"on_status": [422]}})]
)
async def test_failing_lasts_while_most_recent_requests_fail(status, settings):
    async with MemorySystem(lambda _: status, **settings) as system:
        for _ in range(10):
            system.publish([b"order"])
            await asyncio.sleep(0.5)
        assert (system.status.state, system.status.state.severity) == (WorkerState.FAILING, "bad")
        assert system.status.reason.endswith(f"most often: status {status}")

        system.respond = lambda _: 200
        await asyncio.sleep(32)
        assert system.status.state is WorkerState.IDLE


async def test_minority_of_failures_is_not_failing():
    async with MemorySystem(lambda message: int(message.payload), retry={"schedule": [3600]}) as system:
        system.publish([b"200", b"200", b"200", b"500", b"500"])
        await asyncio.sleep(1)

        assert system.status.state is WorkerState.IDLE


async def test_blocked_names_up_to_ten_keys_with_their_causes():
    async with MemorySystem(lambda message: int(message.payload), ordering="subject") as system:
        for index in range(12):
            system.publish([b"400" if index else b"409"] * (20 - index), f"key-{index}")
        system.publish([b"200"] * 1000, "moving")
        await asyncio.sleep(2)

        assert system.status.state is WorkerState.BLOCKED
        first, *others, last = system.status.reason.split("; ")
        assert first == "key key-0: message 1 waits for attempt 3 after status 409, with 19 behind it"
        assert [part.split(":")[0] for part in others] == [f"key key-{index}" for index in range(1, 10)]
        assert last == "and 2 more keys"


async def test_outage_is_named_after_its_cause():
    async with MemorySystem(lambda _: ErrorKind.NO_FILE_DESCRIPTOR) as system:
        system.publish([b"order"])
        await asyncio.sleep(1)

        assert (system.status.state, system.status.is_endpoint_up) == (WorkerState.NO_FILE_DESCRIPTOR, False)


@pytest.mark.parametrize("settings", [{}, {"batch": {"max_messages": 5}}, {"ordering": "subject"}], ids=str)
@pytest.mark.parametrize("location", ["consumer", "handler"])
async def test_crashed_worker_restarts_and_repeats_nothing(settings, location, log_lines):
    def raise_once(_):
        system.respond = lambda _: 200
        raise RuntimeError("injected")

    async with MemorySystem(latency=0.1, concurrency=4, **settings) as system:
        system.publish([b"1"] * 200)
        await asyncio.sleep(0.3)
        if location == "consumer":
            system.broker.consumer.fail(RuntimeError("injected"))
        else:
            system.respond = raise_once
        await system.wait_until(lambda: system.status.state is WorkerState.CRASHED, 1)
        await system.wait_until_finished(60)
        assert system.status.state is WorkerState.IDLE

    (crash,) = [line for line in log_lines if line["event"] == "worker crashed"]
    assert "RuntimeError: injected" in crash["exception"]
    log_lines.remove(crash)


async def test_crash_loop_backs_off(log_lines):
    async with MemorySystem(lambda _: 1 / 0) as system:
        system.publish([b"1"])
        await asyncio.sleep(100)

    delays = [line["next_try"] for line in log_lines if line["event"] == "worker crashed"]
    assert delays[:8] == [f"in {delay}s" for delay in (0.5, 1, 2, 4, 8, 16, 30, 30)]
    log_lines.clear()
