"""The daemon reports file descriptor exhaustion, and recovers from it."""

import itertools
import os
import resource
import select
import signal
import socket

import pytest

from shf.http.descriptors import RESERVED_DESCRIPTOR_COUNT
from tests.harness import HANG, Endpoint, Response, SystemUnderTest, generate_payloads, wait_until
from tests.integration.operations.support import reload_config


@pytest.fixture(autouse=True)
def raise_test_file_limit():
    """The endpoint runs in this process, and needs a descriptor for each connection."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def exhaust_descriptors(daemon):
    """Lower the daemon's soft limit to its lowest free descriptor, and return that limit."""
    used_descriptors = set(map(int, os.listdir(f"/proc/{daemon.pid}/fd")))
    file_limit = next(descriptor for descriptor in itertools.count() if descriptor not in used_descriptors)
    _, hard_limit = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (file_limit, hard_limit))
    return file_limit


def restore_descriptors(daemon):
    _, hard_limit = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def get_limit_warnings(daemon):
    return [record["event"] for record in daemon.get_logs() if "open-file limit" in record["event"]]


@pytest.mark.redis
def test_concurrency_above_the_file_limit_is_reduced_with_a_warning(
    shared_brokers, endpoint, shf, create_admin
):
    system = SystemUnderTest(shared_brokers("redis"), endpoint, shf)
    admin = create_admin(system)
    endpoint.respond = HANG
    bodies = system.publish(generate_payloads(3000))
    system.configure(concurrency=1200, timeout="1m")

    daemon = shf.start(file_limit=1024)

    endpoint.wait_for_requests(896)
    assert admin.get_metric("shf_in_flight_messages") == 896
    (warning,) = get_limit_warnings(daemon)
    assert "open-file limit of 1024" in warning
    assert "orders runs with concurrency = 896" in warning
    endpoint.release()
    endpoint.respond = Response(delay=0.3)
    system.wait_until_finished()
    assert sorted(endpoint.delivered) == bodies
    assert {request.attempt for request in endpoint.requests} == {1}
    assert "changed" not in reload_config(daemon)


def test_subscriptions_together_leave_descriptors_for_the_admin_server(nats_system, endpoint, create_admin):
    system, admin = nats_system, create_admin(nats_system)
    endpoint.respond = HANG
    system.publish(generate_payloads(64))
    system.configure(*(system.build_subscription(name=f"copy-{index}", timeout="1m") for index in range(5)))

    daemon = system.shf.start(file_limit=300)

    wait_until(lambda: "no file descriptor" in daemon.stderr)
    assert admin.get("/readyz").is_success
    assert len(get_limit_warnings(daemon)) == 1
    assert endpoint.peak_concurrency <= 300 - RESERVED_DESCRIPTOR_COUNT + 5
    endpoint.release()
    wait_until(lambda: len(endpoint.delivered) == 5 * 64)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_exhaustion_on_connect_or_lookup_names_the_limit_and_recovers(
    nats_system, endpoint, create_admin, host
):
    system, admin = nats_system, create_admin(nats_system)
    daemon = system.start(endpoint=endpoint.url.replace("127.0.0.1", host))
    admin.get("/healthz")  # Opens the connection that the requests below reuse.
    file_limit = exhaust_descriptors(daemon)

    bodies = system.publish(generate_payloads(10))

    wait_until(lambda: admin.get_metric("shf_responses_total", status="no_file_descriptor"))
    admin.wait_for_states({system.NAME: "no file descriptor"})
    assert (
        f"the open-file limit of {file_limit} is reached: raise" in admin.get_status()[system.NAME]["reason"]
    )
    assert admin.get("/page.js").is_success
    with socket.create_connection(("127.0.0.1", admin.client.base_url.port), timeout=10) as connection:
        assert connection.recv(1) == b""
    daemon.send_signal(signal.SIGHUP)
    daemon.wait_for_log("reload failed")
    restore_descriptors(daemon)
    endpoint.wait_for_delivery(bodies)
    assert {request.attempt for request in endpoint.requests} == {1}
    assert admin.client.get("/healthz", headers={"Connection": "close"}).is_success
    assert admin.get("/healthz").is_success


@pytest.mark.worker_policy
def test_broker_reconnect_and_token_fetch_recover_from_exhaustion(system, endpoint, enter_context):
    token_server = enter_context(Endpoint(Response(200, b'{"access_token": "c0ffee"}')))
    token_server.stop()
    daemon = system.start(
        oauth2={"token_url": token_server.url, "client_id": "shf", "client_secret": "s3cret"}
    )
    _, hard_limit = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    # Below every descriptor in use, so that closing the broker connection frees none.
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, hard_limit))
    bodies = system.publish(generate_payloads(3))
    assert "open-file limit" in daemon.wait_for_log("oauth2 token not fetched")["cause"]

    system.broker.stop()
    daemon.wait_for_log("broker unreachable")
    system.broker.start()
    token_server.start()
    restore_descriptors(daemon)

    endpoint.wait_for_delivery(bodies)


def test_watchdog_pings_continue_without_descriptors(nats_system, enter_context):
    systemd = enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    address = f"shf-test-{os.getpid()}"
    systemd.bind(f"\0{address}")
    systemd.settimeout(10)
    nats_system.configure()
    daemon = nats_system.shf.start(env={"NOTIFY_SOCKET": f"@{address}", "WATCHDOG_USEC": "60000"})
    daemon.wait_for_log("forwarding")

    exhaust_descriptors(daemon)

    while select.select([systemd], [], [], 0)[0]:
        systemd.recv(100)
    assert [systemd.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3
