"""Failover in a three-node cluster. With `-rP`, pytest shows how soon delivery resumed."""

import asyncio
import itertools
import time
from collections import Counter

import aiormq
import pytest

from shf.brokers.rabbitmq.topology import get_dead_letter_queue_name
from shf.config import load_config
from tests.harness import generate_payloads, wait_until

pytestmark = pytest.mark.topology("cluster")

RECOVERY_TIMEOUT = 120
COUNT_MEMBERS_EXPRESSION = """
lists:usort([length(maps:get(nodes, amqqueue:get_type_state(Q), []))
             || Q <- rabbit_amqqueue:list(), amqqueue:get_exclusive_owner(Q) =:= none])
"""


def respond_by_index(request):
    index = int(request.body.rpartition(b"-")[2])
    if index % 20 == 0:
        return 422
    return 500 if index % 10 == 1 and request.occurrence == 1 else 200


def transfer_leadership(broker, queue, node):
    def try_transfer():
        name = f"'%2F_{queue}'"
        broker.server.evaluate(
            f"catch ra:transfer_leadership({{{name}, node()}}, {{{name}, '{node.node_name}'}})"
        )
        return broker.find_leader(queue) is node

    wait_until(try_transfer)


def print_pauses(endpoint, failed_at, elected_at):
    print(f"new leader after {elected_at - failed_at:.1f} s")
    times = [request.received_at - failed_at for request in endpoint.requests]
    for sent_count, (start, end) in enumerate(itertools.pairwise(times), 1):
        if end > 0 and end - start > 0.5:
            print(f"no request from {start:.1f} s to {end:.1f} s, with {len(times) - sent_count} to go")


@pytest.mark.parametrize(
    ("fault", "leader_index"),
    [("transfer", 0), ("kill", 0), ("kill", 1), ("freeze", 0)],
    ids=["leader changes", "own node dies", "other node dies", "own node stops responding"],
)
def test_failover_loses_nothing_and_repeats_only_retries(system, broker, endpoint, fault, leader_index):
    leader = broker.nodes[leader_index]
    transfer_leadership(broker, system.subject, leader)
    endpoint.respond = respond_by_index
    bodies = system.publish(generate_payloads(1000))
    system.start(
        rate_limit="100/1s", dead_letter={"on_status": [422]}, retry={"schedule": ["1s"] * 9, "jitter": 0}
    )
    endpoint.wait_for_requests(400)

    failed_at = time.monotonic()
    if fault == "transfer":
        transfer_leadership(broker, system.subject, broker.nodes[2])
    else:
        getattr(leader, fault)()
    broker.find_leader(system.subject)
    elected_at = time.monotonic()

    expected_bodies = sorted(set(bodies) - set(bodies[::20]))
    endpoint.wait_for_delivery(expected_bodies, timeout=RECOVERY_TIMEOUT)
    print_pauses(endpoint, failed_at, elected_at)
    system.wait_until_finished(RECOVERY_TIMEOUT)
    repeated_bodies = {body for body, count in Counter(endpoint.delivered).items() if count > 1}
    # RabbitMQ moves a retry between queues at least once, so a failover can duplicate it.
    assert repeated_bodies <= set(bodies[1::10])
    assert len({request.idempotency_key for request in endpoint.requests}) == len(bodies)
    system.forwarder = broker.build_config([broker.server.port])
    system.configure()
    assert len(system.list_dead_letters()) == len(bodies[::20])


def test_dead_letters_are_readable_and_new_queues_replicated_after_node_of_lock_holder_dies(
    system, broker, endpoint
):
    endpoint.respond = 422
    system.publish([b"rejected"])
    system.drain(dead_letter={"on_status": [422]})
    queue = get_dead_letter_queue_name(load_config(system.shf.config_path).subscriptions[0])

    async def kill_node_while_reading():
        async with aiormq.connect(broker.url) as connection:
            channel = await connection.channel()
            await channel.queue_declare(f"{queue}.lock", exclusive=True)
            await channel.basic_get(queue)
            await asyncio.to_thread(broker.server.kill)

    asyncio.run(kill_node_while_reading())
    wait_until(lambda: broker.find_leader(queue) and broker.count_ready(queue))

    endpoint.respond = lambda request: 500 if request.occurrence == 2 else 200
    system.run_dead_command("replay", "--all")
    system.drain()

    assert endpoint.delivered == [b"rejected"]
    assert any(".retry." in name for name in broker.list_queues())
    assert broker.server.evaluate(f"lists:sum({COUNT_MEMBERS_EXPRESSION})") == "3"
