"""A process under measurement, pinned to a dedicated core. Linux only."""

import itertools
import os
import re
import subprocess
from pathlib import Path

from tests.harness import wait_until

DEFAULT_TIMEOUT = 120

_process_numbers = itertools.count()


def reserve_forwarder_core():
    """Pin this process, and the servers that it starts, to one core. Return another for the forwarder."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit(f"The benchmarks need 2 cores, but {len(cores)} is available.")
    # The first and the last are the least likely to be two threads of one physical core.
    os.sched_setaffinity(0, {cores[0]})
    return cores[-1]


def get_shared_core_idle_seconds():
    """Return the idle time of the core that the broker, nginx and this process share."""
    (core,) = os.sched_getaffinity(0)
    ticks = re.search(rf"^cpu{core} (.*)", Path("/proc/stat").read_text(), re.MULTILINE)[1].split()
    return (int(ticks[3]) + int(ticks[4])) / os.sysconf("SC_CLK_TCK")


class PinnedProcess:
    def __init__(self, command, core, directory, stdin=None):
        self.stdout_path = directory / f"stdout-{(number := next(_process_numbers))}"
        self._stderr_path = directory / f"stderr-{number}"
        self._peak_rss_mb = 0
        with self.stdout_path.open("wb") as stdout_file, self._stderr_path.open("wb") as stderr_file:
            self._popen = subprocess.Popen(
                ["taskset", "--cpu-list", str(core), *map(str, command)],
                stdin=stdin or subprocess.DEVNULL,
                stdout=stdout_file,
                stderr=stderr_file,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def count_log_records(self, event):
        return self._stderr_path.read_text(errors="replace").count(f'"event": "{event}"')

    def stop(self):
        self._popen.terminate()
        self.wait_for_exit()

    def kill(self):
        self._popen.kill()
        self._popen.wait()

    def get_cpu_seconds(self):
        user_ticks, system_ticks = self._read_proc_file("stat").rpartition(")")[2].split()[11:13]
        return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")

    def get_peak_rss_mb(self):
        """Return the highest peak RSS sampled so far. `ru_maxrss` would include this process's memory."""
        if self._popen.returncode is None and (
            match := re.search(r"VmHWM:\s*(\d+)", self._read_proc_file("status"))
        ):
            self._peak_rss_mb = int(match[1]) * 1024 / 1e6
        return self._peak_rss_mb

    def wait_until(self, condition):
        def check_condition():
            if self._popen.poll() is not None:
                raise self._create_exit_error()
            return condition()

        wait_until(
            check_condition,
            "the forwarder to make progress",
            timeout=DEFAULT_TIMEOUT,
            state=self._read_log_tail,
        )

    def wait_for_exit(self):
        def has_exited():
            self.get_peak_rss_mb()
            return self._popen.poll() is not None

        wait_until(has_exited, "the command to exit", timeout=DEFAULT_TIMEOUT, state=self._read_log_tail)
        if self._popen.returncode:
            raise self._create_exit_error()

    def _read_proc_file(self, name):
        return Path(f"/proc/{self._popen.pid}/{name}").read_text()

    def _read_log_tail(self):
        return self._stderr_path.read_text(errors="replace")[-2000:]

    def _create_exit_error(self):
        return SystemExit(
            f"{' '.join(self._popen.args)} exited with {self._popen.returncode}\n{self._read_log_tail()}"
        )
