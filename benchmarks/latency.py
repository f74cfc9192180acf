"""Scenarios for end-to-end latency, and for network latency to the broker."""

import copy
import statistics
import time

from benchmarks.comparison import compare_with_baseline
from benchmarks.implementations import REFERENCE, SHF, Implementation, configure_shf
from benchmarks.scenarios import register_scenario
from tests.harness import Endpoint, Proxy

MESSAGES_PER_SECOND = 1000


@register_scenario("latency")
def run_latency(runner):
    """Latency from publish to arrival at the endpoint, at 1,000 messages/s. NATS only."""
    rounds = [
        [_measure_latency(runner, implementation) for implementation in (runner.baseline, SHF)]
        for _ in runner.get_rounds(5)
    ]
    for index, implementation in enumerate((runner.baseline, SHF)):
        row = {"forwarder": implementation.name}
        for name, percentile_index in ("median", 49), ("p99", 98):
            row[f"{name} ms"] = (
                statistics.median(samples[index][percentile_index] for samples in rounds) * 1000
            )
            row[f"{name} ratio"] = statistics.median(
                samples[index][percentile_index] / samples[0][percentile_index] for samples in rounds
            )
        yield row


def _measure_latency(runner, implementation):
    """Return the latency percentiles in seconds, excluding the messages of the first second."""
    with (
        runner.open_backlog() as backlog,
        Endpoint() as endpoint,
        backlog.broker.connect() as publisher,
        runner.spawn_process(
            implementation.build_command(backlog, endpoint.url, runner.directory)
        ) as forwarder,
    ):
        publisher.request(backlog.subject, b"0")
        forwarder.wait_until(lambda: endpoint.requests)
        count = MESSAGES_PER_SECOND + runner.scale_backlog(4 * MESSAGES_PER_SECOND)
        start_time = time.monotonic()
        for index in range(count):
            time.sleep(max(0, start_time + index / MESSAGES_PER_SECOND - time.monotonic()))
            publisher.request(backlog.subject, b"%-512f" % time.monotonic())
        requests = endpoint.wait_for_requests(count + 1)[MESSAGES_PER_SECOND:]
    return statistics.quantiles([request.received_at - float(request.body) for request in requests], n=100)


@register_scenario("high-latency-broker")
def run_high_latency_broker(runner):
    """The workload of `main` with a round-trip time of 40 ms to the broker."""
    with runner.open_backlog() as backlog, Proxy(backlog.broker.ports[0], delay=0.02) as proxy:
        backlog.add(runner.scale_backlog(100_000))
        backlog.proxy_ports = [proxy.port]
        # With its default of 256 messages per round trip, the reference's fetch size would be the bottleneck.
        extra_cases = (
            {"reference": (REFERENCE, {"fetch_size": 1024})} if REFERENCE in runner.implementations else {}
        )
        extra_cases["shf, no added latency"] = (Implementation("shf", _configure_without_proxy), {})
        yield from compare_with_baseline(runner, backlog, extra_cases, round_count=3, seconds=4)


def _configure_without_proxy(backlog, url, directory):
    direct_backlog = copy.copy(backlog)
    direct_backlog.proxy_ports = None
    return configure_shf(direct_backlog, url, directory)
