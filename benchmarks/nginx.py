"""The endpoint: nginx, which uses little CPU compared with a forwarder. nginx.conf defines its paths."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import trustme

from shf.daemon.process import raise_file_limit
from tests.harness import get_free_port, wait_until
from tests.harness.ports import HOST


class Nginx:
    def __init__(self, directory, directives="keepalive_requests 100000000;"):
        directory.mkdir()
        self._directory = directory
        self._directives = directives
        self._response_log_path = directory / "responses.log"
        self._port, self._tls_port = get_free_port(), get_free_port()
        self.ca_file, self.client_file = directory / "ca.pem", directory / "client.pem"
        ca = trustme.CA()
        ca.cert_pem.write_to_path(self.ca_file)
        for name, path in (HOST, directory / "server.pem"), ("client.test", self.client_file):
            ca.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(path)

    def __enter__(self):
        raise_file_limit()  # nginx and the forwarders inherit the limit
        template = Path(__file__).with_name("nginx.conf").read_text()
        template = template.replace("@DIRECTIVES@", self._directives)
        template = template.replace("@QUARTER_PAGE@", "x" * 2500)
        template = template.replace("@TLS_ADDRESS@", f"{HOST}:{self._tls_port}")
        (self._directory / "nginx.conf").write_text(template.replace("@ADDRESS@", f"{HOST}:{self._port}"))
        executable = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
        self._process = subprocess.Popen(
            [executable, "-p", self._directory, "-c", "nginx.conf", "-e", "stderr"]
        )
        wait_until(self._is_listening, "nginx to start")
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def get_url(self, path, *, secure=False):
        return f"https://{HOST}:{self._tls_port}{path}" if secure else f"http://{HOST}:{self._port}{path}"

    def read_client_log(self):
        """Return the protocol, client certificate verification result and user of the requests to /who."""
        return set((self._directory / "callers.log").read_text().splitlines())

    def read_request_log(self):
        """Return the connection number and the idempotency key of each request to /recorded."""
        return [line.split() for line in (self._directory / "requests.log").read_text().splitlines()]

    def read_response_timestamps(self):
        """Return the time of each response from /timed and /slow, in Unix milliseconds."""
        return [int(line.replace(".", "")) for line in self._response_log_path.read_text().split("\n")[:-1]]

    def has_responded(self):
        return self._response_log_path.stat().st_size > 0

    def restart(self):
        """Drop the pending requests and clear the response log."""
        self.__exit__()
        self._response_log_path.unlink()
        self.__enter__()

    def _is_listening(self):
        if self._process.poll() is not None:
            raise SystemExit("nginx did not start. It needs the echo module, from libnginx-mod-http-echo.")
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self._port)) == 0
