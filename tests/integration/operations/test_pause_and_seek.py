import pytest

from tests.harness import Response, SystemUnderTest, generate_payloads, holds_for_duration, wait_until
from tests.integration.operations.support import get_cli_status, reload_config


def test_pause_requeues_prefetched_messages_survives_reload_and_causes_no_duplicates(
    system, endpoint, shf, create_admin
):
    admin = create_admin(system)
    endpoint.respond = Response(delay=0.2)
    bodies = system.publish(generate_payloads(600))
    daemon = system.start(concurrency=4)
    endpoint.wait_for_requests(1)

    assert "Paused" in shf.run("pause", system.NAME).stdout
    daemon.wait_for_log("forwarding", paused=True)
    request_count = len(endpoint.requests)
    endpoint.respond = 200
    system.configure(concurrency=8)
    reload_config(daemon)
    daemon.wait_for_log("forwarding", paused=True, count=2)

    assert "by `shf pause`" in get_cli_status(shf)[system.NAME]["reason"]
    assert admin.get("/api/activity").json()[system.NAME]["held"] == 0
    assert len(endpoint.requests) == request_count < len(bodies)
    shf.run("resume", system.NAME)
    system.wait_until_finished()
    assert sorted(endpoint.bodies) == bodies


def test_messages_requeued_by_pause_are_immediately_available_to_another_daemon(
    system, endpoint, create_admin
):
    admin = create_admin(system)
    bodies = system.publish(generate_payloads(20))
    system.start(rate_limit="1/10m", lease="10m")
    admin.wait_for_states({system.NAME: "rate limited"})

    admin.post("/api/pause")
    del system.forwarder["admin"]
    system.drain(lease="10m")

    assert sorted(endpoint.bodies) == bodies


def test_resume_does_not_override_pause_in_config(nats_system, endpoint, shf, create_admin):
    system = nats_system
    create_admin(system)
    bodies = system.publish(generate_payloads(3))
    daemon = system.start(paused=True)

    assert "paused = true" in shf.run("resume", system.NAME, expect=1).stderr
    assert holds_for_duration(lambda: not endpoint.requests, 0.2)
    system.configure()
    reload_config(daemon)

    endpoint.wait_for_delivery(bodies)


def test_drain_exits_and_names_paused_subscription_with_backlog(nats_system, nats, endpoint, shf):
    paused_system = SystemUnderTest(nats, endpoint, shf)
    paused_system.publish([b"held"])
    nats_system.publish([b"sent"])
    nats_system.configure(
        nats_system.build_subscription(), paused_system.build_subscription(name="later", paused=True)
    )

    drain = shf.run("--drain", expect=1)

    assert drain.get_logs("stopping")[0]["cause"].endswith("paused: later")
    assert endpoint.bodies == [b"sent"]


def test_pause_without_reachable_daemon_fails_with_advice(nats_system, shf, create_admin):
    nats_system.configure()
    assert "paused = true" in shf.run("pause", nats_system.NAME, expect=2).stderr
    create_admin(nats_system)
    nats_system.configure()
    assert "no daemon responds" in shf.run("pause", nats_system.NAME, expect=1).stderr


def test_seek_prints_plan_and_requires_confirmation_and_stopped_daemon(system, endpoint, shf):
    if not system.broker.has_sequence:
        pytest.skip("this broker keeps no history")
    bodies = system.publish(generate_payloads(10))
    daemon = system.start(concurrency=1)
    system.wait_until_finished()
    seek_arguments = ("seek", system.NAME, "--to", endpoint.requests[6].headers["stan-sequence"])

    assert "daemon" in shf.run(*seek_arguments, "--yes", expect=1).stderr
    daemon.stop()
    unconfirmed_seek = shf.run(*seek_arguments, expect=2)
    assert (
        "redeliver 4 messages and skip 0" in unconfirmed_seek.stdout,
        "--yes" in unconfirmed_seek.stderr,
    ) == (True, True)
    assert "redeliver 10 messages" in shf.run("seek", system.NAME, "--to", "1h", "--dry-run").stdout
    assert system.unfinished_count == 0

    shf.run(*seek_arguments, "--yes")
    system.start()
    wait_until(lambda: endpoint.bodies == bodies + bodies[6:], state=lambda: endpoint.bodies)


def test_seek_with_invalid_target_is_usage_error(shf):
    assert "first, last" in shf.run("seek", "orders", "--to", "9999-01-01T00:00:00Z", expect=2).stderr
