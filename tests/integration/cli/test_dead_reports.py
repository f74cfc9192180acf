"""`shf dead` reports what it changed, also after a partial failure."""

from tests.harness import SystemUnderTest, generate_payloads


def test_corrupt_record_and_unknown_id_are_reported_without_blocking_other_dead_letters(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf)
    endpoint.respond = 400
    system.publish(generate_payloads(3))
    system.drain(dead_letter={"on_status": [400]})
    (stream_config,) = (
        nats.get_stream_info(name)["config"] for name in nats.list_streams() if name.startswith("SHF_DEAD")
    )
    nats.publish(stream_config["subjects"][0].replace("*", "record"), b"not a record")

    assert "No dead letters match" in system.run_dead_command("show", "--status", 500).stderr
    partial_replay = system.run_dead_command("replay", 1, 99, expect=1)
    assert (partial_replay.stdout, "99" in partial_replay.stderr) == ("Replayed 1 dead letter.\n", True)
    assert "Deleted nothing" in system.run_dead_command("delete", 2, 99, expect=1).stderr
    final_replay = system.run_dead_command("replay", "--all", expect=1)
    assert (final_replay.stdout, "1 unreadable record" in final_replay.stderr) == (
        "Replayed 2 dead letters.\n",
        True,
    )
    assert (system.unfinished_count, len(system.list_dead_letters())) == (3, 1)
