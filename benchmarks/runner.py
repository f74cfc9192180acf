"""The measurements that the scenarios combine."""

import contextlib
import shutil
import statistics
import time
from typing import NamedTuple

from benchmarks.backlog import Backlog
from benchmarks.implementations import BASELINES, SHF, build_shf_command
from benchmarks.nginx import Nginx
from benchmarks.process import PinnedProcess, get_shared_core_idle_seconds


class Throughput(NamedTuple):
    messages_per_second: float
    cpu_us_per_message: float
    peak_rss_mb: float
    other_core_utilization: float

    @classmethod
    def from_medians(cls, samples):
        return cls(*map(statistics.median, zip(*samples, strict=True)))


class ResourceUsage(NamedTuple):
    seconds: float
    peak_rss_mb: float
    stdout_line_count: int


class BenchmarkRunner:
    def __init__(self, directory, broker_class, core, *, quick):
        self.endpoint = Nginx(directory / "nginx")
        self.directory = directory
        self._broker_class = broker_class
        self._core = core
        self._is_quick = quick

    @property
    def baseline(self):
        if (name := self._broker_class.name) not in BASELINES:
            raise SystemExit(f"{name} has no baseline: run the scenario {name}-vs-nats.")
        return BASELINES[name]

    @property
    def implementations(self):
        return [self.baseline, SHF] if self._broker_class.name in BASELINES else [SHF]

    def scale_backlog(self, count):
        if not self._broker_class.has_durable_consumer:
            count //= 5  # its backlog is published again for every run
        return self.scale_count(count)

    def scale_count(self, count):
        return count // 10 if self._is_quick else count

    def get_rounds(self, count):
        return range(1 if self._is_quick else count)

    @contextlib.contextmanager
    def open_backlog(self, broker_class=None):
        """Yield an empty backlog on a new broker, so that no case inherits another's state."""
        broker_class = broker_class or self._broker_class
        directory = self.directory / broker_class.name
        with broker_class.create(directory) as broker:
            yield Backlog(broker)
        shutil.rmtree(directory)

    def start_forwarder(self, implementation, backlog, path="/ok", **options):
        backlog.rewind()
        return self.start_replica(implementation, backlog, path, **options)

    def start_replica(self, implementation, backlog, path="/ok", **options):
        """Start a forwarder at the current consumer position, without rewinding `backlog`."""
        url = self.endpoint.get_url(path, secure="tls" in options)
        return self.spawn_process(implementation.build_command(backlog, url, self.directory, **options))

    def spawn_process(self, command, stdin=None):
        return PinnedProcess(command, self._core, self.directory, stdin)

    def measure_throughput(
        self, implementation, backlog, path="/ok", *, seconds=3, ackable_count=None, **options
    ):
        """Count acks for up to `seconds` in the steady state: between 10% and 90% of `ackable_count`."""
        ackable_count = ackable_count or backlog.message_count
        with self.start_forwarder(implementation, backlog, path, **options) as forwarder:

            def read_counters():
                return (
                    backlog.count_acked(),
                    time.monotonic(),
                    forwarder.get_cpu_seconds(),
                    get_shared_core_idle_seconds(),
                )

            forwarder.wait_until(lambda: backlog.count_acked() >= 0.1 * ackable_count)
            start_counters = read_counters()
            is_expired = self.start_timer(seconds)
            forwarder.wait_until(lambda: is_expired() or backlog.count_acked() >= 0.9 * ackable_count)
            acked_count, elapsed_seconds, cpu_seconds, idle_seconds = (
                end - start for start, end in zip(start_counters, read_counters(), strict=True)
            )
            if acked_count <= 0:
                raise SystemExit(
                    f"{implementation.name} acked nothing: it stalled, or the backlog is too small."
                )
            return Throughput(
                acked_count / elapsed_seconds,
                1e6 * cpu_seconds / acked_count,
                forwarder.get_peak_rss_mb(),
                1 - idle_seconds / elapsed_seconds,
            )

    def record_response_timestamps(self, implementation, backlog, path, *, seconds, **options):
        """Run for `seconds` from the first response.

        Return the timestamp of each response in milliseconds, and the forwarder's CPU utilization.
        """
        # Restart nginx, which would otherwise log responses to the previous run's pending requests.
        self.endpoint.restart()
        with self.start_forwarder(implementation, backlog, path, **options) as forwarder:
            forwarder.wait_until(self.endpoint.has_responded)
            start_time, cpu_seconds = time.monotonic(), forwarder.get_cpu_seconds()
            forwarder.wait_until(self.start_timer(seconds))
            cpu_utilization = (forwarder.get_cpu_seconds() - cpu_seconds) / (time.monotonic() - start_time)
            return self.endpoint.read_response_timestamps(), cpu_utilization

    def measure_command(self, *arguments, stdin=None):
        """Run an shf command to completion with the config of the last run, and return its ResourceUsage."""
        start_time = time.monotonic()
        with self.spawn_process(build_shf_command(self.directory, *arguments), stdin) as command:
            command.wait_for_exit()
        seconds = time.monotonic() - start_time
        return ResourceUsage(
            seconds, command.get_peak_rss_mb(), command.stdout_path.read_bytes().count(b"\n")
        )

    def start_timer(self, seconds):
        """Return a function that returns True once `seconds` have elapsed."""
        deadline = time.monotonic() + (min(seconds, 2) if self._is_quick else seconds)
        return lambda: time.monotonic() >= deadline
