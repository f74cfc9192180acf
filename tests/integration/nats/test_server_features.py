"""Consumer expiry, server-side pauses, schedules and delete markers."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.harness import SystemUnderTest, generate_payloads, wait_until


@pytest.fixture
def expiring_system(nats, endpoint, shf):
    nats.require_version(2, 10)
    nats.add_stream("ORDERS", ["orders"], consumer_limits={"inactive_threshold": 10**9})
    return SystemUnderTest(nats, endpoint, shf, "orders")


def wait_for_expiry(nats):
    wait_until(lambda: not nats.call_api("CONSUMER.NAMES.ORDERS")["consumers"], "the consumer to expire")


@pytest.mark.parametrize("start", ["new", "all"])
def test_expired_consumer_resumes_at_its_position(expiring_system, nats, endpoint, start):
    daemon = expiring_system.start(start=start)
    endpoint.wait_for_delivery(expiring_system.publish([b"before"]))
    daemon.stop()
    wait_for_expiry(nats)
    bodies = expiring_system.publish(generate_payloads(3))
    assert expiring_system.shf.run("status", "--json").json_lines[0]["backlog"] == 3

    expiring_system.drain()

    assert sorted(endpoint.bodies) == [b"before", *bodies]


def test_consumer_that_expires_before_any_message_skips_none(expiring_system, nats, endpoint):
    expiring_system.start(start="new").kill()
    wait_for_expiry(nats)
    expiring_system.publish([b"first"])

    expiring_system.drain()

    assert endpoint.bodies == [b"first"]


def test_loss_after_expiry_at_the_first_sequence_is_logged(nats, endpoint, shf):
    nats.require_version(2, 10)
    nats.add_stream("ORDERS", ["orders"], consumer_limits={"inactive_threshold": 10**9}, max_msgs=10)
    system = SystemUnderTest(nats, endpoint, shf, "orders")
    system.drain()
    wait_for_expiry(nats)
    system.publish(generate_payloads(100))

    assert [line["count"] for line in system.drain().get_logs("entries lost")] == [90]


def test_seek_works_within_the_inactivity_limit_and_survives_expiry(expiring_system, nats, endpoint):
    expiring_system.publish([b"1", b"2", b"3"])
    expiring_system.configure()
    expiring_system.shf.run("seek", "orders", "--to", "3", "--yes")
    wait_for_expiry(nats)

    expiring_system.drain()

    assert endpoint.bodies == [b"3"]


def test_consumer_paused_on_the_server_is_reported(nats, endpoint, shf):
    nats.require_version(2, 11)
    system = SystemUnderTest(nats, endpoint, shf)
    system.drain()
    stream = nats.find_stream(system.subject)
    name = nats.list_consumers(stream)[0]["name"]
    nats.call_api(f"CONSUMER.PAUSE.{stream}.{name}", pause_until="2099-01-01T00:00:00Z")

    (row,) = shf.run("status", "--json").json_lines

    assert (row["state"], row["source"], row["consumer"]) == ("paused", stream, name)
    assert "on the server, until 2099-01-01" in row["reason"]
    assert "paused on the server" in shf.run("check", "--connect").output


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
def test_only_the_due_message_of_a_schedule_is_sent(nats, endpoint, shf, retention):
    nats.require_version(2, 12)
    nats.add_stream("T", ["t.>"], allow_msg_schedules=True, retention=retention)
    system = SystemUnderTest(nats, endpoint, shf, "t.>")
    system.start()
    due_at = (datetime.now(UTC) + timedelta(seconds=1)).isoformat()

    nats.publish("t.schedule", b"due", {"Nats-Schedule": f"@at {due_at}", "Nats-Schedule-Target": "t.due"})

    endpoint.wait_for_delivery([b"due"])
    system.wait_until_finished()
    assert [request.headers["stan-subject"] for request in endpoint.requests] == ["t.due"]


def test_delete_marker_is_not_sent(nats, endpoint, shf):
    nats.require_version(2, 11)
    nats.add_stream("T", ["t.>"], max_age=10**9, allow_msg_ttl=True, subject_delete_marker_ttl=60 * 10**9)
    system = SystemUnderTest(nats, endpoint, shf, "t.>")
    system.start()

    nats.publish("t.a", b"a")

    wait_until(lambda: nats.list_consumers("T")[0]["ack_floor"]["stream_seq"] == 2, "the marker's ack")
    assert endpoint.bodies == [b"a"]
