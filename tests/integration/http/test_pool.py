"""Connection reuse, resending, DNS and connecting."""

import asyncio
import contextlib
import math
import socket
import threading
import time
import weakref

import pytest

from shf.core.models import ErrorKind
from shf.http.transport import connector, pool
from shf.http.transport.timeouts import TimeoutQueue
from tests.harness import HANG, Endpoint, generate_payloads, get_free_port, holds_for_duration, wait_until
from tests.harness.ports import HOST
from tests.harness.raw_server import OK_RESPONSE, respond_always

OTHER_HOST = "127.0.0.2"


@pytest.fixture
def addresses(monkeypatch):
    """The list of IP addresses to which every name resolves. Resolution fails while it is empty."""
    hosts = [HOST]

    async def resolve_host(_, port):
        if not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port)) for host in hosts]

    monkeypatch.setattr(connector, "resolve_host", resolve_host)
    return hosts


@pytest.fixture
def unresponsive_port():
    """A port on HOST whose accept queue is full, so that the kernel drops every SYN."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((HOST, get_free_port()), backlog=0))
        stack.enter_context(socket.create_connection(listener.getsockname()))
        yield listener.getsockname()[1]


def test_host_that_never_accepts_is_an_outage(nats_system, unresponsive_port):
    nats_system.publish(generate_payloads(8))

    daemon = nats_system.start(
        endpoint=f"http://{HOST}:{unresponsive_port}/", timeout="1s", retry={"max_attempts": 2}
    )

    assert daemon.wait_for_log("endpoint down")["cause"] == "connection failed: no connection in 1s"
    assert holds_for_duration(lambda: nats_system.unfinished_count == 8, 3)
    assert nats_system.list_dead_letters() == []


def test_unresponsive_first_address_does_not_use_up_the_connect_timeout(
    addresses, unresponsive_port, start_server, open_sender
):
    start_server(respond_always(OK_RESPONSE), host=OTHER_HOST, port=unresponsive_port)
    addresses.append(OTHER_HOST)

    assert open_sender(f"http://receiver.test:{unresponsive_port}/").send().status == 200


def test_connect_errors_have_their_own_kinds(addresses, open_sender):
    sender = open_sender(f"http://receiver.test:{get_free_port()}/")
    addresses.clear()
    assert str(sender.send()) == "name not resolved: Name or service not known"

    addresses.append(HOST)
    assert str(sender.send()) == "connection refused"


def test_busy_pool_follows_a_dns_change_and_survives_a_dns_failure(
    addresses, start_server, open_sender, monkeypatch
):
    assert pool.ROUTE_CHECK_INTERVAL + connector.DNS_CACHE_TTL < 30
    monkeypatch.setattr(pool, "ROUTE_CHECK_INTERVAL", 0.05)
    monkeypatch.setattr(connector, "DNS_CACHE_TTL", 0)
    old_server = start_server(respond_always(OK_RESPONSE))
    start_server(respond_always(OK_RESPONSE.replace(b"200", b"201")), host=OTHER_HOST, port=old_server.port)
    sender = open_sender(f"http://receiver.test:{old_server.port}/")

    def send_for(duration):
        deadline = time.monotonic() + duration
        return {sender.send().status for _ in iter(lambda: time.monotonic() > deadline, True)}

    assert send_for(0.3) == {200}
    addresses.clear()
    assert (send_for(0.3), old_server.connection_count) == ({200}, 1)
    addresses.append(OTHER_HOST)
    wait_until(lambda: sender.send().status == 201)
    assert send_for(0.2) == {201}


@pytest.mark.parametrize("reset", [False, True], ids=["FIN", "RST"])
def test_request_is_resent_if_the_server_had_closed_the_connection(connect, reset):
    bodies, may_close = [], threading.Semaphore(0)

    def respond_once(connection):
        bodies.append(connection.read_request()[1])
        connection.write(OK_RESPONSE)
        may_close.acquire()
        connection.close(reset=reset)

    server, sender = connect(respond_once)
    payloads = [b"first", b"second", bytes(100_000)]

    for count, payload in enumerate(payloads, start=1):
        assert str(sender.send(payload)) == "status 200"
        may_close.release()
        wait_until(lambda count=count: server.closed_count == count)  # The sender's loop is not running.

    assert bodies == payloads


@pytest.mark.parametrize(
    "last_response", [b"", b"HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n"], ids=["none", "408"]
)
@pytest.mark.parametrize("size", [100, 20_000])
def test_close_in_any_loop_iteration_before_the_write_causes_a_resend(connect, size, last_response):
    may_close = threading.Semaphore(0)

    def respond_once(connection):
        connection.read_request()
        connection.write(OK_RESPONSE)
        may_close.acquire()
        connection.write(last_response)
        connection.close(reset=not last_response)

    server, sender = connect(respond_once, timeout="1h")

    async def send_after_close(iteration_count):
        def close_connection():  # It blocks the loop.
            may_close.release()
            wait_until(lambda: server.closed_count > iteration_count)

        asyncio.get_running_loop().call_soon(close_connection)
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        return await sender.send_async(bytes(size))

    sender.send()
    assert [str(sender.run(send_after_close(count))) for count in range(6)] == ["status 200"] * 6


@pytest.mark.parametrize("reset", [False, True], ids=["FIN", "RST"])
def test_request_that_the_server_read_is_not_resent(connect, reset):
    bodies = []

    def close_on_second_request(connection):
        connection.read_request()
        connection.write(OK_RESPONSE)
        bodies.append(connection.read_request()[1])
        connection.close(reset=reset)

    server, sender = connect(close_on_second_request)
    sender.send(b"first")

    assert sender.send(b"second").error_kind is ErrorKind.CONNECTION_LOST
    assert (bodies, server.connection_count) == ([b"second"], 1)


@pytest.mark.parametrize("keep_alive", [None, 1], ids=["2s, not announced", "Keep-Alive: timeout=1"])
def test_fire_forget_does_not_reuse_a_connection_near_the_idle_limit(nats_system, start_server, keep_alive):
    idle_limit = (keep_alive or 2) - 0.2
    header = f"Keep-Alive: timeout={keep_alive}\r\n" if keep_alive else ""
    bodies = []

    def drop_late_requests(connection):
        deadline = None
        while (request := connection.read_request()) and (deadline is None or time.monotonic() < deadline):
            bodies.append(request[1])
            connection.write(f"HTTP/1.1 204 OK\r\n{header}\r\n".encode())
            deadline = time.monotonic() + idle_limit

    server = start_server(drop_late_requests)
    payloads = nats_system.publish(generate_payloads(3))

    nats_system.drain(endpoint=server.url, strategy="fire-forget", rate_limit=f"1/{idle_limit + 0.1:.1f}s")

    assert bodies == payloads


def test_one_stale_connection_discards_the_idle_ones(connect):
    barrier = threading.Barrier(64)

    def forget_after_first_request(connection):
        connection.read_request()
        if connection.index < barrier.parties:
            barrier.wait()
        connection.write(OK_RESPONSE)
        connection.read_request()
        connection.close(reset=True)

    server, sender = connect(forget_after_first_request, timeout="30s")
    assert {result.status for result in sender.send_concurrently(generate_payloads(64))} == {200}

    assert sender.send().error_kind is ErrorKind.CONNECTION_LOST
    assert (sender.send().status, server.connection_count) == (200, 65)


def test_forgotten_connections_cause_no_outage(nats_system, start_server):
    barrier, delivered = threading.Barrier(64), []

    def forget_first_connections(connection):
        while request := connection.read_request():
            if connection.index < barrier.parties:
                if request[1].startswith(b"late"):
                    connection.close(reset=True)
                    return
                barrier.wait()
            delivered.append(request[1])
            connection.write(OK_RESPONSE)

    daemon = nats_system.start(endpoint=start_server(forget_first_connections).url, timeout="30s")
    nats_system.publish(generate_payloads(64))
    wait_until(lambda: len(delivered) == 64)

    for payload in generate_payloads(8, "late"):
        nats_system.publish([payload])
        wait_until(lambda payload=payload: payload in delivered)

    assert len(daemon.get_logs("delivery failed")) <= 1
    assert not daemon.get_logs("endpoint down")


def test_idle_connections_are_closed_and_leave_no_task(connect):
    server, sender = connect(respond_always(OK_RESPONSE))
    sender.send_concurrently(generate_payloads(4))

    sender.run_until(lambda: server.closed_count == 4 and len(asyncio.all_tasks()) == 1)

    assert sender.send().status == 200


def test_cancelled_request_closes_its_connection(enter_context, open_sender):
    endpoint = enter_context(Endpoint(lambda request: HANG if request.body == b"cancelled" else 201))
    sender = open_sender(endpoint.url, timeout="1h")

    async def send_and_cancel():
        task = asyncio.create_task(sender.send_async(b"cancelled"))
        await asyncio.to_thread(endpoint.wait_for_requests, 1)
        task.cancel()

    sender.run(send_and_cancel())

    sender.run_until(lambda: endpoint.in_flight == 0)
    assert sender.send().status == 201


def test_request_that_is_cancelled_before_its_write_is_not_sent(endpoint, open_sender):
    sender = open_sender(endpoint.url)
    sender.send(b"first")

    async def send_and_cancel():
        task = asyncio.create_task(sender.send_async(b"cancelled"))
        await asyncio.sleep(0)
        task.cancel()

    sender.run(send_and_cancel())
    sender.send(b"last")

    assert endpoint.bodies == [b"first", b"last"]


def test_reload_retires_a_connection_that_is_being_opened(connect):
    server, sender = connect(respond_always(OK_RESPONSE))

    async def send_and_reload():
        task = asyncio.create_task(sender.send_async())
        await asyncio.sleep(0)
        sender.client.reconfigure([sender.subscription])
        return await task

    assert (sender.run(send_and_reload()).status, sender.send().status, server.connection_count) == (
        200,
        200,
        2,
    )


def test_infinite_timeout_leaves_no_timer_that_keeps_its_queue_alive():
    async def is_queue_freed():
        timeouts = TimeoutQueue(math.inf)
        timeouts.add(print)
        reference = weakref.ref(timeouts)
        del timeouts
        return reference() is None

    assert asyncio.run(is_queue_freed())


def test_subscriptions_share_no_connection(nats_system, start_server):
    names_by_connection = {}

    def record_name(connection):
        while request := connection.read_request():
            names_by_connection.setdefault(connection.index, set()).add(request[0].split()[1])
            connection.write(OK_RESPONSE)

    url = start_server(record_name).url
    nats_system.publish(generate_payloads(200))

    nats_system.drain(*(nats_system.build_subscription(name=name, endpoint=f"{url}/{name}") for name in "ab"))

    assert {frozenset(names) for names in names_by_connection.values()} == {
        frozenset({b"/hook/a"}),
        frozenset({b"/hook/b"}),
    }
