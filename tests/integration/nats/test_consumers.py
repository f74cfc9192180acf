"""The durable consumer: its start position, config updates, and recreation after a deletion."""

from datetime import UTC, datetime

from tests.harness import Endpoint, SystemUnderTest, generate_payloads


def test_start_position_applies_only_to_first_run(system, enter_context):
    endpoints = {name: enter_context(Endpoint()) for name in ["all", "new", "time"]}
    system.publish([b"1 old"])
    start_time = datetime.now(UTC).isoformat()
    system.publish([b"2 recent"])

    def drain(**start_positions):
        system.drain(
            *(
                system.build_subscription(name=name, endpoint=endpoints[name].url, start=start_position)
                for name, start_position in start_positions.items()
            )
        )

    drain(all="all", new="new", time=start_time)
    system.publish([b"3 while stopped"])
    drain(all="new", new="all", time="new")

    assert {name: sorted(endpoint.bodies) for name, endpoint in endpoints.items()} == {
        "all": [b"1 old", b"2 recent", b"3 while stopped"],
        "time": [b"2 recent", b"3 while stopped"],
        "new": [b"3 while stopped"],
    }


def test_config_change_updates_consumer_and_preserves_position(nats, endpoint, shf):
    nats.add_stream("SHOP", ["shop.>"])
    system = SystemUnderTest(nats, endpoint, shf, "shop.orders")
    system.publish([b"before"])
    system.drain(lease="30s")
    (before,) = nats.list_consumers("SHOP")

    system.publish([b"while stopped"])
    system.start(lease="7s", subject="shop.*", retry={"max_attempts": 3})
    nats.publish("shop.refunds", b"on the wider subject")
    system.wait_until_finished()

    (after,) = nats.list_consumers("SHOP")
    assert sorted(endpoint.bodies) == [b"before", b"on the wider subject", b"while stopped"]
    assert after["name"] == before["name"]
    assert (after["config"]["ack_wait"], after["config"]["filter_subject"]) == (7 * 10**9, "shop.*")
    assert after["config"]["max_deliver"] == -1, "only shf may limit the number of attempts"


def test_changed_name_durable_name_or_queue_group_creates_new_consumer(system, endpoint):
    system.publish([b"order"])
    system.drain()

    for change in [{"durable_name": "other"}, {"queue_group": "other"}, {"name": "other"}]:
        (started,) = system.drain(**change).get_logs("forwarding")
        assert (started["place"], started["waiting"]) == ("new", 1), change

    assert endpoint.bodies == [b"order"] * 4


def test_recreated_consumer_omits_messages_before_start_position(system, endpoint):
    system.publish([b"skipped"])
    daemon = system.start(start="new")

    system.broker.delete_consumer(system.subject)
    system.publish([b"published while it was gone"])

    assert daemon.wait_for_log("consumer recreated")["start"]
    system.wait_until_finished()
    assert endpoint.bodies == [b"published while it was gone"]


def test_recreated_stream_is_read_from_first_message_with_new_idempotency_keys(nats, system, endpoint):
    system.forwarder["nats"]["create_stream"] = False
    daemon = system.start(start="new")
    old_bodies = system.publish(generate_payloads(5, "first stream"))
    system.wait_until_finished()

    stream = nats.find_stream(system.subject)
    nats.call_api(f"STREAM.DELETE.{stream}")
    nats.add_stream(stream, [system.subject])
    new_bodies = system.publish(generate_payloads(8, "second stream"))

    daemon.wait_for_log("consumer recreated")
    system.wait_until_finished()
    assert sorted(endpoint.bodies) == old_bodies + new_bodies
    assert len({request.idempotency_key for request in endpoint.requests}) == len(old_bodies + new_bodies)


def test_max_ack_pending_raised_by_operator_is_preserved(nats, system):
    system.start().stop()
    stream = nats.find_stream(system.subject)
    (consumer,) = nats.call_api(f"CONSUMER.LIST.{stream}")["consumers"]
    update_request = {"stream_name": stream, "config": consumer["config"] | {"max_ack_pending": 500_000}}
    nats.call_api(f"CONSUMER.DURABLE.CREATE.{stream}.{consumer['name']}", **update_request)

    system.start(lease="7s").stop()

    config = nats.call_api(f"CONSUMER.INFO.{stream}.{consumer['name']}")["config"]
    assert (config["max_ack_pending"], config["ack_wait"]) == (500_000, 7 * 10**9)


def test_logs_error_when_retries_reach_max_ack_pending(create_system, endpoint):
    system = create_system(jetstream="limits { max_ack_pending: 10 }")
    endpoint.respond = 500
    system.publish(generate_payloads(15))

    daemon = system.start(retry={"schedule": ["1h"]})

    assert daemon.wait_for_log("too many messages wait for a retry")["limit"] == 10
    assert len(endpoint.requests) == 10
