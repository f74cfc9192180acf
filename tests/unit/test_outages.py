"""An outage makes no dead letters, costs the endpoint few requests, and ends unaided."""

import asyncio
import itertools

import pytest

from shf.core.models import DeliveryResult, ErrorKind
from shf.delivery.circuit_breaker import MAX_PROBE_INTERVAL
from tests.harness.memory_system import MemorySystem

PAYLOAD = b"1"
BREAKER_RESPONSES = [ErrorKind.REFUSED, 429, 502, 503, 504, ErrorKind.TIMEOUT, ErrorKind.CONNECTION_LOST]


async def end_outage_after(system, duration, timeout=60):
    await asyncio.sleep(duration)
    system.respond = lambda _: 200
    await system.wait_until_finished(timeout)


@pytest.mark.parametrize("response", [*BREAKER_RESPONSES, 500, 401, 404], ids=str)
@pytest.mark.parametrize("settings", [{}, {"concurrency": 1}, {"batch": {"max_messages": 10}}], ids=str)
@pytest.mark.parametrize("max_attempts", [1, 3])
@pytest.mark.slow
async def test_backlog_survives_an_outage(response, settings, max_attempts):
    async with MemorySystem(lambda _: response, retry={"max_attempts": max_attempts}, **settings) as system:
        system.publish([PAYLOAD] * 300)
        await end_outage_after(system, 120 if response is ErrorKind.TIMEOUT else 20)

    assert not system.broker.dead_letters


@pytest.mark.parametrize("response", [ErrorKind.REFUSED, ErrorKind.DNS, ErrorKind.TLS, 503], ids=str)
@pytest.mark.parametrize(("message_count", "ordering"), [(1, "none"), (3, "none"), (20, "strict")])
async def test_quiet_subscription_survives_an_outage(response, message_count, ordering):
    async with MemorySystem(lambda _: response, retry={"max_attempts": 1}, ordering=ordering) as system:
        keys = system.publish([PAYLOAD] * message_count)
        await end_outage_after(system, 12)

    assert sorted(system.delivery_times, key=int) == keys
    assert ordering == "none" or list(system.delivery_times) == keys
    assert {request.attempt for request in system.requests} == {1}


@pytest.mark.parametrize(
    ("response", "message_count"),
    [*((response, 6) for response in BREAKER_RESPONSES), (503, 15_000), (ErrorKind.REFUSED, 2000)],
    ids=str,
)
async def test_endpoint_that_is_down_is_only_probed_and_then_slow_starts(response, message_count):
    async with MemorySystem(lambda _: response) as system:
        system.publish([PAYLOAD] * message_count)
        await asyncio.sleep(2 * 3600)
        probe_times = [request.sent_at for request in system.requests]
        await end_outage_after(system, 0, timeout=80)

    assert sum(time < 60 for time in probe_times) < 100
    assert len(probe_times) < 100 + 2 * 3600 / MAX_PROBE_INTERVAL
    assert max(b - a for a, b in itertools.pairwise(probe_times)) < MAX_PROBE_INTERVAL + 0.01
    recovery = [request for request in system.requests if request.response == 200]
    assert sum(request.sent_at < recovery[0].ended_at + 0.004 for request in recovery) <= 4


async def test_slow_start_backs_off_from_an_overloaded_endpoint():
    def respond(_):
        return 503 if sum(request.ended_at is None for request in system.requests[-100:]) >= 10 else 200

    async with MemorySystem(lambda _: 503, retry={"max_attempts": 3}) as system:
        system.publish([PAYLOAD] * 5000)
        await asyncio.sleep(2)
        system.respond = respond
        await system.wait_until_finished(120)

    assert not system.broker.dead_letters
    assert len(system.requests) < 1.3 * 5000


async def test_messages_that_cannot_be_built_do_not_end_an_outage():
    def respond(message):
        return ErrorKind.INVALID_REQUEST if message.payload == b"invalid" else 503

    async with MemorySystem(respond, retry={"max_attempts": 1}, concurrency=1) as system:
        system.publish(([PAYLOAD] * 4 + [b"invalid"]) * 10)
        await end_outage_after(system, 300)

    assert {dead_letter.message.payload for dead_letter in system.broker.dead_letters} == {b"invalid"}


async def test_restarts_during_an_outage_count_no_attempt():
    async with MemorySystem(lambda _: 503, retry={"max_attempts": 2}) as system:
        system.publish([PAYLOAD] * 50)
        for _ in range(3):
            await asyncio.sleep(2)
            system.restart()
        await end_outage_after(system, 2)

    assert {request.attempt for request in system.requests} == {1}


@pytest.mark.parametrize(("response", "settings"), [(500, {}), (503, {"outage": {"on_status": [502]}})])
async def test_single_failing_message_gets_exactly_max_attempts(response, settings):
    async with MemorySystem(lambda _: response, retry={"max_attempts": 3}, **settings) as system:
        system.publish([PAYLOAD])
        await system.wait_until_finished(10)

    assert [request.attempt for request in system.requests] == [1, 2, 3]
    assert system.broker.dead_letters[0].reason == f"max-attempts reached: status {response}"


@pytest.mark.parametrize("response", [503, ErrorKind.REFUSED], ids=str)
async def test_outage_none_counts_every_failure(response):
    async with MemorySystem(lambda _: response, retry={"max_attempts": 2}, outage=None) as system:
        system.publish([PAYLOAD] * 100)
        await system.wait_until_finished(3)

    assert (len(system.broker.dead_letters), len(system.requests)) == (100, 200)


@pytest.mark.parametrize(("response", "dead_count"), [(503, 8), (500, 8), (ErrorKind.REFUSED, 0)], ids=str)
async def test_requests_that_were_sent_count_after_max_wait(response, dead_count):
    async with MemorySystem(lambda _: response, retry={"max_attempts": 2}, outage={"max_wait": 60}) as system:
        system.publish([PAYLOAD] * 8)
        await asyncio.sleep(59)
        assert not system.broker.dead_letters
        await asyncio.sleep(600)

    assert len(system.broker.dead_letters) == dead_count


@pytest.mark.parametrize("response", [503, 500, ErrorKind.REFUSED], ids=str)
@pytest.mark.parametrize("settings", [{}, {"batch": {"max_messages": 4}}], ids=str)
async def test_failure_after_max_age_makes_a_dead_letter_during_an_outage(response, settings):
    async with MemorySystem(lambda _: response, retry={"max_age": 20}, **settings) as system:
        system.publish([PAYLOAD] * 8)
        await asyncio.sleep(19)
        assert not system.broker.dead_letters
        await system.wait_until_finished(30)

    assert {dead_letter.reason.partition(":")[0] for dead_letter in system.broker.dead_letters} == {
        "max-age reached"
    }


async def test_backoff_grows_with_uncounted_failures():
    async with MemorySystem(lambda _: 503, retry={"jitter": 0}) as system:
        system.publish([PAYLOAD])
        await asyncio.sleep(16)

    assert [round(request.sent_at) for request in system.requests] == [0, 1, 3, 7, 15]


async def test_retry_after_also_delays_probes():
    async with MemorySystem(lambda _: DeliveryResult(503, retry_after="100")) as system:
        system.publish([PAYLOAD] * 500)
        await end_outage_after(system, 150, timeout=100)

    assert {request.sent_at // 100 for request in system.requests} == {0, 1, 2}
    assert sum(1 < request.sent_at < 200 for request in system.requests) == 1


@pytest.mark.parametrize("response", [500, 503, ErrorKind.CONNECTION_LOST], ids=str)
@pytest.mark.parametrize("max_attempts", [1, 3])
@pytest.mark.parametrize("message_count", [170, 1000])
@pytest.mark.slow
async def test_slow_responses_from_before_an_outage_do_not_end_it(response, max_attempts, message_count):
    async with MemorySystem(latency=0.8, retry={"max_attempts": max_attempts}) as system:
        system.publish([PAYLOAD] * message_count)
        await asyncio.sleep(0.9)
        system.respond = lambda _: response
        await end_outage_after(system, 30, timeout=120)

    assert not system.broker.dead_letters


@pytest.mark.parametrize("response", [500, 503], ids=str)
@pytest.mark.parametrize("success_count", [1, 100])
async def test_few_successes_during_an_outage_do_not_make_the_backlog_poison(response, success_count):
    async with MemorySystem(lambda _: response, retry={"max_attempts": 3}) as system:
        system.publish([PAYLOAD] * 1000)
        await asyncio.sleep(5)
        responses = itertools.chain([200] * success_count, itertools.repeat(response))
        system.respond = lambda _: next(responses)
        await end_outage_after(system, 100, timeout=400)

    assert not system.broker.dead_letters


@pytest.mark.parametrize("response", [503, ErrorKind.REFUSED], ids=str)
async def test_expired_messages_become_dead_letters_while_new_ones_arrive(response):
    async with MemorySystem(lambda _: response, retry={"max_age": 60}) as system:
        for _ in range(600):
            system.publish([PAYLOAD])
            await asyncio.sleep(1)

    assert 500 < len(system.broker.dead_letters) <= 540


async def test_overdue_messages_do_not_wait_for_the_longest_probe_interval():
    async with MemorySystem(lambda _: 503, retry={"max_attempts": 3}, outage={"max_wait": 2}) as system:
        system.publish([PAYLOAD] * 20)
        await system.wait_until_finished(30)
