"""Runs the installed `shf` command, as a user would."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.harness.waiting import DEFAULT_TIMEOUT, wait_until

PROGRAM = Path(sys.executable).with_name("shf")

# Without cached bytecode, each of a suite's hundreds of runs would compile every module again.
_EXCLUDED_VARIABLE_PATTERN = re.compile(r"CONFIG|PYTHONDONTWRITEBYTECODE|(?i:.*_proxy)")
_CRASH_PATTERN = re.compile(
    r"Traceback \(most recent call last\)|was never awaited|was never retrieved|panicked at"
)


def get_inherited_environment():
    return {
        name: value for name, value in os.environ.items() if not _EXCLUDED_VARIABLE_PATTERN.fullmatch(name)
    }


class Shf:
    """Runs shf in `directory`. Leaving `with` kills the remaining processes, and fails on any traceback.

    With a `fork_server`, processes are forked from it, unless they need settings that only an exec applies.
    """

    def __init__(self, directory, fork_server=None):
        self._fork_server = fork_server
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.config_path = directory / "config.conf"
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            if crash := _CRASH_PATTERN.search(log := process.stderr):
                # In a long run, the traceback precedes the last lines that `format_report` shows.
                excerpt = log[max(0, crash.start() - 1000) : crash.end() + 4000]
                raise AssertionError(f"shf printed a traceback\n{excerpt}\n{process.format_report()}")

    def configure(self, forwarder):
        """Write ./config.conf, from HOCON text or from the `forwarder` block as a dict."""
        text = forwarder if isinstance(forwarder, str) else f"forwarder {format_hocon(forwarder)}\n"
        self.config_path.write_text(text)

    def start(self, *arguments, env=None, stdin=b"", stderr=None, file_limit=None):
        """Start shf without waiting for it. With no `arguments`, it runs the daemon.

        `stderr` is a descriptor that replaces the log file. `file_limit` is the hard RLIMIT_NOFILE.
        """
        path_stem = self.directory / f"shf-{len(self.processes) + 1}"
        arguments = [str(argument) for argument in arguments]
        fork_server = self._fork_server if stderr is None and file_limit is None else None
        self.processes.append(
            Process(arguments, path_stem, env or {}, stdin, stderr, file_limit, fork_server)
        )
        return self.processes[-1]

    def run(self, *arguments, expect=0, timeout=DEFAULT_TIMEOUT * 2, **options):
        """Run shf to completion, and assert that its exit code is `expect`, unless that is None."""
        __tracebackhide__ = True
        process = self.start(*arguments, **options)
        exit_code = process.wait(timeout)
        assert expect in (None, exit_code), f"expected exit code {expect}\n{process.format_report()}"
        return process

    def format_report(self):
        config = self.config_path.read_text()[:4000] if self.config_path.exists() else ""
        return "\n".join([config, *(process.format_report() for process in self.processes)])


class Process:
    """One run of shf. Its output goes to files, so that it never blocks on a full pipe."""

    def __init__(self, arguments, path_stem, env, stdin, stderr=None, file_limit=None, fork_server=None):
        self.arguments = arguments
        stdin_path, self._stdout_path, self._stderr_path = (
            path_stem.with_suffix(suffix) for suffix in (".in", ".out", ".err")
        )
        stdin_path.write_bytes(stdin)
        env = get_inherited_environment() | env
        if fork_server:
            stream_paths = [stdin_path, self._stdout_path, self._stderr_path]
            self._popen = fork_server.fork([PROGRAM, *arguments], stream_paths, path_stem.parent, env)
        else:
            launcher = ["prlimit", f"--nofile={file_limit}"] if file_limit else []
            with (
                stdin_path.open("rb") as stdin_file,
                self._stdout_path.open("wb") as stdout_file,
                self._stderr_path.open("wb") as stderr_file,
            ):
                self._popen = subprocess.Popen(
                    [*launcher, PROGRAM, *arguments],
                    stdin=stdin_file,
                    stdout=stdout_file,
                    stderr=stderr_file if stderr is None else stderr,
                    cwd=path_stem.parent,
                    env=env,
                    start_new_session=True,  # so that `kill` also kills a server that shf started
                )
        self.pid = self._popen.pid

    @property
    def exit_code(self):
        return self._popen.poll()

    @property
    def is_running(self):
        return self.exit_code is None

    @property
    def stdout_bytes(self):
        return self._stdout_path.read_bytes()

    @property
    def stdout(self):
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self):
        return self._stderr_path.read_text(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.stdout_bytes.splitlines()]

    @property
    def peak_rss_mb(self):
        """The peak resident memory so far. Available only on Linux, while the process runs."""
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) / 1024

    def get_logs(self, event=None, **fields):
        """Return the log records so far that match `event`, if given, and `fields`."""
        expected_fields = fields | ({"event": event} if event else {})
        complete_lines = self.stderr.split("\n")[:-1]
        records = (json.loads(line) for line in complete_lines if line.startswith("{"))
        return [record for record in records if expected_fields.items() <= record.items()]

    def wait_for_log(self, event, *, count=1, timeout=DEFAULT_TIMEOUT, **fields):
        """Wait until `count` records match `event` and `fields`, and return the last of those."""
        __tracebackhide__ = True
        description = f"{count} x {event!r} {fields or ''} in the log"
        wait_until(
            lambda: not self.is_running or len(self.get_logs(event, **fields)) >= count,
            description,
            timeout=timeout,
        )
        records = self.get_logs(event, **fields)
        assert len(records) >= count, f"shf exited without {description}\n{self.format_report()}"
        return records[count - 1]

    def send_signal(self, signal_number):
        self._popen.send_signal(signal_number)

    def wait(self, timeout=DEFAULT_TIMEOUT):
        """Wait for the process to exit, and return its exit code."""
        __tracebackhide__ = True
        wait_until(lambda: not self.is_running, "shf to exit", timeout=timeout)
        return self.exit_code

    def begin_stop(self, signal_number=signal.SIGTERM):
        """Send `signal_number`, and wait until the daemon logs that it is stopping."""
        self.send_signal(signal_number)
        self.wait_for_log("stopping")

    def stop(self, signal_number=signal.SIGTERM):
        """Send `signal_number`, and assert that the process exits with 0."""
        __tracebackhide__ = True
        self.send_signal(signal_number)
        assert self.wait() == 0, f"shf did not stop cleanly\n{self.format_report()}"

    def kill(self):
        if self.is_running:
            os.killpg(self.pid, signal.SIGKILL)
            self._popen.wait()

    def format_report(self, line_count=40):
        tail = [
            line[:600] for line in self.stdout.splitlines()[-10:] + self.stderr.splitlines()[-line_count:]
        ]
        return "\n".join([f"$ shf {' '.join(self.arguments)}  (exit code {self.exit_code})", *tail])


def format_hocon(value, indent=""):
    """Serialize `value` as HOCON. In keys `_` becomes `-`, so that settings can be keyword arguments."""
    if isinstance(value, dict):
        inner_indent = indent + "  "
        pairs = [
            f"{inner_indent}{key.replace('_', '-')} = {format_hocon(item, inner_indent)}\n"
            for key, item in value.items()
            if item is not None
        ]
        return "{\n" + "".join(pairs) + indent + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(format_hocon(item, indent) for item in value) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)
