"""One subscription with several subjects."""

import pytest

from tests.harness import SystemUnderTest
from tests.harness.nats_server import get_server_version

SUBJECTS = ["orders.paid", "refunds.*"]


@pytest.fixture
def system(nats, endpoint, shf):
    nats.require_version(2, 10)
    return SystemUnderTest(nats, endpoint, shf, "unused")


def test_subjects_share_one_consumer_and_one_order(system, nats):
    nats.add_stream("SHOP", ["orders.>", "refunds.>"])
    for subject in ["refunds.eu", "orders.created", "orders.paid", "refunds.us"]:
        nats.publish(subject, subject.encode())
    system.configure(subject=SUBJECTS, ordering="strict")
    assert "3 messages to deliver" in system.shf.run("check", "--connect").output

    system.drain()

    assert system.endpoint.bodies == [b"refunds.eu", b"orders.paid", b"refunds.us"]
    assert len(nats.list_consumers("SHOP")) == 1


def test_created_stream_and_consumer_follow_changes_of_the_list(system, nats):
    for subject, published_subject in [
        ("orders.paid", "orders.paid"),
        (SUBJECTS, "refunds.eu"),
        ("refunds.*", "refunds.us"),
    ]:
        system.drain(subject=subject)
        nats.publish(published_subject, published_subject.encode())
        system.drain()
    nats.publish("orders.paid", b"no longer read")
    system.drain()

    assert system.endpoint.bodies == [b"orders.paid", b"refunds.eu", b"refunds.us"]
    assert len(nats.list_streams()) == 1


@pytest.mark.parametrize(
    ("streams", "expected_text"),
    [
        ({"A": "orders.>", "B": "refunds.>"}, "spans the streams A, B"),
        ({"A": "orders.>"}, "stores orders.>, not refunds.*"),
    ],
)
def test_subjects_outside_one_stream_are_refused(system, nats, streams, expected_text):
    for name, subject in streams.items():
        nats.add_stream(name, [subject])
    system.configure(subject=SUBJECTS)

    assert expected_text in system.shf.run("--drain", expect=1).output


def test_old_server_refuses_the_list_that_it_would_ignore(nats, endpoint, shf):
    if get_server_version() >= (2, 10):
        pytest.skip("requires nats-server 2.9")
    SystemUnderTest(nats, endpoint, shf, "unused").configure(subject=SUBJECTS)

    assert "requires nats-server 2.10" in shf.run("--drain", expect=1).output
