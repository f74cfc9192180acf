"""Starts and queries fork_server.py."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from tests.harness.runner import get_inherited_environment
from tests.harness.waiting import wait_until


class ForkServer:
    def __enter__(self):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("fork_server.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=get_inherited_environment(),
            text=True,
        )
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def fork(self, arguments, stream_paths, directory, env):
        """Run shf in a new session. `stream_paths` are the files for stdin, stdout and stderr."""
        for path in stream_paths:
            path.touch()
        request = {"arguments": arguments, "stream_paths": stream_paths, "directory": directory, "env": env}
        return ForkedProcess(self, self.send_request(request))

    def send_request(self, request):
        with self._lock:
            print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())


class ForkedProcess:
    """The part of `subprocess.Popen` that the runner uses."""

    def __init__(self, server, pid):
        self.pid = pid
        self._server = server
        self._exit_code = None
        self._lock = threading.Lock()

    def poll(self):
        with self._lock:
            if self._exit_code is None:
                self._exit_code = self._server.send_request({"poll": self.pid})
            return self._exit_code

    def wait(self):
        wait_until(lambda: self.poll() is not None, f"the process {self.pid} to exit")

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)
