import os
import signal
import socket

import pytest

from tests.harness import get_free_port, wait_until


@pytest.fixture
def port():
    return get_free_port()


@pytest.fixture
def start_daemon(shf, endpoint, port, tmp_path):
    nats = {"url": f"nats://127.0.0.1:{port}", "user": "me", "password": 'pa$$ "wörd"'}
    shf.configure({"nats": nats, "subscriptions": [{"subject": "orders", "endpoint": endpoint.url}]})
    return lambda *flags: shf.start("--embedded", *flags, env={"XDG_STATE_HOME": str(tmp_path / "state")})


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_server_data_persists_between_runs(start_daemon, shf, endpoint, port):
    endpoint.respond = lambda request: 500 if request.body == b"later" else 200
    daemon = start_daemon()
    daemon.wait_for_log("forwarding")
    shf.run("publish", "orders", "--lines", stdin=b"now\nlater")
    endpoint.wait_for_requests(2)
    daemon.stop(signal.SIGINT)
    assert not is_listening(port)
    assert not daemon.get_logs("broker unreachable")

    endpoint.respond = 200
    assert start_daemon("--drain").wait() == 0
    assert endpoint.delivered == [b"now", b"later"]


def test_server_exits_when_daemon_is_killed(start_daemon, port):
    daemon = start_daemon()
    daemon.wait_for_log("forwarding")
    assert is_listening(port)
    daemon.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_listening(port))


@pytest.mark.usefixtures("start_daemon")
@pytest.mark.parametrize("command", ["--embedded", "demo"])
def test_sigterm_during_server_startup_stops_server_before_exit(shf, tmp_path, command):
    start_marker, exit_marker, fake_server = (tmp_path / name for name in ("started", "ended", "nats-server"))
    delayed_exit_trap = f"trap 'sleep 0.3; touch {exit_marker}; exit' INT"
    fake_server.write_text(
        f"#!/bin/sh\n{delayed_exit_trap}\ntouch {start_marker}\nwhile :; do sleep 0.05; done\n"
    )
    fake_server.chmod(0o700)
    daemon = shf.start(
        command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}", "XDG_STATE_HOME": str(tmp_path)}
    )
    wait_until(start_marker.exists)
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait() == 0
    assert exit_marker.exists()
    assert "Traceback" not in daemon.stderr


def test_port_in_use_is_reported(start_daemon, port):
    with socket.create_server(("127.0.0.1", port)):
        daemon = start_daemon()
        assert daemon.wait() == 1
    assert "address already in use" in daemon.stderr


def test_multiple_urls_are_rejected(shf, endpoint):
    nats = {"url": f"nats://127.0.0.1:{get_free_port()},nats://127.0.0.1:{get_free_port()}"}
    shf.configure({"nats": nats, "subscriptions": [{"subject": "orders", "endpoint": endpoint.url}]})
    assert "one loopback URL" in shf.run("--embedded", expect=2).stderr
