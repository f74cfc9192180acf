"""The daemon imports an optional feature's libraries only if its config uses them."""

import pytest

from tests.harness import get_free_port


@pytest.mark.new_interpreter
def test_daemon_imports_no_library_of_an_unused_feature(nats_system, shf):
    """Each would add a megabyte or more to its memory."""
    nats_system.forwarder["admin"] = {"listen": f"127.0.0.1:{get_free_port()}"}
    nats_system.configure()
    daemon = shf.start(env={"PYTHONPROFILEIMPORTTIME": "1"})
    daemon.wait_for_log("forwarding")
    daemon.stop()

    modules = {line.rpartition("|")[2].strip() for line in daemon.stderr.splitlines()}
    assert "uvicorn.server" in modules
    assert not modules & {
        "opentelemetry",
        "httpx",
        "httpunk",
        "redis",
        "aiormq",
        "rich.console",
        "anyio._core._sockets",
    }
