"""The scenario registry and the basic scenarios. A scenario takes a BenchmarkRunner and yields table rows."""

from benchmarks.comparison import (
    build_columns,
    compare_with_baseline,
    estimate_throughput,
    summarize_rate,
    summarize_rounds,
)
from benchmarks.implementations import SHF, SUBSCRIPTION_NAME
from tests.harness import get_free_port

SCENARIOS = {}

TYPICAL_HEADERS = {
    "Content-Type": "application/json",
    "X-Request-Id": "7d0f6c1e-52b4-4c0e-9a57-3f1b8e2d6a90",
    "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    "X-Tenant": "acme",
}


def register_scenario(name):
    def register(function):
        SCENARIOS[name] = function
        return function

    return register


@register_scenario("main")
def run_main(runner):
    """512-byte messages with default settings and no rate limit, with metrics off and on."""
    metrics_case = {"shf, metrics on": (SHF, {"admin": {"listen": f"127.0.0.1:{get_free_port()}"}})}
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(250_000))
        yield from compare_with_baseline(runner, backlog, metrics_case, round_count=7, seconds=4)


@register_scenario("payloads")
def run_payloads(runner):
    """100 B, 10 KB and 1 MB, with and without message headers."""
    for size, count in [(100, 80_000), (10_000, 40_000), (1_000_000, 1_500)]:
        for headers in ({}, TYPICAL_HEADERS):
            with runner.open_backlog() as backlog:
                backlog.add(runner.scale_backlog(count), size, headers)
                for row in compare_with_baseline(runner, backlog, round_count=5, seconds=1.5):
                    yield {"bytes": size, "headers": len(headers)} | row


@register_scenario("responses")
def run_responses(runner):
    """Response bodies of a small JSON object, the same with chunked encoding, and 10 KB."""
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(150_000))
        for path in "/json", "/chunked", "/page":
            for row in compare_with_baseline(runner, backlog, path=path, seconds=2):
                yield {"response": path} | row


@register_scenario("concurrency")
def run_concurrency(runner):
    """Concurrency 1 and 1,000, with an endpoint that responds immediately."""
    with runner.open_backlog() as backlog:
        for concurrency, additional_count in (1, 40_000), (1000, 110_000):
            backlog.add(runner.scale_backlog(additional_count))
            for row in compare_with_baseline(runner, backlog, round_count=3, concurrency=concurrency):
                yield {"concurrency": concurrency} | row


@register_scenario("backlog")
def run_backlog(runner):
    """shf's memory while it drains a backlog, and one ten times as large."""
    for count in (50_000, 500_000):
        with runner.open_backlog() as backlog:
            backlog.add(runner.scale_backlog(count))
            yield {"backlog": backlog.message_count} | build_columns(
                runner.measure_throughput(SHF, backlog, seconds=60)
            )


@register_scenario("slow-endpoint")
def run_slow_endpoint(runner):
    """Endpoint latencies of 50 and 500 ms, compared with the maximum throughput that concurrency allows."""
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(150_000))
        for latency in (0.05, 0.5):
            for concurrency in (1, 64, 1000):
                for implementation in runner.implementations:
                    path = f"/slow?seconds={latency}"
                    timestamps, cpu_utilization = runner.record_response_timestamps(
                        implementation, backlog, path, seconds=4, concurrency=concurrency
                    )
                    messages_per_second = estimate_throughput(timestamps, concurrency)
                    yield {
                        "latency ms": round(1000 * latency),
                        "concurrency": concurrency,
                        "forwarder": implementation.name,
                        "messages/s": messages_per_second,
                        "of maximum": messages_per_second / (concurrency / latency),
                        "CPU %": 100 * cpu_utilization,
                    }


@register_scenario("rate-limit")
def run_rate_limit(runner):
    """The accuracy of a rate limit of 5000/1s, measured at the endpoint."""
    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(150_000))
        timestamps, _ = runner.record_response_timestamps(
            SHF, backlog, "/timed", seconds=20, rate_limit="5000/1s"
        )
    yield summarize_rate(timestamps)


@register_scenario("retries")
def run_retries(runner):
    """Throughput of good messages behind 50,000 that await a retry, relative to none."""
    good_count, failing_count = runner.scale_backlog(100_000), runner.scale_backlog(50_000)
    options = {"ackable_count": good_count, "headers": ["X-Fail"], "retry": {"initial": "1h", "max": "1h"}}

    def measure_behind_retries(retry_count):
        with runner.open_backlog() as backlog:
            backlog.add(retry_count, headers={"X-Fail": "yes"})
            backlog.add(good_count)
            return runner.measure_throughput(SHF, backlog, "/fail-marked", **options)

    rounds = [
        (measure_behind_retries(0), measure_behind_retries(failing_count)) for _ in runner.get_rounds(3)
    ]
    yield from summarize_rounds("awaiting retry", (0, failing_count), rounds)


@register_scenario("dead-letters")
def run_dead_letters(runner):
    """Listing and replaying 10, 10,000 and 100,000 dead letters."""
    for count in 10, *map(runner.scale_backlog, (10_000, 100_000)):
        with runner.open_backlog() as backlog:
            backlog.add(count)
            with runner.start_forwarder(SHF, backlog, "/reject", dead_letter={"on_status": [422]}) as daemon:
                daemon.wait_until(lambda: backlog.count_acked() == backlog.message_count)
            listing = runner.measure_command("dead", "list", SUBSCRIPTION_NAME, "--json")
            replay = runner.measure_command("dead", "replay", SUBSCRIPTION_NAME, "--all")
            remaining_count = runner.measure_command(
                "dead", "list", SUBSCRIPTION_NAME, "--json"
            ).stdout_line_count
        if (listing.stdout_line_count, remaining_count) != (count, 0):
            raise SystemExit(
                f"{listing.stdout_line_count} of {count} dead letters listed, {remaining_count} not replayed."
            )
        for command, usage in [("list", listing), ("replay", replay)]:
            yield {
                "dead letters": count,
                "command": command,
                "s": usage.seconds,
                "peak MB": usage.peak_rss_mb,
            }
