"""Scenarios for history, waiting retries and tracing."""

import json
import time
from urllib.request import urlopen

from benchmarks.comparison import run_interleaved
from benchmarks.implementations import SHF, SUBSCRIPTION_NAME, Implementation, configure_shf
from benchmarks.scenarios import register_scenario
from tests.harness import get_free_port

HISTORY = {"id": "json.order_id"}


@register_scenario("history")
def run_history(runner):
    """512-byte messages without history, with it, and with an ID from each payload. NATS and Redis."""
    cases = {"none": (SHF, {}), "by key": (SHF, {"history": {}}), "by ID": (SHF, {"history": HISTORY})}
    with runner.open_backlog() as backlog:
        _add_orders(backlog, runner.scale_backlog(150_000), 512)
        yield from run_interleaved(runner, backlog, "history", cases, path="/json", seconds=2)


@register_scenario("history-lookup")
def run_history_lookup(runner):
    """Looking up one message among a million records, with the command and with the API."""
    count, address = runner.scale_count(1_000_000), f"127.0.0.1:{get_free_port()}"
    options = {"history": HISTORY, "admin": {"listen": address}}
    with runner.open_backlog() as backlog:
        _add_orders(backlog, count, 40)
        with runner.start_forwarder(SHF, backlog, "/json", **options) as daemon:
            daemon.wait_until(lambda: backlog.count_acked() == count)
            daemon.wait_until(runner.start_timer(2))
            url = f"http://{address}/api/history?subscription={SUBSCRIPTION_NAME}"
            (record,), id_seconds = _query_history(f"{url}&id={count // 3}")
            _, sequence_seconds = _query_history(f"{url}&sequence={record['sequence']}")
            yield {"lookup": "API, by ID", "s": id_seconds}
            yield {"lookup": "API, by sequence", "s": sequence_seconds}
        for name, arguments, line_count in ("by ID", ["--id", str(count // 2)], 1), ("all", [], count):
            usage = runner.measure_command("history", SUBSCRIPTION_NAME, "--json", *arguments)
            _check_line_count(usage, line_count)
            yield {"lookup": f"command, {name}", "s": usage.seconds}


@register_scenario("waiting-retries")
def run_waiting_retries(runner):
    """Listing and running 100 and 100,000 messages that wait for a retry."""
    address = f"127.0.0.1:{get_free_port()}"
    options = {"headers": ["X-Fail"], "retry": {"initial": "1h", "max": "1h"}, "admin": {"listen": address}}
    for count in 100, runner.scale_count(100_000):
        with runner.open_backlog() as backlog:
            backlog.add(count, headers={"X-Fail": "yes"})
            with runner.start_forwarder(SHF, backlog, "/conflict-marked", **options) as daemon:
                daemon.wait_until(lambda: daemon.count_log_records("forwarding"))
                daemon.wait_until(lambda count=count: _count_failures(address) >= count)
                daemon.wait_until(runner.start_timer(5))
                daemon.stop()
            for command in ["list"], ["run", "--all"]:
                usage = runner.measure_command(
                    "retries", command[0], SUBSCRIPTION_NAME, "--json", *command[1:]
                )
                _check_line_count(usage, count)
                yield {
                    "retries": count,
                    "command": command[0],
                    "s": usage.seconds,
                    "peak MB": usage.peak_rss_mb,
                }


@register_scenario("tracing")
def run_tracing(runner):
    """Tracing off, with 1% of the attempts sampled, and with all of them."""

    def create_case(ratio):
        variables = [
            f"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={runner.endpoint.get_url('/ok')}",
            "OTEL_TRACES_SAMPLER=traceidratio",
            f"OTEL_TRACES_SAMPLER_ARG={ratio}",
        ]
        return Implementation("shf", lambda *arguments: ["env", *variables, *configure_shf(*arguments)]), {}

    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(80_000))
        cases = {"off": (SHF, {}), "1%": create_case(0.01), "all": create_case(1)}
        yield from run_interleaved(runner, backlog, "tracing", cases, round_count=3, seconds=2)


def _add_orders(backlog, count, size):
    payloads = (json.dumps({"order_id": index, "note": "x" * (size - 32)}).encode() for index in range(count))
    backlog.broker.publish_many(backlog.subject, payloads)
    backlog.message_count += count


def _count_failures(address):
    with urlopen(f"http://{address}/api/activity") as response:
        return json.load(response)[SUBSCRIPTION_NAME]["failed"]


def _query_history(url):
    start_time = time.monotonic()
    with urlopen(url) as response:
        return json.load(response)["attempts"], time.monotonic() - start_time


def _check_line_count(usage, expected_count):
    if usage.stdout_line_count != expected_count:
        raise SystemExit(f"the command printed {usage.stdout_line_count} lines, expected {expected_count}.")
