"""The systemd units are valid, and match shf's shutdown behavior and exit codes."""

import re
import shutil
import socket
import tempfile

import pytest

from tests.harness import get_free_port, wait_until
from tests.harness.runner import PROGRAM
from tests.harness.waiting import DEFAULT_TIMEOUT
from tests.packaging.commands import PROJECT_ROOT, run_command

UNIT = (PROJECT_ROOT / "deploy/shf.service").read_text()
TEMPLATE = (PROJECT_ROOT / "deploy/shf@.service").read_text()


def get_unit_setting(name):
    return re.search(rf"^{name}=(.*)", UNIT, re.MULTILINE)[1]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="this system has no systemd")
@pytest.mark.parametrize("name", ["shf.service", "shf@.service"])
def test_unit_passes_systemd_analyze_verify(name, tmp_path):
    # It also checks that the program exists.
    text = (PROJECT_ROOT / "deploy" / name).read_text().replace("/opt/shf/bin/shf", str(PROGRAM))
    (tmp_path / name).write_text(text)

    # A misspelled setting is only a warning, so the exit code is not enough.
    assert name.removesuffix(".service") not in run_command("systemd-analyze", "verify", name, cwd=tmp_path)


def test_template_unit_differs_only_in_instance_name():
    assert TEMPLATE.replace(" (%i)", "").replace("%i", "shf") == UNIT


def test_invalid_config_exit_code_prevents_restart(shf):
    shf.configure("forwarder {}")
    _, *arguments = get_unit_setting("ExecStart").replace("/etc/shf/shf.conf", str(shf.config_path)).split()

    process = shf.run(*arguments, expect=int(get_unit_setting("RestartPreventExitStatus")))

    assert "subscriptions" in process.stderr


def test_stop_timeout_exceeds_default_shutdown_grace(shf):
    subscription = {"subject": "orders", "endpoint": f"http://127.0.0.1:{get_free_port()}/"}
    shf.configure({"nats": {"url": f"nats://127.0.0.1:{get_free_port()}"}, "subscriptions": [subscription]})

    grace_seconds = re.search(r"shutdown-grace\W+(\d+)s", shf.run("check").stdout)[1]

    assert int(get_unit_setting("TimeoutStopSec").removesuffix("s")) > int(grace_seconds)


def test_daemon_notifies_ready_watchdog_and_stopping_while_broker_is_down(shf, enter_context):
    notify_socket = enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    # tmp_path is too long for a socket address.
    path = f"{enter_context(tempfile.TemporaryDirectory())}/notify"
    notify_socket.bind(path)
    notify_socket.settimeout(DEFAULT_TIMEOUT)
    subscription = {"subject": "orders", "endpoint": f"http://127.0.0.1:{get_free_port()}/"}
    shf.configure({"nats": {"url": f"nats://127.0.0.1:{get_free_port()}"}, "subscriptions": [subscription]})

    daemon = shf.start(env={"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "600000"})

    assert [notify_socket.recv(100) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    daemon.begin_stop()
    wait_until(lambda: notify_socket.recv(100) == b"STOPPING=1")
    assert daemon.wait() == 0
