"""Replaying a dead letter with another payload, and deleting old ones."""

import time

from tests.harness import wait_until
from tests.harness.dead_letters import store_dead_letters


def test_replay_with_payload_file_keeps_the_key_and_the_headers(system, endpoint, tmp_path):
    endpoint.respond = lambda request: 422 if b"wrong" in request.body else 200
    system.publish([b"wrong 1", b"wrong 2"], {"Content-Type": "text/plain"})
    system.drain(dead_letter={"on_status": [422]})
    first, second = system.list_dead_letters()
    (tmp_path / "payload").write_bytes(b"\xef\xbb\xbfZo\xc3\xab\r\n")

    system.run_dead_command("replay", "--all", "--payload-file", tmp_path / "payload", expect=2)
    system.run_dead_command("replay", first["id"], "--payload-file", tmp_path / "payload")
    system.drain()

    (replay,) = endpoint.get_requests("Zoë\r\n".encode())
    assert (replay.idempotency_key, replay.headers["content-type"]) == (first["key"], "text/plain")
    assert system.list_dead_letters() == [second]


def test_max_age_deletes_only_older_dead_letters(system):
    system.configure(dead_letter={"on_status": [422], "max_age": "1h"})
    store_dead_letters(system, [b"old"] * 3, time.time_ns() - 3700 * 10**9)
    store_dead_letters(system, [b"recent"], time.time_ns() - 3000 * 10**9)

    daemon = system.start()

    assert daemon.wait_for_log("dead letters expired")["count"] == 3
    wait_until(
        lambda: [dead_letter["size"] for dead_letter in system.list_dead_letters()] == [len(b"recent")]
    )
