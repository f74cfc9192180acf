"""Ordering allows duplicates, but never sends a message before its predecessor has succeeded."""

import collections
import random
import signal

import pytest

from tests.harness import BROKERS, HANG, RESET, Response, generate_payloads, holds_for_duration, wait_until

KEYED_ORDERING = {"ordering": "header:Key", "lease": "2s"}


@pytest.fixture(params=[kind for kind in BROKERS if kind != "rabbitmq"])
def broker_kind(request):
    return request.param


def publish_runs(system, keys):
    """Publish a run for each (key, length) in `keys`. Bodies are `key:number`, numbered within the key."""
    counts, bodies = collections.Counter(), []
    for key, length in keys:
        run = [f"{key}:{counts[key] + offset}".encode() for offset in range(length)]
        counts[key] += length
        bodies += system.publish(run, {"Key": key})
    return bodies


def find_out_of_order(requests):
    """Return the bodies that were sent before the previous message of their key had succeeded."""
    delivered_counts, out_of_order = collections.Counter(), []
    for request in requests:
        key, number = request.body.split(b":")
        if int(number) > delivered_counts[key]:
            out_of_order.append(request.body)
        elif int(number) == delivered_counts[key] and request.status == 200:
            delivered_counts[key] += 1
    return out_of_order


def start_standby(system):
    standby = system.start()
    standby.wait_for_log("standby")
    return standby


def test_strict_ordering_sends_one_message_at_a_time_across_retries(system):
    bodies = publish_runs(system, [("a", 600)])
    system.endpoint.respond = lambda request: (
        500 if request.body.endswith(b"00") and request.occurrence < 3 else 200
    )
    system.drain(ordering="strict", retry={"initial": "10ms"})
    assert system.endpoint.delivered == bodies
    assert [request.attempt for request in system.endpoint.get_requests(b"a:300")] == [1, 2, 3]
    assert system.endpoint.peak_concurrency == 1


def test_failing_message_blocks_only_its_key(system):
    bodies = publish_runs(system, [(key, 10) for _ in range(3) for key in "abcde"])
    keyless = system.publish([b"none:0", b"none:1"])
    system.endpoint.respond = lambda request: (
        500 if request.body in (b"c:4", b"none:0") else Response(delay=0.01)
    )
    system.start(**KEYED_ORDERING)
    system.endpoint.wait_for_delivery([body for body in bodies if not body.startswith(b"c")])
    assert system.endpoint.peak_concurrency > 1
    system.endpoint.respond = 200
    system.endpoint.wait_for_delivery(bodies + keyless)
    assert find_out_of_order(system.endpoint.requests) == []
    assert len(system.endpoint.delivered) == len(bodies + keyless)


def test_dead_letter_unblocks_its_key_and_replay_is_appended(system):
    system.publish([b"bad", b"slow", b"last"])
    system.endpoint.respond = lambda request: {b"bad": 500, b"slow": HANG}[request.body]
    system.start(ordering="subject", timeout="60s", retry={"max_attempts": 2})
    system.endpoint.wait_for_requests(3)
    system.run_dead_command("replay", "--all")
    system.endpoint.release()
    system.wait_until_finished()
    assert system.endpoint.bodies == [b"bad", b"bad", b"slow", b"last", b"bad"]


def test_clean_stop_releases_leader_lease_without_duplicates(system):
    bodies = publish_runs(system, [(key, 60) for key in "abc"])
    system.endpoint.respond = 500
    active = system.start(**KEYED_ORDERING | {"lease": "5m"})
    system.endpoint.wait_for_requests(3)
    start_standby(system)
    system.endpoint.respond = Response(delay=0.02)
    wait_until(lambda: len(system.endpoint.delivered) > 20)
    active.stop()
    system.endpoint.wait_for_delivery(bodies)
    assert find_out_of_order(system.endpoint.requests) == []
    assert len(system.endpoint.delivered) == len(bodies)


def test_frozen_leader_loses_lease_and_sends_nothing_after_resuming(system):
    system.endpoint.respond = lambda request: HANG if request.path.endswith("first") else 200
    settings = KEYED_ORDERING | {"queue_group": "shared"}
    first = system.start(**settings, endpoint=system.endpoint.url + "/first", timeout="60s", concurrency=1)
    bodies = publish_runs(system, [(key, 5) for key in "abc"])
    system.endpoint.wait_for_requests(1)
    system.configure(**settings)
    start_standby(system)
    first.send_signal(signal.SIGSTOP)
    system.endpoint.wait_for_delivery(bodies)
    system.endpoint.release()
    request_count = len(system.endpoint.requests)
    first.send_signal(signal.SIGCONT)
    first.wait_for_log("lost the turn")
    assert holds_for_duration(lambda: len(system.endpoint.requests) == request_count, 0.5)
    assert find_out_of_order(system.endpoint.requests[1:]) == []


@pytest.mark.slow
def test_blocked_key_with_40_mb_behind_it_does_not_stop_other_keys(system):
    blocked = system.publish([body.ljust(100_000) for body in generate_payloads(400)], {"Key": "blocked"})
    others = system.publish([b"other"], {"Key": "other"})
    system.endpoint.respond = lambda request: 200 if request.body in others else 500
    system.configure(**KEYED_ORDERING | {"lease": "30s"})
    daemon = system.start()

    system.endpoint.wait_for_delivery(others)
    assert set(system.endpoint.bodies) == {blocked[0], *others}
    system.endpoint.respond = 200

    system.endpoint.wait_for_delivery(blocked)
    assert system.endpoint.delivered == others + blocked
    assert not daemon.get_logs("ordering buffer full")


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_order_holds_across_random_failures_and_kills(system, seed):
    rng = random.Random(seed)
    bodies = publish_runs(system, [(rng.choice("abcdefghijkl"), rng.randint(1, 20)) for _ in range(120)])
    replies = [Response(delay=0.02)] * 30 + [500, 500, 503, RESET]
    response_rng = random.Random(seed)
    system.endpoint.respond = lambda _: response_rng.choice(replies)
    daemons = [system.start(**KEYED_ORDERING, retry={"initial": "10ms"}), system.shf.start()]

    faults = ["kill", "kill", "stop", "broker"]
    rng.shuffle(faults)
    for step, fault in enumerate(faults, start=1):
        wait_until(lambda step=step: len(set(system.endpoint.delivered)) > step * len(bodies) / 6, timeout=60)
        if fault == "broker":
            system.broker.restart()
            continue
        active = max(
            daemons, key=lambda daemon: [line["time"] for line in daemon.get_logs("took the turn")][-1:]
        )
        daemons.remove(active)
        (active.kill if fault == "kill" else active.stop)()
        daemons.append(system.shf.start())

    system.endpoint.wait_for_delivery(bodies, timeout=60)
    assert find_out_of_order(system.endpoint.requests) == []


def test_retry_from_unordered_run_does_not_block_keys(system):
    system.publish([b"left behind"])
    system.endpoint.respond = 500
    unordered = system.start(lease="1s", retry={"schedule": ["1h"]})
    system.endpoint.wait_for_requests(1)
    unordered.stop()
    system.endpoint.respond = 200
    bodies = publish_runs(system, [("a", 3)])
    system.start(**KEYED_ORDERING | {"lease": "1s"})
    system.endpoint.wait_for_delivery(bodies)
    assert system.endpoint.delivered == bodies
