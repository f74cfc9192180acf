"""Slot migrations, and streams on different nodes. These run only with `--topology cluster`."""

import pytest

from shf.brokers.errors import BrokerConnectionError
from shf.brokers.redis import cluster
from tests.harness import generate_payloads, wait_until
from tests.harness.ports import HOST
from tests.harness.redis_replicated import RECOVERY_TIMEOUT


@pytest.fixture
def system(create_replicated_system):
    return create_replicated_system("cluster")


def count_error_responses(node, code):
    return node.client.info("errorstats").get(f"errorstat_{code}", {"count": 0})["count"]


def build_subscriptions(system, subjects, **overrides):
    return [
        system.build_subscription(name=f"s{index}", durable_name=f"s{index}", subject=subject, **overrides)
        for index, subject in enumerate(subjects)
    ]


def test_slot_migrations_under_load_lose_and_repeat_nothing(system, endpoint):
    broker, subject = system.broker, system.subject
    endpoint.respond = lambda request: (
        422
        if request.body.endswith(b"77")
        else 500
        if request.body.endswith(b"0") and request.attempt == 1
        else 200
    )
    bodies = system.publish(generate_payloads(1000))
    daemon = system.start(rate_limit="200/1s", dead_letter={"on_status": [422]})

    for request_count in (50, 250, 450):
        endpoint.wait_for_requests(request_count)
        source = broker.get_primary(subject)
        source.client.config_resetstat()
        with broker.migrate_slot(subject) as move_key:
            move_key()
            wait_until(lambda source=source: count_error_responses(source, "TRYAGAIN"))
            while move_key():
                pass
            wait_until(lambda source=source: count_error_responses(source, "ASK"))

    system.wait_until_finished()
    assert sorted(endpoint.delivered) == [body for body in bodies if not body.endswith(b"77")]
    assert len(endpoint.requests) == 1100
    assert len(system.list_dead_letters()) == 10
    assert not daemon.get_logs("entries lost") + daemon.get_logs("consumer recreated")


async def test_pipelined_publish_follows_ask_and_moved_in_order(system, open_broker):
    payloads = generate_payloads(301)
    async with open_broker() as (broker, subscription):
        await broker.publish(subscription, None, [], payloads[:1])
        source = system.broker.get_primary(system.subject)

        with system.broker.migrate_slot(system.subject) as move_key:
            move_key()
            await broker.publish(subscription, None, [], payloads[1:101])
        await broker.publish(subscription, None, [], payloads[101:201])
        await broker.publish(subscription, None, [], payloads[201:])

    entries = system.broker.get_client(system.subject).xrange(system.subject)
    assert [fields[b"data"] for _, fields in entries] == payloads
    assert count_error_responses(source, "ASK")


async def test_unfinished_migration_is_reported(system, open_broker, monkeypatch):
    monkeypatch.setattr(cluster, "REDIRECT_TIMEOUT", 0.1)
    system.publish([b"order"])
    async with open_broker() as (broker, subscription):
        with (
            system.broker.migrate_slot(system.subject),
            pytest.raises(BrokerConnectionError, match=r"slot is being migrated \(slot \d+\)"),
        ):
            await broker.validate(subscription)

        assert (await broker.validate(subscription)).backlog.ready_count == 1


@pytest.mark.parametrize("failed_index", range(3))
def test_hung_shard_does_not_stop_subscriptions_on_other_nodes(system, endpoint, enter_context, failed_index):
    broker = system.broker
    for node in broker.nodes:
        node.client.config_set("cluster-require-full-coverage", "no")
    # By port, so that one case fails the node that carries the heartbeats.
    subjects = sorted(broker.create_subject_on_each_primary(), key=lambda name: broker.get_primary(name).port)
    daemon = system.start(*build_subscriptions(system, subjects, rate_limit="100/1s"))
    failed_subject = subjects.pop(failed_index)
    broker.publish(failed_subject, b"before")
    broker.get_replica(failed_subject).kill()

    with broker.get_primary(failed_subject).freeze():
        for subject in subjects:
            bodies = generate_payloads(300, subject)
            broker.publish_many(subject, bodies)
            endpoint.wait_for_delivery(bodies)

    broker.publish(failed_subject, b"after")
    endpoint.wait_for_delivery([b"before", b"after"], timeout=RECOVERY_TIMEOUT)
    assert len(endpoint.requests) == 602
    assert daemon.is_running


def test_commands_work_on_all_nodes_with_any_hash_tag(system, endpoint, shf):
    subjects = [*system.broker.create_subject_on_each_primary(), "{shop}:a", "{shop}:b", "a{}b", "a}b", "a{b"]
    endpoint.respond = lambda request: 500 if request.occurrence <= 2 else 200
    system.configure(*build_subscriptions(system, subjects, retry={"max_attempts": 2}))
    shf.run("check", "--connect")
    daemon = shf.start()
    daemon.wait_for_log("forwarding", count=len(subjects))

    for index, subject in enumerate(subjects):
        shf.run("publish", f"s{index}", stdin=subject.encode())
    wait_until(lambda: len(endpoint.requests) == 2 * len(subjects))
    wait_until(lambda: not any(map(system.broker.count_unfinished, subjects)))
    rows = shf.run("status", "--json").json_lines
    for index in range(len(subjects)):
        system.run_dead_command("replay", "--all", name=f"s{index}")

    endpoint.wait_for_delivery([subject.encode() for subject in subjects])
    assert [row["dead"] for row in rows] == [1] * len(subjects)


def test_node_without_cluster_setting_is_reported(system, shf):
    other_port = system.broker.get_replica(system.subject).port
    for path in ("", "/1"):
        system.forwarder = {"redis": {"url": f"redis://{HOST}:{other_port}{path}"}}
        system.configure()

        assert "set redis.cluster = true" in shf.run(expect=1).stderr
