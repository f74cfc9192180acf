"""shf runs with minimal permissions, and its errors name a missing one."""

import json

import pytest

from tests.harness import SystemUnderTest, generate_payloads
from tests.integration.nats.helpers import ADMIN, APP

CONSUME_SUBJECTS = ["$JS.API.CONSUMER.INFO.>", "$JS.API.CONSUMER.MSG.NEXT.>", "$JS.ACK.>"]
LOOKUP_SUBJECTS = ["$JS.API.INFO", "$JS.API.STREAM.NAMES", "$JS.API.STREAM.INFO.*"]
CREATE_CONSUMER_SUBJECTS = ["$JS.API.CONSUMER.CREATE.>", "$JS.API.CONSUMER.DURABLE.CREATE.>"]


@pytest.fixture
def create_permitted_system(create_system):
    """Return a factory of systems in which shf may publish only to `subjects`, except those in `deny`."""

    def create(*subjects, deny=()):
        permissions = {"publish": {"allow": subjects, "deny": deny}, "subscribe": ["_INBOX.>"]}
        users = json.dumps([ADMIN, APP | {"permissions": permissions}])
        system = create_system(
            f"authorization {{ users: {users} }}", login={"user": "admin", "pass": ADMIN["password"]}
        )
        system.forwarder["nats"] |= APP
        return system

    return create


def test_account_without_stream_write_permission_forwards_and_retries(create_permitted_system, endpoint):
    system = create_permitted_system(*CONSUME_SUBJECTS, *LOOKUP_SUBJECTS, *CREATE_CONSUMER_SUBJECTS)
    endpoint.respond = lambda request: 500 if request.occurrence == 1 else 200
    bodies = system.publish(generate_payloads(3))

    daemon = system.drain()

    assert sorted(endpoint.delivered) == bodies
    assert len(daemon.get_logs("cannot record attempts")) == 1
    # One denied request per optional permission, regardless of the number of messages.
    violations = [line for line in system.broker.servers[0].log.splitlines() if "Violation" in line]
    # Heartbeats and the rate state are tried at the start, until the subscription has connected.
    assert len([line for line in violations if "heartbeats" not in line and "SHF_RATE_" not in line]) <= 3


def test_consume_only_account_uses_existing_consumer(create_permitted_system, endpoint):
    system = create_permitted_system(*CONSUME_SUBJECTS)
    stream = system.broker.find_stream(system.subject)
    system.forwarder["nats"] |= ADMIN
    system.drain(stream=stream)
    system.publish([b"order"])

    system.forwarder["nats"] |= APP
    system.drain(stream=stream)

    assert endpoint.bodies == [b"order"]


@pytest.mark.parametrize(
    ("denied_subjects", "expected_text"),
    [
        (CREATE_CONSUMER_SUBJECTS, "CREATE"),
        (["$JS.API.CONSUMER.MSG.NEXT.>"], "MSG.NEXT"),
        (["$JS.ACK.>"], "$JS.ACK"),
    ],
    ids=["create a consumer", "pull", "ack"],
)
def test_error_names_missing_permission(create_permitted_system, shf, denied_subjects, expected_text):
    system = create_permitted_system(">", deny=denied_subjects)
    system.publish([b"order"])
    system.configure()

    cause = shf.start().wait_for_log("cannot attach")["cause"]

    assert "permission" in cause.lower()
    assert expected_text in cause.upper()


def test_exits_with_1_if_no_subscription_is_permitted(create_permitted_system, shf):
    create_permitted_system("nothing.useful").configure()

    assert "permission" in shf.run(expect=1).get_logs("cannot attach")[0]["cause"].lower()


def test_denied_subscription_does_not_stop_another(create_permitted_system, endpoint, shf):
    system = create_permitted_system(
        ">", deny=["$JS.API.CONSUMER.*.PRIVATE.>", "$JS.API.CONSUMER.*.*.PRIVATE.>"]
    )
    system.broker.add_stream("PRIVATE", ["private"])
    system.configure(
        SystemUnderTest(system.broker, endpoint, shf, "private").build_subscription(name="private"),
        system.build_subscription(),
    )

    daemon = shf.start()
    daemon.wait_for_log("cannot attach", subscription="private")

    endpoint.wait_for_delivery(system.publish([b"order"]))
    assert daemon.is_running
