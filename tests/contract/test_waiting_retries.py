"""`shf retries`: listing, running and dead-lettering the messages that wait, with and without a daemon."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.harness import HANG, generate_payloads, holds_for_duration, wait_until

ONE_HOUR = {"schedule": ["1h"], "max": "1h", "jitter": 0}
with_ordering = pytest.mark.parametrize("broker_kind", ["nats", "redis"])


def run_retries_command(system, command, *arguments, **options):
    return system.shf.run("retries", command, system.NAME, *arguments, **options)


def list_retries(system, *filters):
    return run_retries_command(system, "list", "--json", *filters).json_lines


def wait_for_retries(system, count):
    return wait_until(lambda: (retries := list_retries(system)) and len(retries) == count and retries)


@pytest.mark.parametrize("has_daemon", [True, False], ids=["daemon", "no daemon"])
def test_retries_are_listed_run_and_dead_lettered(system, endpoint, has_daemon):
    endpoint.respond = lambda request: {b"a": 409, b"b": 409, b"c": 422}[request.body]
    system.publish([b"a", b"b", b"c"], {"Content-Type": "text/plain"})
    daemon = system.start(retry=ONE_HOUR)
    retries = wait_for_retries(system, 3)
    if not has_daemon:
        daemon.stop()
    (rejected,) = list_retries(system, "--status", "422")
    delay = datetime.fromisoformat(rejected["next_attempt"]) - datetime.now(UTC)
    assert timedelta(minutes=45) < delay <= timedelta(hours=1)
    assert (rejected["attempts"], rejected["reason"], rejected["subject"]) == (
        1,
        "status 422",
        system.subject,
    )
    assert len({retry["id"] for retry in retries}) == 3
    endpoint.respond = 200

    assert "add --yes" in run_retries_command(system, "dead-letter", rejected["id"], expect=2).stderr
    run_retries_command(system, "dead-letter", rejected["id"], "--yes")
    assert "2 messages" in run_retries_command(system, "run", "--all").stdout
    if not has_daemon:
        system.start()

    system.wait_until_finished()
    assert sorted((request.body, request.attempt) for request in endpoint.requests[3:]) == [
        (b"a", 2),
        (b"b", 2),
    ]
    wait_until(lambda: list_retries(system) == [])
    (dead_letter,) = system.list_dead_letters()
    assert (dead_letter["status"], dead_letter["attempts"]) == (422, 1)
    assert "no waiting retry" in run_retries_command(system, "run", rejected["id"], expect=1).stderr

    system.run_dead_command("replay", "--all")
    endpoint.wait_for_delivery([b"c"])
    first, replay = endpoint.get_requests(b"c")
    assert (replay.idempotency_key, replay.headers["content-type"]) == (first.idempotency_key, "text/plain")


def test_run_makes_one_attempt_for_each_of_several_pages(system, endpoint):
    endpoint.respond = 409
    bodies = system.publish(generate_payloads(600))
    system.start(retry=ONE_HOUR)
    wait_for_retries(system, 600)

    run_retries_command(system, "run", "--all")

    wait_until(lambda: [retry["attempts"] for retry in list_retries(system)] == [2] * 600)
    assert sorted(endpoint.bodies) == sorted(bodies * 2)


@with_ordering
@pytest.mark.parametrize("has_daemon", [True, False], ids=["daemon", "no daemon"])
def test_dead_letter_frees_an_ordering_key(system, endpoint, has_daemon):
    endpoint.respond = lambda request: 409 if request.body == b"first" else 200
    system.publish([b"first", b"second"])
    daemon = system.start(retry=ONE_HOUR, ordering="strict")
    (retry,) = wait_for_retries(system, 1)

    run_retries_command(system, "run", retry["id"])
    wait_until(lambda: [retry["attempts"] for retry in list_retries(system)] == [2])
    if not has_daemon:
        daemon.stop()
    run_retries_command(system, "dead-letter", retry["id"], "--yes")
    if not has_daemon:
        system.start()

    system.wait_until_finished()
    assert endpoint.bodies == [b"first", b"first", b"second"]
    assert [dead_letter["attempts"] for dead_letter in system.list_dead_letters()] == [2]


@with_ordering
def test_retry_in_flight_is_neither_repeated_nor_dead_lettered_once_it_succeeds(system, endpoint):
    endpoint.respond = lambda request: 409 if request.occurrence == 1 else HANG
    system.publish([b"order"])
    system.start(timeout="60s")
    endpoint.wait_for_requests(2)

    run_retries_command(system, "run", "--all")
    command = system.shf.start("retries", "dead-letter", system.NAME, "--all", "--yes")
    assert holds_for_duration(lambda: command.is_running, 2.5)
    endpoint.release()

    assert (command.wait(), command.stdout) == (0, "Dead-lettered 0 messages.\n")
    assert (len(endpoint.requests), system.list_dead_letters()) == (2, [])


@with_ordering
@pytest.mark.parametrize("batch", [None, {"max_messages": 3}], ids=["single", "batch"])
def test_retry_behind_an_open_circuit_breaker_is_listed_and_dead_lettered(system, endpoint, batch):
    endpoint.stop()
    bodies = system.publish([b"1", b"2", b"3"])
    system.start(batch=batch).wait_for_log("endpoint down")
    retry = wait_until(lambda: list_retries(system))[0]
    assert (retry["status"], retry["reason"]) == (None, "connection refused")

    run_retries_command(system, "dead-letter", retry["id"], "--yes")
    endpoint.start()
    run_retries_command(system, "run", "--all")

    system.wait_until_finished()
    (dead_letter,) = system.list_dead_letters()
    dead_body = system.run_dead_command("show", dead_letter["id"], "--payload").stdout_bytes
    assert (
        sorted([dead_body, *b",".join(body.strip(b"[]") for body in endpoint.bodies).split(b",")]) == bodies
    )


@with_ordering
def test_dead_lettered_request_frees_its_name(system, endpoint):
    endpoint.respond = 409
    system.publish([b'{"url": "%b"}' % endpoint.url.encode()])  # It holds the ack floor.
    system.start(endpoint=None, requests={"allow_urls": [endpoint.url]}, retry=ONE_HOUR)
    add_arguments = "queue", "add", system.NAME, f"{endpoint.url}?token=hunter2", "--name", "a"
    system.shf.run(*add_arguments)
    assert "hunter2" not in str(wait_for_retries(system, 2))

    run_retries_command(system, "dead-letter", "--name", "a", "--yes")

    system.shf.run(*add_arguments)
    assert [dead_letter["name"] for dead_letter in system.list_dead_letters()] == ["a"]


@with_ordering
def test_request_in_flight_does_not_delay_the_other_dead_letters(system, endpoint):
    endpoint.respond = lambda request: HANG if (request.body, request.occurrence) == (b"a", 2) else 409
    system.publish([b"a", b"b"])
    system.start(retry=ONE_HOUR, timeout="60s")
    first_id = min(retry["id"] for retry in wait_for_retries(system, 2))
    run_retries_command(system, "run", first_id)
    endpoint.wait_for_requests(3)

    command = system.shf.start("retries", "dead-letter", system.NAME, "--all", "--yes")
    wait_until(system.list_dead_letters)
    endpoint.release(409)

    assert (command.wait(), command.stdout) == (0, "Dead-lettered 2 messages.\n")
    assert len(endpoint.requests) == 3


@with_ordering
def test_retry_that_becomes_due_during_the_command_is_either_delivered_or_dead(system, endpoint):
    endpoint.respond = lambda request: 409 if request.occurrence == 1 else HANG
    system.start(retry={"schedule": ["1200ms"], "max": "1h", "jitter": 0}, timeout="60s")
    system.publish([b"order"])
    endpoint.wait_for_requests(1)

    command = system.shf.start("retries", "dead-letter", system.NAME, "--all", "--yes")
    holds_for_duration(lambda: command.is_running, 4)
    endpoint.respond = 200
    endpoint.release()
    command.wait()

    system.wait_until_finished()
    assert len(endpoint.get_requests(b"order")[1:]) + len(system.list_dead_letters()) == 1


@with_ordering
@pytest.mark.parametrize("ordering", ["none", "strict"])
def test_deleted_request_is_no_retry(system, endpoint, ordering):
    endpoint.respond = 409
    system.start(endpoint=None, requests={"allow_urls": [endpoint.url]}, retry=ONE_HOUR, ordering=ordering)
    system.shf.run("queue", "add", system.NAME, endpoint.url, "--name", "a")
    wait_for_retries(system, 1)

    system.shf.run("queue", "delete", system.NAME, "a", "--yes")
    run_retries_command(system, "dead-letter", "--all", "--yes")

    assert list_retries(system) == system.list_dead_letters() == []
