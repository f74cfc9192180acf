"""Heartbeats, membership and the standby decision, without an event loop."""

import itertools
import json
import random

import pytest

from shf.config import SubscriptionConfig
from shf.delivery.replicas.heartbeat import (
    EndpointClaim,
    Heartbeat,
    RetryAfterNotice,
    decode_heartbeat,
    encode_heartbeat,
)
from shf.delivery.replicas.membership import MAX_MISSED_HEARTBEATS, Membership
from shf.delivery.replicas.registration import Registration

ORDERS = frozenset({"orders"})


class Process:
    def __init__(self, process_id, path, joined_at, **settings):
        self.membership = Membership(process_id)
        subscription = SubscriptionConfig(subject="orders", endpoint=f"http://127.0.0.1:1/{path}", **settings)
        self.registration = Registration(subscription, self.membership, joined_at)

    def send_heartbeat(self, receiver):
        claims = {self.registration.key: self.registration.claim}
        receiver.membership.record_heartbeat(Heartbeat(self.membership.process_id, claims=claims))
        receiver.registration.update()


def exchange_heartbeats(*processes):
    for sender, receiver in itertools.permutations(processes, 2):
        sender.send_heartbeat(receiver)


def join(process, *peers):
    exchange_heartbeats(process, *peers)
    process.registration.finish_join()
    exchange_heartbeats(process, *peers)
    return process


def test_only_peers_with_same_storage_id_share_rate():
    membership = Membership("b")
    membership.record_heartbeat(Heartbeat("a", ORDERS))
    membership.record_heartbeat(Heartbeat("c", ORDERS | {"refunds"}))
    positions = [membership.get_rank_and_size(storage_id) for storage_id in ("orders", "refunds", "other")]
    assert positions == [(1, 3), (0, 2), (0, 1)]


def test_peer_expires_after_several_own_heartbeats_return():
    membership = Membership("b")
    membership.record_heartbeat(Heartbeat("a", ORDERS))
    changes = [membership.record_echo(now) for now in range(MAX_MISSED_HEARTBEATS + 1)]
    assert changes == [False] * MAX_MISSED_HEARTBEATS + [True]
    assert membership.get_rank_and_size("orders") == (0, 1)


def test_own_heartbeats_in_quick_succession_do_not_expire_peer():
    membership = Membership("b")
    membership.record_heartbeat(Heartbeat("a", ORDERS))
    assert not any(membership.record_echo(index / 100) for index in range(20))


def test_heartbeat_keeps_fields_of_older_releases():
    heartbeat = Heartbeat(
        "a", ORDERS, True, {"k": EndpointClaim("h", 5, False)}, {"k": {"": RetryAfterNotice(1, 2)}}
    )
    payload = encode_heartbeat(heartbeat)
    assert json.loads(payload).items() >= {"process": "a", "places": ["orders"], "answer": True}.items()
    assert decode_heartbeat(payload) == heartbeat


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xff", b"[]", b"{}", b"[" * 100_000, b'{"process": "a", "places": 1, "answer": true}'],
    ids=range(6),
)
def test_malformed_heartbeat_is_ignored(payload):
    assert decode_heartbeat(payload) is None


@pytest.mark.parametrize(
    "value",
    [
        None,
        1,
        [1],
        {"k": None},
        {"k": []},
        {"k": ["h", -1, False]},
        {"k": [0, 1]},
        {"k": {"": None}},
        {"k": {"": [0, float("nan")]}},
        {"k": {"": [0, 10**400]}},
    ],
    ids=range(10),
)
def test_malformed_new_fields_leave_rate_share_intact(value):
    fields = {
        "process": "a",
        "places": ["orders", []],
        "answer": False,
        "claims": value,
        "retry_after": value,
    }
    assert decode_heartbeat(json.dumps(fields).encode()) == Heartbeat("a", ORDERS)


@pytest.mark.parametrize("joined_at", [2000, 0], ids=["synchronized clocks", "clock behind"])
def test_newer_process_with_different_endpoint_stands_by(joined_at):
    older = join(Process("b", "live", 1000))
    newer = join(Process("a", "copy", joined_at), older)
    assert (older.registration.is_standby, newer.registration.is_standby) == (False, True)
    assert (older.registration.shares_rate, newer.registration.shares_rate) == (True, False)


def test_provisional_claim_does_not_stop_active_process():
    active = join(Process("b", "live", 1000))
    Process("a", "copy", 0).send_heartbeat(active)
    assert not active.registration.is_standby


@pytest.mark.parametrize(
    ("path", "settings"),
    [("live", {}), ("copy", {"queue_group": "stan-http-forwarder"}), ("copy", {"name": "x"})],
)
def test_same_endpoint_or_explicit_queue_group_or_other_name_is_active(path, settings):
    older = join(Process("a", "live", 1000))
    assert not join(Process("b", path, 2000, **settings), older).registration.is_standby


def test_peer_of_older_release_is_assumed_to_have_same_endpoint():
    process = Process("b", "live", 1000)
    process.membership.record_heartbeat(Heartbeat("a", frozenset({process.registration.storage_id})))
    process.registration.finish_join()
    assert (process.registration.is_standby, process.registration.replica_count) == (False, 2)


def test_exactly_one_process_is_active_after_any_interleaving():
    for seed in range(300):
        generator = random.Random(seed)
        processes = [Process(name, name, generator.randrange(3)) for name in "abc"]
        for _ in range(generator.randrange(12)):
            sender, receiver = generator.sample(processes, 2)
            if generator.random() < 0.3:
                sender.registration.finish_join()
            else:
                sender.send_heartbeat(receiver)
        for process in processes:
            process.registration.finish_join()
        exchange_heartbeats(*processes)
        assert [process.registration.is_standby for process in processes].count(False) == 1, seed


def test_repeated_notices_do_not_extend_retry_after_beyond_retry_max():
    registration = Process("a", "live", 0, retry={"max": "5s"}).registration
    for now in range(20):
        registration.record_remote_retry_after(100 + now, RetryAfterNotice(now, 300 - now))
    assert registration.get_retry_after_deadlines(100) == [(105, "")]
