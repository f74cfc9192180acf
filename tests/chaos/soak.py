"""Repeats the faults, and monitors one long-running process for resource leaks."""

import statistics
import time
from dataclasses import asdict, dataclass

import httpx

from tests.chaos.audit import DeliveryAudit
from tests.chaos.fault_injector import RECOVERY_TIMEOUT, open_fault_injector
from tests.harness import get_free_port

MESSAGES_PER_FAULT = 1000
GAUGE_DIVISORS = {"process_resident_memory_bytes": 10**6, "process_open_fds": 1, "shf_tasks": 1}

# A gauge fluctuates with the most recent faults, so the first and last third of the run are compared.
MAX_GROWTH_RATIOS = {"memory": 1.1, "files": 1.5, "tasks": 1.1}


@dataclass(frozen=True)
class SoakAudit(DeliveryAudit):
    leaking_metrics: str

    def get_violations(self):
        return super().get_violations() + (
            [f"no leak in {self.leaking_metrics}"] if self.leaking_metrics else []
        )


def find_leaking_metrics(samples):
    """Return the metrics whose median exceeds MAX_GROWTH_RATIOS, last third over first third."""
    window_size = max(1, len(samples) // 3)
    return [
        name
        for (name, max_ratio), values in zip(
            MAX_GROWTH_RATIOS.items(), zip(*samples, strict=True), strict=True
        )
        if statistics.median(values[-window_size:]) > max_ratio * statistics.median(values[:window_size])
    ]


def run_soak(system, seconds, seed):
    """Print the monitored daemon's gauges after each round. The faults kill and stop only its replica."""
    address = f"127.0.0.1:{get_free_port()}"
    with open_fault_injector(system, seed) as injector:
        monitored_daemon = injector.start_daemon(MESSAGES_PER_FAULT, admin={"listen": address})
        injector.daemon = injector.start_daemon(MESSAGES_PER_FAULT)
        bodies, samples, start_time = [], [], time.monotonic()
        print(f"{'minute':>6}{'messages':>10}{'MB':>8}{'files':>8}{'tasks':>8}")
        while time.monotonic() - start_time < seconds:
            faults = injector.list_faults()
            injector.rng.shuffle(faults)
            for fault in faults:
                bodies += (batch := injector.generate_bodies(MESSAGES_PER_FAULT, len(bodies)))
                injector.inject_fault(fault, batch)
            system.wait_until_finished(RECOVERY_TIMEOUT)
            samples.append(_read_gauges(address))
            columns = "".join(f"{value:>8.0f}" for value in samples[-1])
            print(f"{(time.monotonic() - start_time) / 60:>6.1f}{len(bodies):>10}{columns}", flush=True)
        monitored_daemon.stop()
        injector.daemon.stop()
        return SoakAudit(
            **asdict(injector.audit_messages(bodies)),
            leaking_metrics=", ".join(find_leaking_metrics(samples)),
        )


def _read_gauges(address):
    lines = httpx.get(f"http://{address}/metrics", trust_env=False, timeout=30).text.splitlines()
    values = dict(line.rsplit(" ", 1) for line in lines)
    return [float(values[name]) / divisor for name, divisor in GAUGE_DIVISORS.items()]
