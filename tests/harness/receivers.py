"""Third-party HTTP servers in child processes. Each appends the requests that it gets to a JSON log."""

import json
import socket
import subprocess
import sys
from pathlib import Path

from tests.harness.ports import HOST, get_free_port
from tests.harness.waiting import wait_until

_DIRECTORY = Path(__file__).parent
_COMMANDS = {
    "express": ["node", _DIRECTORY / "express_receiver.mjs"],
    "fastapi": [sys.executable, "-P", _DIRECTORY / "fastapi_receiver.py"],
    "node": ["node", _DIRECTORY / "node_receiver.mjs"],
    "uvicorn": [sys.executable, "-P", _DIRECTORY / "uvicorn_receiver.py"],
}


class Receiver:
    """`node` and `uvicorn` respond with the status that ends the path, and the frameworks have one route.

    With `pem_file`, `node` serves HTTP/2 over TLS.
    """

    def __init__(self, name, directory, pem_file=None):
        self.port = get_free_port()
        self.origin = f"{'https' if pem_file else 'http'}://{HOST}:{self.port}"
        self._log_path = directory / f"{name}-{self.port}.log"
        self._command = [*_COMMANDS[name], HOST, str(self.port), self._log_path, *filter(None, [pem_file])]

    def __enter__(self):
        self._log_path.touch()
        self._process = subprocess.Popen(self._command)
        wait_until(self._is_listening, "the receiver to start")
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def read_requests(self):
        """Return the `method`, `target`, `headers` and `body_sha256` of each request, or a route's orders."""
        return [json.loads(line) for line in self._log_path.read_text().split("\n")[:-1]]

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0
