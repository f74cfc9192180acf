"""Scenarios for ordering, failures and replicas."""

import contextlib
import itertools
import time
from functools import partial

from benchmarks.backlog import Backlog
from benchmarks.comparison import estimate_throughput, run_interleaved, summarize_rate
from benchmarks.implementations import SHF, Implementation, build_shf_command, write_shf_config
from benchmarks.scenarios import register_scenario

KEY_COUNT = 100


@register_scenario("ordering")
def run_ordering(runner):
    """Ordering by 100 keys compared with no ordering, at endpoint latencies of 20 ms and 0."""
    cases = {"none": (SHF, {}), "by key": (SHF, {"ordering": "header:Key", "lease": "2s"})}
    with runner.open_backlog() as backlog:
        for _ in range(runner.scale_backlog(100)):
            for key in range(KEY_COUNT):
                backlog.add(10, headers={"Key": str(key)})
        for latency, path in (20, "/slow?seconds=0.02"), (0, "/ok"):
            for row in run_interleaved(runner, backlog, "ordering", cases, round_count=3, path=path):
                yield {"latency ms": latency} | row


@register_scenario("failures")
def run_failures(runner):
    """Throughput of good messages when 10% of all messages fail and are retried, relative to none."""
    options = {"headers": ["X-Fail"], "ackable_count": runner.scale_backlog(135_000)}
    paths = {"none": "/ok", "10%, with 500": "/fail-marked", "10%, with 409": "/conflict-marked"}
    cases = {label: (SHF, options | {"path": path}) for label, path in paths.items()}
    with runner.open_backlog() as backlog:
        for _ in range(runner.scale_backlog(1500)):
            backlog.add(90)
            backlog.add(10, headers={"X-Fail": "yes"})
        yield from run_interleaved(runner, backlog, "failing", cases, round_count=3)


@register_scenario("shared-rate")
def run_shared_rate(runner):
    """Three replicas that share 50/1s from startup. One is killed after 10 s; the others run 10 s more."""
    with runner.open_backlog() as backlog, contextlib.ExitStack() as stack:
        backlog.add(5000)
        first_replica, *other_replicas = _start_replicas(
            stack, 3, runner, backlog, "/timed", rate_limit="50/1s"
        )
        first_replica.wait_until(runner.start_timer(10))
        killed_at = time.time() * 1000
        other_replicas[0].kill()
        first_replica.wait_until(runner.start_timer(10))
        timestamps = runner.endpoint.read_response_timestamps()
    yield {"when": "before the kill"} | summarize_rate(
        [timestamp for timestamp in timestamps if timestamp < killed_at]
    )
    yield {"when": "after the kill"} | summarize_rate(
        [timestamp for timestamp in timestamps if timestamp >= killed_at]
    )


@register_scenario("rate-limit-group")
def run_rate_limit_group(runner):
    """Two subscriptions in a group of 100/1s on three replicas, for 15 s: both busy, and one idle."""
    for other_count in 5000, 0:
        with runner.open_backlog() as backlog, contextlib.ExitStack() as stack:
            other_backlog = Backlog(backlog.broker)
            backlog.add(5000)
            other_backlog.add(other_count)
            runner.endpoint.restart()
            group = Implementation("shf", partial(_configure_group, other_backlog))
            first_replica, *_ = _start_replicas(stack, 3, runner, backlog, "/timed", implementation=group)
            first_replica.wait_until(runner.start_timer(15))
            acked_counts = [backlog.count_acked(), other_backlog.count_acked()]
            yield {
                "second subscription": "busy" if other_count else "idle",
                **summarize_rate(runner.endpoint.read_response_timestamps()),
                "share of the first": acked_counts[0] / sum(acked_counts),
            }


@register_scenario("replicas")
def run_replicas(runner):
    """One process and four, all on one core, at concurrency 64 against a 50 ms endpoint."""
    throughputs = {}
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(150_000))
        for count in 1, 4:
            runner.endpoint.restart()
            with contextlib.ExitStack() as stack:
                first_replica, *_ = _start_replicas(stack, count, runner, backlog, "/slow?seconds=0.05")
                start_index = len(runner.endpoint.read_response_timestamps())
                first_replica.wait_until(runner.start_timer(8))
                throughputs[count] = estimate_throughput(
                    runner.endpoint.read_response_timestamps()[start_index:], 64 * count
                )
            yield {
                "processes": count,
                "messages/s": throughputs[count],
                "ratio": throughputs[count] / throughputs[1],
            }


@register_scenario("failover")
def run_failover(runner):
    """The delivery gap of a strictly ordered subscription when its leader is killed, with a 5 s lease."""
    options = {"ordering": "strict", "lease": "5s", "rate_limit": "100/1s"}
    with runner.open_backlog() as backlog, contextlib.ExitStack() as stack:
        backlog.add(5000)
        leader = stack.enter_context(runner.start_replica(SHF, backlog, "/timed", **options))
        leader.wait_until(runner.endpoint.has_responded)
        (follower,) = _start_replicas(stack, 1, runner, backlog, "/timed", **options)
        leader.kill()
        start_index = len(runner.endpoint.read_response_timestamps())
        follower.wait_until(lambda: len(runner.endpoint.read_response_timestamps()) > start_index + 10)
        timestamps = runner.endpoint.read_response_timestamps()
    yield {"gap s": max(later - earlier for earlier, later in itertools.pairwise(timestamps)) / 1000}


def _configure_group(other_backlog, backlog, url, directory):
    subscriptions = [
        {"name": name, "subject": member.subject, "endpoint": url, "rate_limit_group": "partner"}
        for name, member in [("first", backlog), ("second", other_backlog)]
    ]
    settings = {"rate_limit_groups": {"partner": "100/1s"}, "subscriptions": subscriptions}
    write_shf_config(directory, backlog.build_config() | settings)
    return build_shf_command(directory)


def _start_replicas(stack, count, runner, backlog, path, implementation=SHF, **options):
    processes = [
        stack.enter_context(runner.start_replica(implementation, backlog, path, **options))
        for _ in range(count)
    ]
    for process in processes:
        process.wait_until(lambda process=process: process.count_log_records("forwarding"))
    return processes
