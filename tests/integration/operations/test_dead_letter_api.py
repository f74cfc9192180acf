"""The admin API's dead-letter routes."""

import base64
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shf.admin.selection import MAX_STORED_SNAPSHOTS
from tests.harness import Response, generate_payloads, wait_until
from tests.harness.dead_letters import store_dead_letters
from tests.integration.operations.support import DEAD_LETTER_WITHOUT_RETRY


def list_all_pages(admin, **filters):
    dead_letters = []
    while True:
        page = admin.get("/api/dead", skip=len(dead_letters), **filters).json()
        dead_letters += page["letters"]
        if not page["more"]:
            return dead_letters


def test_dead_letters_are_paged_filtered_replayed_and_deleted(system, endpoint, create_admin):
    admin = create_admin(system)
    endpoint.respond = lambda request: Response(400 if request.body.startswith(b"bad") else 422, b"no")
    system.publish(generate_payloads(60, "bad"))
    replayable_payloads = system.publish(generate_payloads(3))
    system.start(**DEAD_LETTER_WITHOUT_RETRY)
    system.wait_until_finished()

    first_page, last_page = admin.get("/api/dead").json(), admin.get("/api/dead", skip=50).json()
    assert (first_page["more"], last_page["more"]) == (True, False)
    assert len({summary["id"] for summary in first_page["letters"] + last_page["letters"]}) == 63
    summary = admin.get("/api/dead", status="422").json()["letters"][0]
    details = admin.get("/api/dead/letter", id=summary["id"]).json()
    payload = base64.b64decode(details["payload_base64"])
    assert (payload in replayable_payloads, details["response"]) == (True, "no")
    assert admin.get("/api/dead/letter", id="nonsense").status_code == 404
    assert admin.get("/api/dead", subscription="other").status_code == 404
    for query in {}, {"all": "no"}, {"status": "x"}, {"all": "true", "staus": "1"}, {"all": "true", "id": ""}:
        assert admin.post("/api/dead/delete", **query).status_code == 400

    endpoint.respond = 200
    assert admin.post("/api/dead/replay", status="422").json() == {"replayed": 3}
    assert admin.post("/api/dead/delete", all="true").json() == {"deleted": 60}
    system.wait_until_finished()
    assert sorted(endpoint.delivered) == replayable_payloads


def test_paging_returns_each_match_once_oldest_first(system, endpoint, create_admin):
    admin = create_admin(system)
    endpoint.respond = lambda request: 400 if int(request.body[-6:]) % 6 == 0 else 422
    system.publish(generate_payloads(240))
    system.start(concurrency=1, **DEAD_LETTER_WITHOUT_RETRY)
    system.wait_until_finished()
    expected_keys = [request.idempotency_key for request in endpoint.requests if request.status == 422]
    assert len(expected_keys) == 200

    for _ in range(2):
        assert [summary["key"] for summary in list_all_pages(admin, status=422)] == expected_keys


def test_concurrent_counts_return_full_count(system, endpoint, create_admin):
    admin = create_admin(system)
    endpoint.respond = 400
    system.publish(generate_payloads(100))
    system.start(**DEAD_LETTER_WITHOUT_RETRY)
    system.wait_until_finished()

    with ThreadPoolExecutor(3) as executor:
        responses = list(executor.map(admin.get, ["/api/dead/count"] * 3))

    assert [response.json() for response in responses] == [{"count": 100}] * 3


@pytest.mark.parametrize(("action", "result_field"), [("delete", "deleted"), ("replay", "replayed")])
def test_snapshot_limits_action_to_counted_dead_letters(system, create_admin, action, result_field):
    admin = create_admin(system)
    system.configure(paused=True, **DEAD_LETTER_WITHOUT_RETRY)
    timestamp = time.time_ns()
    store_dead_letters(system, generate_payloads(20), timestamp)
    system.shf.start().wait_for_log("admin listening")
    admin.wait_for_states({system.NAME: "paused"})
    counted_ids = {summary["id"] for summary in list_all_pages(admin)}

    snapshot = admin.post("/api/dead/snapshot", all="true").json()
    store_dead_letters(system, generate_payloads(25, "late"), timestamp - 1)
    result = admin.post(f"/api/dead/{action}", snapshot=snapshot["snapshot"]).json()

    remaining_ids = {summary["id"] for summary in list_all_pages(admin)}
    assert (snapshot["count"], result) == (20, {result_field: 20})
    assert (len(remaining_ids), remaining_ids & counted_ids) == (25, set())


def test_snapshot_fixes_relative_since_and_until(nats_system, create_admin):
    system, admin = nats_system, create_admin(nats_system)
    system.configure(paused=True, **DEAD_LETTER_WITHOUT_RETRY)
    system.shf.start().wait_for_log("admin listening")
    admin.wait_for_states({system.NAME: "paused"})
    store_dead_letters(system, generate_payloads(3), time.time_ns())

    since_snapshot = admin.post("/api/dead/snapshot", since="5s").json()
    until_snapshot = admin.post("/api/dead/snapshot", until="5s").json()
    assert (since_snapshot["count"], until_snapshot["count"]) == (3, 0)
    wait_until(lambda: admin.get("/api/dead/count", until="5s").json() == {"count": 3})

    assert admin.post("/api/dead/delete", snapshot=until_snapshot["snapshot"]).json() == {"deleted": 0}
    assert admin.post("/api/dead/delete", snapshot=since_snapshot["snapshot"]).json() == {"deleted": 3}


def test_invalid_snapshot_changes_nothing(nats_system, endpoint, create_admin):
    system, admin = nats_system, create_admin(nats_system)
    endpoint.respond = 400
    system.publish(generate_payloads(3))
    system.start(
        system.build_subscription(**DEAD_LETTER_WITHOUT_RETRY),
        system.build_subscription(name="audit", **DEAD_LETTER_WITHOUT_RETRY),
    )
    system.wait_until_finished()
    evicted_token, token, *_ = (
        admin.post("/api/dead/snapshot", all="true").json()["snapshot"]
        for _ in range(MAX_STORED_SNAPSHOTS + 1)
    )

    assert admin.post("/api/dead/snapshot").status_code == 400
    assert admin.post("/api/dead/delete", snapshot="").status_code == 400
    assert admin.post("/api/dead/delete", snapshot=token, all="true").status_code == 400
    assert admin.post("/api/dead/delete", snapshot=token, subscription="audit").status_code == 409
    assert admin.post("/api/dead/delete", snapshot=evicted_token).status_code == 409
    assert admin.get("/api/dead/count", subscription="audit").json() == {"count": 3}

    assert admin.post("/api/dead/delete", snapshot=token).json() == {"deleted": 3}
    assert admin.post("/api/dead/delete", snapshot=token).status_code == 409
