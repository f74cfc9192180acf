"""Entry formats, start positions and trimming, tested through the `shf` command."""

import json

from tests.harness import HANG, generate_payloads, wait_until


def count_lost_entries(process):
    return sum(record["count"] for record in process.get_logs("entries lost"))


def test_rredis_stream_resumes_after_its_cursor(system, endpoint):
    system.subject = "reflex_streams|shop|orders"
    ids = [
        system.broker.client.xadd(
            system.subject, {"data": body, "timestamp": 1, "type": 7, "foreign_id": "a"}
        ).decode()
        for body in (b"old", b"cursor", b"\xffnew")
    ]

    process = system.drain(start=ids[1], headers=["type", "foreign_id"])

    (request,) = endpoint.requests
    assert (request.body, request.headers["type"], request.headers["foreign_id"]) == (b"\xffnew", "7", "a")
    assert request.headers["stan-sequence"] == ids[2]
    assert count_lost_entries(process) == 0


def test_entry_without_body_field_is_sent_as_json(system, endpoint):
    system.broker.client.xadd(system.subject, {"data": "é", "Content-Type": "text/plain"})
    system.broker.client.xadd(system.subject, {"data": "a header", "payload": "the body"})

    system.drain(body_field="payload", concurrency=1)

    json_request, plain_request = endpoint.requests
    assert json.loads(json_request.body) == {"data": "é", "Content-Type": "text/plain"}
    assert (json_request.headers["content-type"], plain_request.body) == ("application/json", b"the body")


def test_start_selects_first_entry_and_skipped_entries_are_not_logged_as_lost(system, endpoint):
    def add_entries(*seconds):
        for second in seconds:
            system.broker.client.xadd(system.subject, {"data": second}, id=f"{second}000-0")

    starts = {"all": "all", "new": "new", "past": "1970-01-01T00:00:02Z", "future": "1970-01-01T00:00:05Z"}
    add_entries(1, 2)
    first_process = system.drain(
        *(
            system.build_subscription(name=name, start=start, endpoint=f"{endpoint.url}/{name}")
            for name, start in starts.items()
        )
    )
    add_entries(4, 5)
    second_process = system.drain()

    sent_by_name = {
        name: sorted(int(request.body) for request in endpoint.requests if request.path.endswith(name))
        for name in starts
    }
    assert sent_by_name == {"all": [1, 2, 4, 5], "new": [4, 5], "past": [2, 4, 5], "future": [5]}
    assert len({request.idempotency_key for request in endpoint.requests}) == 10
    assert count_lost_entries(first_process) == count_lost_entries(second_process) == 0


def test_entry_trimmed_in_flight_is_retried_and_dead_lettered_without_writes_to_source_stream(
    system, endpoint
):
    client = system.broker.client
    endpoint.respond = HANG
    system.publish([b"order"])
    daemon = system.start(lease="1s", timeout="1m", retry={"max_attempts": 3})
    endpoint.wait_for_requests(1)

    client.xtrim(system.subject, 0, approximate=False)
    leases_key = system.broker.get_internal_key(system.subject, "leases")
    initial_leases = client.zrange(leases_key, 0, -1, withscores=True)
    wait_until(lambda: client.zrange(leases_key, 0, -1, withscores=True) != initial_leases, "a renewal")
    endpoint.release(500)
    endpoint.respond = 500
    daemon.wait_for_log("dead letter")

    assert [(request.body, request.attempt) for request in endpoint.requests] == [
        (b"order", attempt) for attempt in (1, 2, 3)
    ]
    assert client.xinfo_stream(system.subject)["entries-added"] == 1
    assert count_lost_entries(daemon) == 0


def test_entries_of_killed_process_are_taken_over_and_trimmed_entries_are_counted(system, endpoint):
    client = system.broker.client
    endpoint.respond = HANG
    payloads = system.publish(generate_payloads(20))
    daemon = system.start(concurrency=4, lease="1s", timeout="1m")
    endpoint.wait_for_requests(4)
    daemon.kill()
    ids = [entry_id for entry_id, _ in client.xrange(system.subject)]
    client.xtrim(system.subject, 18, approximate=False)  # two that were pending
    client.xdel(system.subject, ids[15], ids[19])  # and two that were never read

    endpoint.respond = 200
    process = system.drain()

    assert sorted(endpoint.delivered) == payloads[2:15] + payloads[16:19]
    assert count_lost_entries(process) == 4
    assert client.xinfo_consumers(system.subject, system.broker.list_groups(system.subject)[0]) == []

    system.publish(generate_payloads(30, "later"))
    client.xtrim(system.subject, 5, approximate=False)
    assert count_lost_entries(system.drain()) == 25
    assert client.hget(system.broker.get_internal_key(system.subject, "state"), "trimmed") == b"29"


def test_recreated_stream_is_read_from_first_entry_with_new_idempotency_keys(system, endpoint):
    system.start(start="new", lease="1s")
    for body in b"first stream", b"second stream":
        with system.broker.client.pipeline() as transaction:
            transaction.flushall().xadd(system.subject, {"data": body}, id="1-1").execute()
        endpoint.wait_for_delivery([body])
        system.wait_until_finished()

    assert len({request.idempotency_key for request in endpoint.requests}) == len(endpoint.requests) == 2
