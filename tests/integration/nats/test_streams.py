"""shf finds or creates the stream of a subject, and trims only the streams that it created."""

import pytest

from tests.harness import Endpoint, SystemUnderTest, generate_payloads, holds_for_duration, wait_until


def test_reads_only_subscribed_subject_and_leaves_existing_stream_unchanged(nats, endpoint, shf):
    nats.add_stream("SHOP", ["shop.>"])
    before = nats.get_stream_info("SHOP")["config"]
    for subject in ["shop.orders.eu", "shop.refunds.eu", "shop.orders.us"]:
        nats.publish(subject, b"")

    SystemUnderTest(nats, endpoint, shf, "shop.orders.*").drain()

    assert sorted(request.headers["stan-subject"] for request in endpoint.requests) == [
        "shop.orders.eu",
        "shop.orders.us",
    ]
    assert nats.list_streams() == ["SHOP"], "a subscription without dead letters needs no other stream"
    assert nats.get_stream_info("SHOP")["config"] == before


def test_creates_file_stream_with_discard_new_for_subject_without_stream(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf, "orders.created")
    system.forwarder["nats"]["create_stream"] = {"max_bytes": 1_000_000}
    system.start()

    endpoint.wait_for_delivery(system.publish([b"order"]))

    config = nats.get_stream_info(nats.find_stream(system.subject))["config"]
    expected = {"storage": "file", "retention": "limits", "discard": "new", "max_age": 0, "max_bytes": 10**6}
    assert {key: config[key] for key in expected} == expected


def test_overlapping_subjects_without_stream_both_receive_their_messages(nats, endpoint, shf, enter_context):
    narrow = SystemUnderTest(nats, endpoint, shf, "orders.created")
    wide = SystemUnderTest(nats, enter_context(Endpoint()), shf, "orders.>")
    narrow.start(narrow.build_subscription(), wide.build_subscription(name="all"))

    nats.publish("orders.paid", b"paid")
    nats.publish("orders.created", b"created")

    wide.endpoint.wait_for_delivery([b"paid", b"created"])
    narrow.endpoint.wait_for_delivery([b"created"])
    assert narrow.endpoint.bodies == [b"created"]


@pytest.mark.parametrize(
    ("subject", "nats_config", "overrides", "expected_text"),
    [
        pytest.param("orders", {"create_stream": False}, {}, "orders", id="creation is disabled"),
        pytest.param(">", {}, {}, "stream", id="a new stream would capture API requests"),
        pytest.param("*.created", {}, {}, "stream", id="several streams match"),
        pytest.param("orders", {}, {"stream": "EU"}, "EU", id="the named stream lacks the subject"),
    ],
)
def test_unresolvable_stream_logs_cause_and_creates_nothing(
    nats, endpoint, shf, subject, nats_config, overrides, expected_text
):
    if subject != ">":
        nats.add_stream("EU", ["eu.>"])
        nats.add_stream("US", ["us.>"])
    before = nats.list_streams()
    system = SystemUnderTest(nats, endpoint, shf, subject)
    system.forwarder["nats"] |= nats_config
    system.configure(**overrides)

    assert expected_text in shf.start().wait_for_log("cannot attach")["cause"]
    assert nats.list_streams() == before
    assert not any(nats.list_consumers(stream) for stream in before)


def test_trims_only_old_acked_messages_from_managed_stream(nats, endpoint, shf):
    managed, unmanaged = (
        SystemUnderTest(nats, endpoint, shf, "created.by.shf"),
        SystemUnderTest(nats, endpoint, shf),
    )
    endpoint.respond = lambda request: 500 if request.body == b"failing" else 200
    managed.forwarder["nats"]["create_stream"] = {"keep_delivered": "1s"}
    managed.start(managed.build_subscription(), unmanaged.build_subscription(name="unmanaged"))

    def get_first_sequence(system):
        return nats.get_stream_info(nats.find_stream(system.subject))["state"]["first_seq"]

    unmanaged.publish(generate_payloads(5))
    managed.publish([*generate_payloads(5), b"failing", b"acked, but behind the failing one"])

    wait_until(lambda: get_first_sequence(managed) > 5)
    assert holds_for_duration(
        lambda: (get_first_sequence(managed), get_first_sequence(unmanaged)) == (6, 1), 1.5
    )


def test_trimming_retains_messages_unacked_by_another_consumer(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf, "created.by.shf")
    system.forwarder["nats"]["create_stream"] = {"keep_delivered": "1s"}
    system.start()
    stream = nats.find_stream(system.subject)
    config = {"durable_name": "audit", "ack_policy": "explicit"}
    nats.call_api(f"CONSUMER.DURABLE.CREATE.{stream}.audit", stream_name=stream, config=config)

    endpoint.wait_for_delivery(system.publish(generate_payloads(5)))
    assert holds_for_duration(lambda: nats.get_stream_info(stream)["state"]["messages"] == 5, 3)

    nats.call_api(f"CONSUMER.DELETE.{stream}.audit")
    wait_until(lambda: nats.get_stream_info(stream)["state"]["messages"] == 0)


@pytest.mark.parametrize("retention", ["interest", "workqueue"])
def test_retries_and_dead_letters_work_when_ack_removes_message(nats, endpoint, shf, retention):
    system = SystemUnderTest(nats, endpoint, shf, nats.create_subject(retention=retention))
    endpoint.respond = lambda request: int(request.body) if request.occurrence == 1 else 200
    system.start(dead_letter={"on_status": [400]})

    bodies = system.publish([b"200", b"400", b"500"])
    wait_until(lambda: nats.get_stream_info(nats.find_stream(system.subject))["state"]["messages"] == 0)
    system.run_dead_command("replay", "--all")

    endpoint.wait_for_delivery(bodies)
    assert sorted(endpoint.bodies) == [b"200", b"400", b"400", b"500", b"500"]


def test_overlapping_subscriptions_on_work_queue_are_rejected(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf, nats.create_subject(retention="workqueue"))
    system.configure(system.build_subscription(), system.build_subscription(name="audit"))

    assert "work" in shf.start().wait_for_log("cannot attach")["cause"].lower()
