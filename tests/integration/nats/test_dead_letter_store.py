"""The streams that hold dead letters and replays."""

import pytest

from tests.harness import JetStream, SystemUnderTest, generate_payloads
from tests.integration.nats.helpers import find_stream


def test_full_store_rejects_dead_letter_and_evicts_nothing(system, endpoint):
    endpoint.respond = 400
    daemon = system.start(dead_letter={"on_status": [400], "max_bytes": 50_000})
    system.publish([b"a" * 20_000, b"b" * 20_000])
    system.wait_until_finished()
    stored = system.list_dead_letters()

    system.publish([b"c" * 20_000])
    daemon.wait_for_log("dead-letter store refuses")
    assert system.list_dead_letters() == stored
    assert system.unfinished_count == 1

    system.run_dead_command("clear", "--yes")
    system.wait_until_finished(timeout=60)
    (dead_letter,) = system.list_dead_letters()
    assert system.run_dead_command("show", dead_letter["id"], "--payload").stdout_bytes == b"c" * 20_000


def test_listing_without_dead_letter_policy_creates_no_stream(nats, system):
    system.configure()
    before = nats.list_streams()

    assert system.list_dead_letters() == []
    assert nats.list_streams() == before


@pytest.mark.slow
def test_clustered_store_is_replicated_and_survives_node_failure(tmp_path, endpoint, shf, enter_context):
    cluster = enter_context(JetStream.create(tmp_path, "cluster"))
    system = SystemUnderTest(cluster, endpoint, shf)
    endpoint.respond = 400
    system.start(dead_letter={"on_status": [400]}, lease="3s")
    before = system.publish(generate_payloads(10, "before"))
    system.wait_until_finished()
    assert [cluster.get_stream_info(name)["config"]["num_replicas"] for name in cluster.list_streams()] == [
        3,
        3,
        3,
    ]

    cluster.kill_leader(system.subject)
    cluster.wait_for_leaders()
    endpoint.respond = 200
    after = system.publish(generate_payloads(10, "then"))
    system.run_dead_command("replay", "--all")

    endpoint.wait_for_delivery(before + after, timeout=60)


def test_dead_commands_work_when_subject_spans_several_streams(nats, endpoint, shf):
    nats.add_stream("FIRST", ["orders.first"])
    system = SystemUnderTest(nats, endpoint, shf, "orders.*")
    endpoint.respond = 400
    nats.publish("orders.first", b"order")
    system.drain(dead_letter={"on_status": [400]})

    nats.add_stream("SECOND", ["orders.second"])

    assert len(system.list_dead_letters()) == 1
    assert "Deleted 1" in system.run_dead_command("clear", "--yes").stdout


@pytest.mark.parametrize("chunk_sequences", ["text", "-1", "0", "1", "1000", str(2**64)])
def test_record_with_invalid_chunk_sequences_is_listed_and_deleted_alone(system, endpoint, chunk_sequences):
    endpoint.respond = 400
    system.publish([b"order"])
    system.drain(dead_letter={"on_status": [400]})
    (subject_pattern,) = system.broker.get_stream_info(find_stream(system, "SHF_DEAD_"))["config"]["subjects"]
    system.broker.publish(subject_pattern.replace("*", "record"), b"{", {"Shf-Parts": chunk_sequences})

    intact, corrupt = system.list_dead_letters()
    assert corrupt["reason"].startswith("unreadable")
    system.run_dead_command("delete", corrupt["id"], "--yes")

    assert system.list_dead_letters() == [intact]
