"""A private nats-server process."""

import os
import re
import shutil
import signal
import socket
import subprocess

from tests.harness.ports import HOST, get_free_port
from tests.harness.waiting import wait_until


def _find_executable():
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
    executable = os.environ.get("SHF_TEST_NATS_SERVER") or shutil.which("nats-server", path=search_path)
    if not executable:
        raise RuntimeError("nats-server is not installed; install it or set SHF_TEST_NATS_SERVER")
    return executable


def get_server_version():
    """Return the major and minor version of the nats-server that the tests run."""
    output = subprocess.check_output([_find_executable(), "--version"], text=True)
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", output).groups()))


class NatsServer:
    """Keeps its port and data across restarts. `config` and `jetstream` are added to its config file."""

    def __init__(self, directory, config="", *, jetstream=""):
        directory.mkdir(parents=True, exist_ok=True)
        self.port = get_free_port()
        self.url = f"nats://{HOST}:{self.port}"
        self.config = config
        self._jetstream_config = jetstream
        self._directory = directory
        self._log_path = directory / "nats.log"
        self._process = None

    @classmethod
    def create_cluster(cls, directory, size=3):
        """Return `size` servers, not yet started, that form one cluster."""
        ports = [get_free_port() for _ in range(size)]
        routes = ", ".join(f'"nats://{HOST}:{port}"' for port in ports)
        # no_advertise: clients use the URLs they were given, and so cannot bypass a proxy.
        config_template = 'cluster {{ name: test, listen: "{}:{}", no_advertise: true, routes: [{}] }}'
        return [
            cls(directory / f"node{index}", config_template.format(HOST, port, routes))
            for index, port in enumerate(ports)
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def name(self):
        return f"nats-{self.port}"

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def start(self):
        if self.is_running:
            return
        path = self._write_config()
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen([_find_executable(), "-c", path], stdout=log, stderr=log)
        try:
            wait_until(self._is_ready, "nats-server to start", state=lambda: self.log)
        except BaseException:
            self.kill()
            raise

    def stop(self):
        if self.is_running:
            self._process.terminate()
            self._process.wait(30)

    def kill(self):
        if self.is_running:
            self._process.kill()
            self._process.wait()

    def restart(self):
        self.stop()
        self.start()

    def reload(self, config):
        """Apply `config` without a restart."""
        self.config = config
        self._write_config()
        reload_count = self.log.count("Reloaded server configuration")
        self._process.send_signal(signal.SIGHUP)
        wait_until(
            lambda: self.log.count("Reloaded server configuration") > reload_count, state=lambda: self.log
        )

    def _write_config(self):
        path = self._directory / "nats.conf"
        path.write_text(
            f'server_name: {self.name}\nlisten: "{HOST}:{self.port}"\n'
            f'jetstream {{\nstore_dir: "{self._directory}"\n{self._jetstream_config}\n}}\n{self.config}\n'
        )
        return path

    def _is_ready(self):
        assert self.is_running, f"nats-server exited:\n{self.log}"
        if "handshake_first" in self.config:  # It sends nothing before the TLS handshake.
            return "Server is ready" in self.log.rpartition("Starting nats-server")[2]
        try:
            with socket.create_connection((HOST, self.port), timeout=5) as connection:
                return connection.recv(4) == b"INFO"
        except OSError:
            return False
