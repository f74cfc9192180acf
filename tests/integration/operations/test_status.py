"""`shf status` reports each subscription's state and the reason for it."""

import itertools
import signal
from operator import itemgetter

import pytest

from tests.harness import HANG, Endpoint, Response, SystemUnderTest, generate_payloads, wait_until
from tests.integration.operations.support import DEAD_LETTER_WITHOUT_RETRY, get_cli_status


def test_states_caused_by_endpoint_or_config_have_reasons(system, shf, enter_context, create_admin):
    admin = create_admin(system)
    cases = {
        "rate limited": (200, {"rate_limit": "1/10s"}, "rate-limit = 1/10s"),
        "endpoint down": (502, {}, "ago): status 502"),
        "told to wait": (Response(429, headers={"Retry-After": "600"}), {"retry": {"max": "1h"}}, "Z (in "),
        "paused": (200, {"paused": True}, "paused = true"),
        "at concurrency": (HANG, {"concurrency": 3, "timeout": "5m"}, "concurrency = 3"),
        "failing": (500, {"retry": {"schedule": ["1h"]}}, "most often: status 500"),
        "idle": (200, {}, ""),
    }
    systems = {
        state: SystemUnderTest(system.broker, enter_context(Endpoint(cases[state][0])), shf)
        for state in cases
    }
    for case_system in systems.values():
        case_system.publish(generate_payloads(20))
    system.start(*(systems[state].build_subscription(name=state, **cases[state][1]) for state in cases))
    admin.wait_for_states({state: state for state in cases})

    rows = get_cli_status(shf)

    for state, (_, _, expected_reason) in cases.items():
        assert (rows[state]["state"], expected_reason in rows[state]["reason"]) == (state, True), rows[state]
    assert [rows[state]["severity"] for state in ("idle", "paused", "endpoint down")] == [
        "good",
        "slow",
        "bad",
    ]
    assert (rows["at concurrency"]["backlog"], rows["at concurrency"]["in_flight"]) == (20, 3)
    # A retry is counted only once the broker has stored it.
    wait_until(lambda: itemgetter("in_flight", "waiting")(get_cli_status(shf)["failing"]) == (0, 20))
    assert (rows["paused"]["backlog"], rows["paused"]["unacked"]) == (20, 0)
    assert admin.get("/readyz").status_code == 200, "an endpoint outage must not fail readiness"

    header, *lines = shf.run("status").stdout.splitlines()
    assert header.split() == "SUBSCRIPTION BACKLOG IN FLIGHT WAITING DEAD OLDEST STATE".split()  # noqa: SIM905
    assert "endpoint down: since 20" in lines[1]


def test_prefetched_messages_count_as_held(system, endpoint, create_admin):
    admin = create_admin(system)
    request_counter = itertools.count()
    endpoint.respond = lambda request: 200 if next(request_counter) < 2000 else HANG
    system.publish(generate_payloads(2500))
    system.start(concurrency=4, timeout="5m")
    endpoint.wait_for_requests(2004)

    def get_counts():
        row = admin.get_status()[system.NAME]
        return row["backlog"], row["in_flight"], row["waiting"]

    wait_until(lambda: get_counts() == (500, 4, 0), state=get_counts)


@pytest.mark.parametrize("broker_kind", ["nats", "redis"])
def test_messages_queued_behind_ordered_message_count_as_held(system, endpoint, create_admin):
    admin = create_admin(system)
    endpoint.respond = HANG
    system.publish(generate_payloads(600))
    system.start(ordering="strict", timeout="5m")

    def get_counts():
        row = admin.get_status()[system.NAME]
        return row["unacked"], row["in_flight"], row["waiting"]

    wait_until(lambda: (counts := get_counts())[1:] == (1, 0) and counts[0] > 100, state=get_counts)


def test_status_reports_rejected_dead_letter_and_then_unreachable_broker(system, endpoint, shf, create_admin):
    admin = create_admin(system)
    endpoint.respond = 400
    system.start(**DEAD_LETTER_WITHOUT_RETRY)
    with system.broker.reject_dead_letters(system.subject):
        system.publish([b"order"])
        admin.wait_for_states({system.NAME: "dead-letter store refusing"})
        assert "1 kept unacked" in get_cli_status(shf)[system.NAME]["reason"]
    system.wait_until_finished()

    system.broker.stop()
    admin.wait_for_states({system.NAME: "broker unreachable"})

    row = get_cli_status(shf, expect=1)[system.NAME]
    assert (row["state"], row["backlog"]) == ("broker unreachable", None)
    assert (admin.get("/healthz").status_code, admin.get("/readyz").status_code) == (200, 503)
    assert admin.get_metric("shf_broker_attached") == 0
    assert admin.get_metric("shf_backlog_messages") is None, "a stale value must not be exported"
    system.broker.start()
    wait_until(lambda: admin.get("/readyz").status_code == 200)


def test_ordering_shows_leader_as_blocked_and_follower_as_standby(nats_system, endpoint, shf, create_admin):
    system, options = nats_system, {"ordering": "strict", "retry": {"schedule": ["1h"]}}
    endpoint.respond = lambda request: 500 if request.body == b"bad" else 200
    system.publish([b"first", b"bad", b"third"])
    active = create_admin(system)
    address = system.forwarder["admin"]["listen"]
    system.start(**options)
    active.wait_for_states({system.NAME: "blocked"})
    standby = create_admin(system)
    system.start(**options)
    standby.wait_for_states({system.NAME: "standby"})

    assert get_cli_status(shf)[system.NAME]["state"] == "standby"
    blocked = get_cli_status(shf, "--admin", address)[system.NAME]
    assert blocked["state"] == "blocked"
    assert " 2" in blocked["reason"], "the reason must name the sequence"


def test_status_without_daemon_shows_broker_statistics(system, endpoint, shf, create_admin):
    create_admin(system)
    endpoint.respond = lambda request: 400 if request.body == b"dead" else 500
    system.publish([b"dead", b"retried", b"retried too"])
    daemon = system.start(**DEAD_LETTER_WITHOUT_RETRY, retry={"schedule": ["1h"]})
    endpoint.wait_for_requests(3)
    daemon.stop()
    system.publish(generate_payloads(5))

    watch = shf.start("status", "--watch", "--json")
    table = shf.run("status").stdout

    assert table.splitlines()[0].split()[1:4] == ["BACKLOG", "UNACKED", "DEAD"]
    assert table.splitlines()[1].split()[:4] == [system.NAME, "7", "2", "1"]
    assert "no daemon responds" in table
    wait_until(lambda: watch.stdout.count("\n") >= 2)
    watch.send_signal(signal.SIGINT)
    watch.wait()
    first, second, *_ = watch.json_lines
    assert (first["state"], first["in_flight"]) == ("unknown", None)
    assert first["source"].lower() == system.subject
    assert first["consumer"].startswith(
        "shf_orders_" if system.broker.has_durable_consumer else system.subject
    )
    if system.broker.has_sequence:
        assert 0 < first["oldest_seconds"] < second["oldest_seconds"]


def list_orphan_notes(shf, *subscription_names):
    lines = shf.run("status", *subscription_names).stdout.splitlines()
    return [line for line in lines if line.startswith("Not used")]


def test_status_lists_five_orphaned_consumers_unless_a_subscription_is_named(nats_system, shf):
    nats_system.drain(*(nats_system.build_subscription(name=f"old-{index}") for index in range(7)))
    nats_system.configure()

    *notes, last_note = list_orphan_notes(shf)

    assert ["shf_old-" in note for note in notes] == [True] * 5
    assert last_note.endswith("and 2 more")
    assert list_orphan_notes(shf, nats_system.NAME) == []


def test_status_does_not_list_consumer_of_live_process_with_another_config(nats_system, shf):
    daemon = nats_system.start(name="other", paused=True)
    nats_system.configure()
    assert list_orphan_notes(shf) == []

    daemon.stop()

    assert len(list_orphan_notes(shf)) == 1


def test_admin_option_works_without_valid_config(nats_system, shf, create_admin):
    system = nats_system
    create_admin(system, token="a" * 16)
    admin_arguments, token_env = (
        ("--admin", system.forwarder["admin"]["listen"]),
        {"SHF_ADMIN_TOKEN": "a" * 16},
    )
    system.start()
    system.configure(timout="1s")

    assert "SHF_ADMIN_TOKEN" in shf.run("pause", system.NAME, *admin_arguments, expect=1).stderr
    shf.run("pause", system.NAME, *admin_arguments, env=token_env)

    row = get_cli_status(shf, *admin_arguments, env=token_env)[system.NAME]
    assert (row["state"], row["backlog"]) == ("paused", 0)


def test_status_counts_messages_of_batches(nats_system, nats, shf, enter_context, create_admin):
    admin = create_admin(nats_system)
    rejecting_endpoint = Endpoint(lambda request: 422 if b"bad" in request.body else 200)
    accumulating, split, down = (
        SystemUnderTest(nats, enter_context(endpoint), shf)
        for endpoint in (Endpoint(), rejecting_endpoint, Endpoint(429))
    )
    accumulating.publish([b"1"] * 7)
    split.publish([b"1"] * 9 + [b'"bad"'])
    down.publish([b"1"] * 10)
    batch = {"max_messages": 10, "max_wait": "5m"}
    nats_system.start(
        accumulating.build_subscription(name="accumulating", batch=batch),
        split.build_subscription(name=SystemUnderTest.NAME, batch=batch, **DEAD_LETTER_WITHOUT_RETRY),
        down.build_subscription(name="down", batch=batch),
    )

    split.wait_until_finished()
    admin.wait_for_states({"down": "endpoint down"})

    runtime_statuses = admin.get("/api/activity").json()
    assert (
        runtime_statuses["accumulating"]["held"],
        runtime_statuses["down"]["held"],
        runtime_statuses[SystemUnderTest.NAME]["died"],
    ) == (7, 10, 1)
    assert runtime_statuses[SystemUnderTest.NAME]["failed"] == 0, "a split must not count as a failure"
    assert {request.headers["shf-batch-size"] for request in down.endpoint.requests} == {"10"}
    with nats.reject_dead_letters(split.subject):
        split.publish([b"not JSON"])
        admin.wait_for_states({SystemUnderTest.NAME: "dead-letter store refusing"})


@pytest.mark.parametrize(
    ("response", "options"), [(500, {"rate_limit": "20/1s"}), (422, {"dead_letter": {"on_status": [422]}})]
)
def test_failing_takes_precedence_over_rate_limited_and_idle(
    nats_system, endpoint, shf, create_admin, response, options
):
    admin = create_admin(nats_system)
    endpoint.respond = response
    nats_system.publish(generate_payloads(10))
    nats_system.start(**options)
    endpoint.wait_for_requests(10)

    row = get_cli_status(shf)[nats_system.NAME]

    assert (row["state"], row["severity"]) == ("failing", "bad")
    assert f"status {response}" in row["reason"]
    assert admin.get_metric("shf_subscription_state", state="failing") == 1


def test_retry_among_delivered_messages_is_waiting(nats_system, endpoint, shf, create_admin):
    admin = create_admin(nats_system)
    endpoint.respond = lambda request: 500 if request.body == b"bad" else 200
    nats_system.publish([b"bad", *generate_payloads(5)])
    nats_system.start(retry={"schedule": ["1h"]})

    admin.wait_for_states({nats_system.NAME: "waiting"})

    assert "last failure: status 500" in get_cli_status(shf)[nats_system.NAME]["reason"]
