"""Bad messages never stall good ones, however many there are and whatever they draw."""

import asyncio
import random

import pytest

from shf.config import BatchConfig
from shf.core.models import DeliveryResult, ErrorKind, Message
from shf.core.states import WorkerState
from shf.delivery.batch import Batch
from shf.delivery.payloads import MAX_LOADED_BYTES
from tests.harness.memory_system import MemorySystem

GOOD, BAD = b'"good"', b'"bad"'
BAD_RESPONSES = [503, 429, 504, 500, 400, ErrorKind.CONNECTION_LOST, ErrorKind.TIMEOUT]


def fail_bad_messages(response):
    return lambda message: response if message.payload.startswith(BAD) else 200


@pytest.mark.parametrize("response", BAD_RESPONSES, ids=str)
@pytest.mark.parametrize(
    ("bad_count", "timeout"), [(100, 10), (3000, 30), pytest.param(10_000, 40, marks=pytest.mark.slow)]
)
async def test_good_messages_get_past_a_run_of_bad_ones(response, bad_count, timeout):
    async with MemorySystem(fail_bad_messages(response)) as system:
        system.publish([BAD] * bad_count)
        await system.wait_for_delivery(system.publish([GOOD] * 50), timeout)


@pytest.mark.parametrize("response", [503, ErrorKind.TIMEOUT], ids=str)
@pytest.mark.parametrize(
    "settings",
    [{"concurrency": 1}, {"rate_limit": "10/1s"}, {"batch": {"max_messages": 20}}, {"can_reload": False}],
    ids=str,
)
@pytest.mark.slow
async def test_good_messages_get_past_a_run_with_other_settings(response, settings):
    async with MemorySystem(fail_bad_messages(response), **settings) as system:
        system.publish([BAD] * 2000)
        await system.wait_for_delivery(system.publish([GOOD] * 50), 200)


@pytest.mark.parametrize("can_reload", [True, False])
@pytest.mark.slow
async def test_run_of_large_bad_messages_is_passed_in_bounded_memory(can_reload):
    async with MemorySystem(fail_bad_messages(503), can_reload=can_reload) as system:
        system.publish([BAD.ljust(100_000)] * 10_000)
        await system.wait_for_delivery(system.publish([GOOD.ljust(100_000)] * 50), 60)

        assert system.broker.consumer.peak_loaded_bytes < 2 * MAX_LOADED_BYTES


@pytest.mark.parametrize("response", [503, ErrorKind.TIMEOUT], ids=str)
@pytest.mark.slow
async def test_later_traffic_flows_after_each_of_several_runs(response):
    async with MemorySystem(fail_bad_messages(response)) as system:
        for _ in range(2):
            system.publish([BAD] * 10_000)
            await system.wait_for_delivery(system.publish([GOOD] * 50), 120)
            await asyncio.sleep(120)
            await system.wait_for_delivery(system.publish([GOOD] * 1000), 30)


async def test_good_messages_between_two_runs_are_found():
    async with MemorySystem(fail_bad_messages(503)) as system:
        system.publish([BAD] * 300)
        good_keys = system.publish([GOOD] * 50)
        system.publish([BAD] * 300)
        await system.wait_for_delivery(good_keys, 900)


@pytest.mark.parametrize("response", [500, 503])
@pytest.mark.parametrize("seed", range(4))
async def test_waiting_poison_messages_do_not_prolong_an_outage(response, seed):
    retry = {"initial": 0.1, "max": 0.5}
    async with MemorySystem(fail_bad_messages(response), seed=seed, retry=retry) as system:
        system.publish([BAD, *[GOOD] * 9] * 300)
        await system.wait_until(lambda: len(system.delivery_times) > 1500, 60)

        system.respond = lambda _: ErrorKind.REFUSED
        await asyncio.sleep(0.1)
        system.respond = fail_bad_messages(response)
        delivered_count = len(system.delivery_times)

        await system.wait_until(lambda: len(system.delivery_times) > delivered_count, 2)


async def measure_delivery_time(bad_fraction, response, concurrency):
    rng = random.Random(1)
    async with MemorySystem(fail_bad_messages(response), latency=0.02, concurrency=concurrency) as system:
        started_at, good_keys = system.now, []
        while len(good_keys) < 50 * concurrency:
            if rng.random() < bad_fraction:
                system.publish([BAD])
            else:
                good_keys += system.publish([GOOD])
        await system.wait_for_delivery(good_keys, 600)
        return max(system.delivery_times.values()) - started_at


@pytest.mark.parametrize("response", [503, 500])
@pytest.mark.parametrize("bad_fraction", [0.1, 0.3, 0.5])
@pytest.mark.parametrize("concurrency", [4, 64])
@pytest.mark.slow
async def test_scattered_bad_messages_barely_slow_good_ones(response, bad_fraction, concurrency):
    baseline = await measure_delivery_time(0, response, concurrency=concurrency)

    assert (
        await measure_delivery_time(bad_fraction, response, concurrency=concurrency)
        < (1.1 + 1.5 * bad_fraction) * baseline
    )


@pytest.mark.parametrize("response", BAD_RESPONSES, ids=str)
@pytest.mark.parametrize("settings", [{}, {"concurrency": 1}, {"rate_limit": "10/1s"}], ids=str)
@pytest.mark.parametrize("layout", ["first", "scattered"])
async def test_ten_bad_messages_in_a_backlog_reach_max_attempts(response, settings, layout):
    payloads = [BAD] * 10 + [GOOD] * 100 if layout == "first" else ([BAD] + [GOOD] * 10) * 10
    async with MemorySystem(fail_bad_messages(response), retry={"max_attempts": 3}, **settings) as system:
        system.publish(payloads)
        await system.wait_until_finished(300)

    assert [
        (dead_letter.message.payload, dead_letter.message.attempt)
        for dead_letter in system.broker.dead_letters
    ] == [(BAD, 3)] * 10


@pytest.mark.parametrize("response", [503, 429, 500])
async def test_bad_message_in_every_batch_does_not_stop_the_others(response):
    async with MemorySystem(fail_bad_messages(response), batch={"max_messages": 10}) as system:
        keys = system.publish(([GOOD] * 5 + [BAD] + [GOOD] * 4) * 20)
        await system.wait_for_delivery([key for index, key in enumerate(keys) if index % 10 != 5], 60)


async def test_small_batch_that_keeps_drawing_429_is_split():
    async with MemorySystem(fail_bad_messages(429), batch={"max_messages": 10}) as system:
        await system.wait_for_delivery(system.publish([BAD, GOOD, GOOD])[1:], 60)


async def test_origin_that_is_down_does_not_stop_another():
    def respond(message):
        return ErrorKind.REFUSED if message.subject == "down" else 200

    async with MemorySystem(respond, origins=("down", "up")) as system:
        delayed_keys = system.publish([GOOD] * 15_000, "down")
        await system.wait_for_delivery(system.publish([GOOD] * 20, "up"), 5)
        await asyncio.sleep(60)
        assert (system.status.state, system.status.reason[:10]) == (WorkerState.ENDPOINT_DOWN, "down since")
        assert len(system.requests) < 120

        system.respond = lambda _: 200
        await system.wait_for_delivery(delayed_keys, 60)


async def test_blocked_key_does_not_stop_other_keys_and_memory_is_bounded():
    async with MemorySystem(fail_bad_messages(500), ordering="subject") as system:
        blocked_keys = system.publish([BAD] + [GOOD.ljust(10_000)] * 30_000, "blocked")
        await system.wait_for_delivery(system.publish([GOOD] * 5, "other"), 5)
        assert system.broker.consumer.peak_loaded_bytes < 2 * MAX_LOADED_BYTES

        system.respond = lambda _: 200
        await system.wait_for_delivery(blocked_keys[:4000], 120)
        assert list(system.delivery_times)[5:4005] == blocked_keys[:4000]


async def test_ordering_buffer_is_bounded_where_payloads_cannot_be_reloaded(log_lines):
    async with MemorySystem(fail_bad_messages(500), ordering="subject", can_reload=False) as system:
        system.publish([BAD] + [GOOD.ljust(10_000)] * 30_000)
        await asyncio.sleep(10)

        assert system.broker.consumer.peak_loaded_bytes < 2 * MAX_LOADED_BYTES
        assert "the ordering buffer is full" in system.status.reason
        assert "ordering buffer full" in [line["event"] for line in log_lines]


@pytest.mark.parametrize("response", [503, 500, ErrorKind.TIMEOUT], ids=str)
@pytest.mark.parametrize(
    ("payloads", "settings"),
    [
        ([BAD] * 100 + [GOOD] * 50, {}),
        ([BAD] * 10 + [GOOD] * 5, {"rate_limit": "10/1s"}),
        ([GOOD] * 50 + [BAD] * 10, {}),
    ],
    ids=["skipped", "few good", "last"],
)
async def test_run_of_bad_messages_reaches_max_attempts(response, payloads, settings):
    async with MemorySystem(fail_bad_messages(response), retry={"max_attempts": 3}, **settings) as system:
        system.publish(payloads)
        await system.wait_until_finished(600 if response is ErrorKind.TIMEOUT else 30)

    assert len(system.broker.dead_letters) == payloads.count(BAD)


@pytest.mark.parametrize("response", [500, 400])
@pytest.mark.parametrize("bad_count", [100, 3000])
@pytest.mark.slow
async def test_retries_take_at_most_half_of_the_permits_while_new_messages_wait(response, bad_count):
    async with MemorySystem(fail_bad_messages(response), rate_limit="10/1s", retry={"max": 5}) as system:
        system.publish([BAD] * bad_count)
        await system.wait_for_delivery(system.publish([GOOD] * 50), 2.1 * (bad_count + 50) / 10)


async def test_retry_after_of_one_origin_does_not_stop_another():
    def respond(message):
        return DeliveryResult(429, retry_after="120") if message.subject == "busy" else 200

    async with MemorySystem(respond, origins=("busy", "idle")) as system:
        delayed_keys = system.publish([GOOD], "busy")
        await asyncio.sleep(1)
        system.respond = lambda _: 200
        delayed_keys += system.publish([GOOD] * 100, "busy")
        await system.wait_for_delivery(system.publish([GOOD] * 20, "idle"), 1)
        assert system.status.reason.startswith("busy until")

        await system.wait_for_delivery(delayed_keys, 125)
        assert min(system.delivery_times[key] for key in delayed_keys) > 120


def test_batch_is_unloaded_while_any_member_is():
    members = [Message("orders", GOOD, (), None, None, str(index), 1) for index in range(3)]
    members[1].payload, members[1].is_unloaded = b"", True
    batch = Batch(members, BatchConfig())

    assert not batch.pop_member().is_unloaded
    assert batch.is_unloaded
