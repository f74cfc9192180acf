"""A private RabbitMQ node, configured to use minimal resources."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from tests.harness.ports import HOST, get_free_port
from tests.harness.waiting import wait_until

# The executable on Debian's PATH is a wrapper that switches to the system's user and directories.
_DEBIAN_EXECUTABLE = "/usr/lib/rabbitmq/bin/rabbitmq-server"
_MINIMAL_VM_FLAGS = "+S 1:1 +SDcpu 1:1 +SDio 2 +sbwt none +sbwtdcpu none +sbwtdio none +P 65536 +Q 8192"
_START_TIMEOUT = 120
# Refuse what RabbitMQ 4.3 refuses by default. 3.10 ignores this setting.
_ADVANCED_CONFIG = """
[{rabbit, [{permit_deprecated_features, #{transient_nonexcl_queues => false, global_qos => false}}]}].
"""


def _find_executable():
    executable = Path(os.environ.get("SHF_TEST_RABBITMQ_SERVER") or _DEBIAN_EXECUTABLE)
    if not executable.exists():
        raise RuntimeError("rabbitmq-server is not installed; install it or set SHF_TEST_RABBITMQ_SERVER")
    return executable


def _find_erl_call():
    """Return the path of Erlang's erl_call, which starts a hundred times faster than rabbitmqctl."""
    return Path(shutil.which("erl")).resolve().with_name("erl_call")


class PortMapper:
    """Erlang's epmd, which the nodes of a cluster share. One that a node started would outlive it."""

    def __init__(self):
        self.port = get_free_port()
        self.cookie = secrets.token_hex(16)
        self.environment = {"ERL_EPMD_PORT": str(self.port), "ERL_EPMD_ADDRESS": HOST}
        self._process = None

    def start(self):
        if self._process is None:
            self._process = subprocess.Popen(
                ["epmd"], env=os.environ | self.environment, stderr=subprocess.DEVNULL
            )
            wait_until(lambda: _is_port_open(self.port), "epmd")

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None


class RabbitmqServer:
    """Keeps its ports and data across restarts. `port_mapper` must be running before `start`."""

    def __init__(self, directory, port_mapper):
        directory.mkdir(parents=True, exist_ok=True)
        self.port, self._distribution_port = get_free_port(), get_free_port()
        self.node_name = f"rabbit-{self.port}@localhost"
        self.directory = directory
        self.config_lines = []
        self._port_mapper = port_mapper
        self._log_path = directory / "rabbitmq.log"
        self._process = None
        self._is_stopped = self._is_frozen = False

    @property
    def is_running(self):
        return self._process is not None and not (self._is_stopped or self._is_frozen)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def start(self):
        if self._is_frozen:
            self.kill()
        if self._process is None:
            self._spawn_process()
            wait_until(self._is_listening, "RabbitMQ", timeout=_START_TIMEOUT, state=lambda: self.log[-3000:])
            self.evaluate("rabbit:await_startup()")
        elif self._is_stopped:
            self.evaluate("ok = rabbit:start()")
        self._is_stopped = False

    def stop(self):
        """Stop like `rabbitmqctl stop_app`: `start` then recovers from disk, and reuses the Erlang VM."""
        if self.is_running:
            self.evaluate("ok = rabbit:stop()")
            self._is_stopped = True

    def freeze(self):
        """Stop responding without closing any connection, as a host does when it loses power."""
        os.killpg(self._process.pid, signal.SIGSTOP)
        self._is_frozen = True

    def kill(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._process, self._is_frozen = None, False
        # The Erlang VM exits slightly later than the script that started it.
        wait_until(
            lambda: not (_is_port_open(self.port) or _is_port_open(self._distribution_port)),
            "RabbitMQ to exit",
        )

    def evaluate(self, expressions):
        """Evaluate the Erlang `expressions` in the node, and return the result as text."""
        address = f"{HOST}:{self._distribution_port}"
        command = [
            _find_erl_call(),
            "-address",
            address,
            "-c",
            self._port_mapper.cookie,
            "-h",
            f"t{secrets.token_hex(4)}",
        ]
        result = subprocess.run(
            [*command, "-e"],
            input=f"{expressions}.\n",
            capture_output=True,
            text=True,
            timeout=_START_TIMEOUT,
        )
        assert result.stdout.startswith("{ok, "), f"{expressions}: {result.stdout} {result.stderr}"
        return result.stdout.strip()[len("{ok, ") : -1]

    def _spawn_process(self):
        directory = self.directory
        (directory / "plugins").write_text("[].\n")
        (directory / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {HOST}:{self.port}\nlog.console = true\nlog.console.level = warning\n"
            f"log.file = false\n{'\n'.join(self.config_lines)}\n"
        )
        (directory / "advanced.config").write_text(_ADVANCED_CONFIG)
        cookie = directory / ".erlang.cookie"
        cookie.write_text(self._port_mapper.cookie)
        cookie.chmod(0o600)
        loopback_flags = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        environment = os.environ | {
            "HOME": str(directory),
            **self._port_mapper.environment,
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_NODENAME": self.node_name,
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONF_ENV_FILE": str(directory / "absent"),
            "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_LOG_BASE": str(directory),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{_MINIMAL_VM_FLAGS} {loopback_flags}",
        }
        with self._log_path.open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "cwd": directory}
            self._process = subprocess.Popen(
                [_find_executable()], env=environment, start_new_session=True, **options
            )

    def _is_listening(self):
        assert self._process.poll() is None, f"RabbitMQ exited:\n{self.log[-3000:]}"
        return _is_port_open(self.port)


def _is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
