"""A lost connection, with the acks and confirms that were in transit, causes no duplicate."""

import collections

from shf.brokers.rabbitmq.codec import RabbitMQMessage
from shf.brokers.rabbitmq.deduplicator import CopyDeduplicator, RedeliveryDeduplicator, get_fingerprint
from tests.harness import Proxy, generate_payloads


def respond_by_index(request):
    index = int(request.body.rpartition(b"-")[2])
    if index % 5 == 0:
        return 422
    return 500 if index % 2 and request.occurrence == 1 else 200


def test_resets_during_retries_and_dead_lettering_repeat_no_delivery_and_no_dead_letter(
    system, endpoint, enter_context
):
    # The latency keeps confirms in transit at every reset.
    proxy = enter_context(Proxy(system.broker.ports[0], delay=0.005))
    system.forwarder = system.broker.build_config([proxy.port])
    endpoint.respond = respond_by_index
    bodies = system.publish(generate_payloads(600))
    system.start(
        rate_limit="500/1s",
        concurrency=64,
        dead_letter={"on_status": [422]},
        retry={"schedule": ["100ms"] * 20},
    )

    for reset_index in range(11):
        endpoint.wait_for_requests(400 + 38 * reset_index)
        proxy.drop_connections()
    system.wait_until_finished()

    rejected_bodies = bodies[::5]
    delivery_counts = collections.Counter(endpoint.delivered)
    assert delivery_counts.keys() == set(bodies) - set(rejected_bodies)
    assert (delivery_counts.total(), len(system.list_dead_letters())) == (
        len(delivery_counts),
        len(rejected_bodies),
    )


def test_recent_ack_matches_one_redelivery_unless_messages_share_its_fingerprint():
    unique, repeated, also_unacked, also_released = messages = [
        RabbitMQMessage("orders", b"", [], None, None, key, 1, message_id=key) for key in "abcd"
    ]
    deduplicator = RedeliveryDeduplicator()
    deduplicator.release(also_released)

    deduplicator.add_recent_acks(map(get_fingerprint, [*messages, repeated]), [also_unacked])

    assert [deduplicator.pop_acked(message) for message in [*messages, unique]] == [True] + [False] * 4


def test_recent_ack_does_not_match_a_later_message_with_its_id_and_payload():
    acked, later_timestamp, equal = (
        RabbitMQMessage("orders", b"", [], None, timestamp, "key", 1, message_id="tick")
        for timestamp in (1, 2, 1)
    )
    deduplicator = RedeliveryDeduplicator()
    deduplicator.add_recent_acks([get_fingerprint(acked)], [])

    assert not deduplicator.pop_acked(later_timestamp)
    deduplicator.forget_ack(equal)
    assert not deduplicator.pop_acked(equal)


def test_first_copy_to_arrive_is_never_a_duplicate_and_all_others_are():
    deduplicator = CopyDeduplicator()
    prefix = deduplicator.create_prefix()
    first_id, second_id = (deduplicator.format_id(prefix, index) for index in range(2))

    assert not deduplicator.is_duplicate(second_id)
    deduplicator.finish(prefix, may_have_duplicates=True)

    assert [deduplicator.is_duplicate(copy_id) for copy_id in (first_id, second_id, None)] == [
        True,
        False,
        False,
    ]
