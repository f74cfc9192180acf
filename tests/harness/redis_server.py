"""One redis-server process: a data node or a sentinel."""

import contextlib
import os
import shutil
import signal
import subprocess

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.harness.ports import HOST, get_free_port
from tests.harness.waiting import wait_until


def _find_executable():
    executable = os.environ.get("SHF_TEST_REDIS_SERVER") or shutil.which("redis-server")
    if not executable:
        raise RuntimeError("redis-server is not installed; install it or set SHF_TEST_REDIS_SERVER")
    return executable


class RedisServer:
    def __init__(self, directory, *options, password=None, config_lines=None):
        """`options` are redis-server's arguments. `password` is for the harness's client.

        With `config_lines` it has a config file, in which it can save its role.
        """
        directory.mkdir(parents=True, exist_ok=True)
        self.port = get_free_port()
        self.client = redis.Redis(
            HOST, self.port, password=password, protocol=2, socket_timeout=30, retry=Retry(NoBackoff(), 1)
        )
        self._options = ["--bind", HOST, "--port", self.port, "--dir", directory, "--save", "", *options]
        if config_lines is not None:
            config_path = directory / "redis.conf"
            config_path.write_text("".join(f"{line}\n" for line in config_lines))
            self._options.insert(0, config_path)
        self._log_path = directory / "redis.log"
        self._process = None
        self._is_frozen = False

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    @property
    def is_responsive(self):
        return self.is_running and not self._is_frozen

    def spawn(self):
        """Start the process, without waiting for it."""
        if not self.is_running:
            with self._log_path.open("ab") as log:
                self._process = subprocess.Popen(
                    [_find_executable(), *map(str, self._options)], stdout=log, stderr=log
                )

    def start(self):
        self.spawn()
        wait_until(self._is_ready, "redis-server to start", state=self._log_path.read_text)

    def stop(self):
        if self.is_running:
            self._process.terminate()
            self._process.wait(30)
        self.client.connection_pool.disconnect()

    def kill(self):
        if self.is_running:
            self._process.kill()
            self._process.wait()
        self.client.connection_pool.disconnect()

    @contextlib.contextmanager
    def freeze(self):
        """Return a context in which the process hangs, and its connections stay open."""
        self._is_frozen = True
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)
            self._is_frozen = False

    def _is_ready(self):
        assert self.is_running, f"redis-server exited:\n{self._log_path.read_text()}"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()
