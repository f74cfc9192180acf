"""SIGHUP applies the config's changes, and leaves unchanged subscriptions running."""

import signal
import ssl
import sys
from functools import partial
from pathlib import Path

import pytest
import trustme

from shf.brokers.retry import BROKER_RETRY_TIMEOUT
from shf.config import SubscriptionConfig
from shf.delivery.worker import get_drain_timeout
from tests.harness import (
    HANG,
    Endpoint,
    Response,
    SystemUnderTest,
    generate_payloads,
    get_free_port,
    holds_for_duration,
    wait_until,
)
from tests.integration.operations.support import DEAD_LETTER_WITHOUT_RETRY, reload_config


@pytest.mark.slow
def test_twenty_reloads_under_load_lose_and_duplicate_no_message(system, endpoint, create_admin):
    admin = create_admin(system)
    endpoint.respond = Response(delay=0.02)
    daemon = system.start(concurrency=8)
    bodies = []

    def has_recent_request(revision):
        return any(request.headers.get("x-revision") == revision for request in endpoint.requests[-8:])

    for revision in range(20):
        bodies += system.publish(generate_payloads(100, f"revision-{revision:02}"))
        system.configure(concurrency=8, headers=[f"X-Revision: {revision}"])
        assert reload_config(daemon)["changed"] == system.NAME
        assert admin.get("/readyz").status_code == 200
        if revision % 2:  # Other reloads may overlap the previous restart.
            wait_until(partial(has_recent_request, str(revision)))
    system.wait_until_finished()

    assert sorted(endpoint.bodies) == bodies
    assert endpoint.peak_concurrency <= 8
    assert admin.get_metric("shf_deliveries_total", outcome="delivered") == len(bodies)


def test_reload_restarts_only_changed_subscriptions_independently(nats_system, nats, shf, enter_context):
    unchanged, slow, fast, removed, added = systems = [
        SystemUnderTest(nats, enter_context(Endpoint()), shf) for _ in range(5)
    ]
    names = dict(zip(systems, ["unchanged", "slow", "fast", "removed", "added"], strict=True))

    def build_subscription(system, **options):
        return system.build_subscription(name=names[system], timeout="5m", **options)

    nats_system.forwarder["shutdown_grace"] = "1ms"  # A restart must not use this timeout.
    daemon = nats_system.start(*map(build_subscription, [unchanged, slow, fast, removed]))
    for system in slow, removed:
        system.endpoint.respond = HANG
        system.publish([b"in flight"])
        system.endpoint.wait_for_requests(1)

    changed = (build_subscription(system, headers=["X-New: yes"]) for system in (slow, fast))
    nats_system.configure(build_subscription(unchanged), *changed, build_subscription(added))
    reload_record = reload_config(daemon)
    for system in systems:
        system.publish([b"after"])

    assert [reload_record[key] for key in ("added", "changed", "removed")] == [
        "added",
        "slow, fast",
        "removed",
    ]
    for system in unchanged, fast, added:
        system.endpoint.wait_for_delivery([b"after"])
    assert slow.endpoint.bodies == [b"in flight"]
    slow.endpoint.release()
    removed.endpoint.release()
    slow.wait_until_finished()
    removed.wait_until_unfinished(1)
    assert (slow.endpoint.bodies, removed.endpoint.bodies) == ([b"in flight", b"after"], [b"in flight"])
    assert slow.endpoint.requests[1].headers["x-new"] == "yes"
    assert len(daemon.get_logs("forwarding", subscription="unchanged")) == 1


def test_restart_allows_no_new_burst_and_preserves_retry_after(nats_system, nats, shf, enter_context):
    limited = SystemUnderTest(nats, enter_context(Endpoint()), shf)
    throttled = SystemUnderTest(
        nats, enter_context(Endpoint(Response(429, headers={"Retry-After": "600"}))), shf
    )

    def build_subscriptions(timeout):
        yield limited.build_subscription(name="limited", rate_limit="1/10m", burst=3, timeout=timeout)
        yield throttled.build_subscription(
            name="throttled", concurrency=1, retry={"max": "1h"}, timeout=timeout
        )

    limited.publish(generate_payloads(10))
    throttled.publish(generate_payloads(10))
    daemon = nats_system.start(*build_subscriptions("5s"))
    limited.endpoint.wait_for_requests(3)
    daemon.wait_for_log("told to wait")

    nats_system.configure(*build_subscriptions("6s"))
    reload_config(daemon)
    daemon.wait_for_log("forwarding", count=4)

    assert holds_for_duration(
        lambda: (len(limited.endpoint.requests), len(throttled.endpoint.requests)) == (3, 1), 1
    )


def test_open_circuit_breaker_survives_reload_and_pause(nats_system, endpoint, create_admin):
    system, admin = nats_system, create_admin(nats_system)
    endpoint.respond = 503
    bodies = system.publish(generate_payloads(300))
    daemon = system.start(concurrency=64)
    daemon.wait_for_log("endpoint down")
    admin.post("/api/pause")
    daemon.wait_for_log("forwarding", paused=True)
    request_count = len(endpoint.requests)

    system.configure(concurrency=65)
    reload_config(daemon)
    admin.post("/api/resume")
    endpoint.wait_for_requests(request_count + 2)

    assert admin.get_status()[system.NAME]["state"] == "endpoint down"
    assert (len(daemon.get_logs("endpoint down")), len(endpoint.requests) < request_count + 20) == (1, True)
    endpoint.respond = 200
    endpoint.wait_for_delivery(bodies)


def test_drain_timeout_includes_broker_retries_for_reply():
    subscription = SubscriptionConfig(subject="a", endpoint="http://127.0.0.1:1/", reply_subject="b")
    assert get_drain_timeout(subscription) > subscription.timeout + BROKER_RETRY_TIMEOUT


def test_new_token_and_reply_destination_apply_although_listen_needs_restart(nats_system, nats, create_admin):
    system, admin, reply_subject = (
        nats_system,
        create_admin(nats_system, token="a" * 16),
        nats.create_subject(),
    )
    daemon = system.start(reply_subject=reply_subject)

    system.forwarder["admin"] = {"listen": f"127.0.0.1:{get_free_port()}", "token": "b" * 16}
    system.configure(
        system.build_subscription(reply_subject=reply_subject),
        system.build_subscription(name="reader", subject=reply_subject),
    )

    assert reload_config(daemon)["changed"] == system.NAME
    assert daemon.wait_for_log("restart needed")["settings"] == "admin.listen"
    responses = [admin.client.get("/api/activity", auth=("", character * 16)) for character in "ab"]
    assert [response.status_code for response in responses] == [401, 200]


def test_invalid_config_and_restart_only_keys_are_logged_and_not_applied(nats_system, endpoint, create_admin):
    system, admin = nats_system, create_admin(nats_system)
    daemon = system.start()

    system.configure(timout="1s")
    daemon.send_signal(signal.SIGHUP)
    assert "timeout" in daemon.wait_for_log("reload failed")["cause"]
    system.shf.config_path.unlink()
    daemon.send_signal(signal.SIGHUP)
    assert "cannot read" in daemon.wait_for_log("reload failed", count=2)["cause"]
    assert admin.get_metric("shf_config_last_reload_successful") == 0

    system.forwarder = {"nats": system.forwarder["nats"] | {"client_id": "other"}, "log": {"level": "debug"}}
    system.configure()
    assert "changed" not in reload_config(daemon)
    assert daemon.wait_for_log("restart needed")["settings"] == "log, nats, admin"
    assert admin.get_metric("shf_config_last_reload_successful") == 1
    endpoint.wait_for_delivery(system.publish([b"still"]))


@pytest.mark.parametrize("is_response_in_time", [True, False], ids=["in time", "after the grace period"])
def test_stop_during_reload_exits_cleanly(nats_system, endpoint, is_response_in_time):
    system = nats_system
    system.forwarder["shutdown_grace"] = "20s" if is_response_in_time else "100ms"
    endpoint.respond = HANG
    system.publish(generate_payloads(3))
    daemon = system.start(concurrency=1, timeout="5m")
    endpoint.wait_for_requests(1)
    system.configure(concurrency=2)
    reload_config(daemon)

    daemon.begin_stop()
    daemon.send_signal(signal.SIGHUP)
    if is_response_in_time:
        endpoint.release()

    assert daemon.wait() == 0
    assert (len(endpoint.requests), system.unfinished_count) == (1, 2 if is_response_in_time else 3)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.new_interpreter
def test_sighup_during_startup_is_deferred(nats_system, shf):
    nats_system.configure()
    daemon = shf.start()
    wait_until(lambda: "pydantic_core" in Path(f"/proc/{daemon.pid}/maps").read_text())

    reload_config(daemon)

    daemon.wait_for_log("forwarding")
    daemon.stop()


def test_new_secrets_are_redacted_in_unchanged_subscriptions(nats_system, nats, endpoint, shf):
    system, added = nats_system, SystemUnderTest(nats, endpoint, shf)
    endpoint.respond = Response(400, b"unknown key fresh-s3cret")
    daemon = system.start(**DEAD_LETTER_WITHOUT_RETRY)
    subscription_with_secret = added.build_subscription(
        name="added", headers=["X-Key: fresh-s3cret"], **DEAD_LETTER_WITHOUT_RETRY
    )
    system.configure(system.build_subscription(**DEAD_LETTER_WITHOUT_RETRY), subscription_with_secret)
    reload_config(daemon)

    for target_system, name in (added, "added"), (system, system.NAME):
        target_system.publish([b"order"])
        daemon.wait_for_log("dead letter", subscription=name)
        assert "unknown key ***" in system.run_dead_command("show", "--all", name=name).stdout


def test_reload_rereads_certificates_with_config_in_environment(nats, shf, enter_context, tmp_path):
    ca, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    system = SystemUnderTest(nats, enter_context(Endpoint(tls=context)), shf)
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    system.configure(tls={"ca_file": tmp_path / "ca.pem"})
    bodies = system.publish([b"order"])
    daemon = shf.start(env={"CONFIG": shf.config_path.read_text()})
    daemon.wait_for_log("delivery failed")

    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    reload_config(daemon)

    system.endpoint.wait_for_delivery(bodies)
    assert "$CONFIG cannot change" in daemon.stderr
