"""Scenarios for how startup, idle usage and commands scale with subscriptions and messages."""

import json
import statistics
import subprocess
import sys
import time

import httpx

from benchmarks.implementations import (
    SHF,
    SUBSCRIPTION_NAME,
    build_shf_command,
    configure_shf,
    write_shf_config,
)
from benchmarks.scenarios import register_scenario
from tests.harness import get_free_port
from tests.harness.runner import PROGRAM

IDLE_SECONDS = 20


@register_scenario("subscriptions")
def run_subscriptions(runner):
    """Startup time, idle CPU and memory with 1, 100 and 1,000 subscriptions at their default settings."""
    for count in 1, 100, runner.scale_count(1000):
        with runner.open_backlog() as backlog:
            url = runner.endpoint.get_url("/ok")
            subscriptions = [
                {"subject": backlog.broker.create_subject(), "endpoint": url} for _ in range(count)
            ]
            config = backlog.broker.build_config() | {"subscriptions": subscriptions}
            write_shf_config(runner.directory, config)
            start_time = time.monotonic()
            with runner.spawn_process(build_shf_command(runner.directory)) as daemon:
                daemon.wait_until(lambda count=count: daemon.count_log_records("forwarding") == count)
                connected_time, start_cpu_seconds = time.monotonic(), daemon.get_cpu_seconds()
                daemon.wait_until(runner.start_timer(IDLE_SECONDS))
                idle_utilization = (daemon.get_cpu_seconds() - start_cpu_seconds) / (
                    time.monotonic() - connected_time
                )
                row = {
                    "startup s": connected_time - start_time,
                    "idle CPU %": 100 * idle_utilization,
                    "peak MB": daemon.get_peak_rss_mb(),
                }
            row |= {
                f"{command} s": runner.measure_command(command).seconds for command in ("status", "check")
            }
            yield {"subscriptions": count} | row | _measure_scrapes(runner, config)


def _measure_scrapes(runner, config):
    address = f"127.0.0.1:{get_free_port()}"
    write_shf_config(runner.directory, config | {"admin": {"listen": address}})
    with (
        runner.spawn_process(build_shf_command(runner.directory)) as daemon,
        httpx.Client(trust_env=False) as client,
    ):
        daemon.wait_until(lambda: daemon.count_log_records("forwarding") == len(config["subscriptions"]))
        scrapes = [client.get(f"http://{address}/metrics").raise_for_status() for _ in range(5)]
        return {"slowest scrape s": max(scrape.elapsed.total_seconds() for scrape in scrapes)}


@register_scenario("commands")
def run_commands(runner):
    """Each command's duration with 10 and with 100,000 messages, dead letters or queued requests."""
    small_results, large_results = (
        dict(_time_commands(runner, count)) for count in (10, runner.scale_count(100_000))
    )
    for command, usage in large_results.items():
        yield {
            "command": command,
            "10": small_results[command].seconds,
            "100,000": usage.seconds,
            "peak MB": usage.peak_rss_mb,
        }


def _time_commands(runner, count):
    input_path = runner.directory / "lines"
    input_path.write_text(
        (json.dumps({"url": runner.endpoint.get_url("/ok"), "body": "x" * 450}) + "\n") * count
    )

    def time_command(command, *arguments, min_line_count=1, **options):
        words = command.split()
        subcommands = [word for word in words if not word.startswith("-")]
        name = [] if subcommands[0] in ("check", "status") else [SUBSCRIPTION_NAME]
        usage = runner.measure_command(*subcommands, *name, *words[len(subcommands) :], *arguments, **options)
        if usage.stdout_line_count < min_line_count:
            raise SystemExit(f"{command} printed {usage.stdout_line_count} lines, expected {min_line_count}.")
        return command, usage

    with runner.open_backlog() as backlog, input_path.open() as stdin:
        options = {"dead_letter": {"on_status": [422]}, "admin": {"listen": f"127.0.0.1:{get_free_port()}"}}
        configure_shf(backlog, runner.endpoint.get_url("/reject"), runner.directory, **options)
        yield time_command("publish --lines", stdin=stdin)
        backlog.message_count = count
        yield time_command("check --connect")
        yield time_command("status")
        with runner.start_replica(SHF, backlog, "/reject", **options) as daemon:
            daemon.wait_until(lambda: backlog.count_acked() == count)
            yield time_command("pause")
            yield time_command("resume")
            daemon.stop()
        yield time_command("dead list", min_line_count=count)
        yield time_command("dead show --all", min_line_count=count)
        yield time_command("dead delete", "--status", "404", "--yes")  # scans all and matches none
        yield time_command("dead clear", "--yes")
        if not backlog.broker.has_durable_consumer:
            return
        yield time_command("seek", "--to", "first", "--yes")
        configure_shf(
            backlog, None, runner.directory, requests={"allow_urls": [runner.endpoint.get_url("/")]}
        )
        yield time_command("queue add", runner.endpoint.get_url("/ok"), "--name", "one")
        yield time_command("queue list", min_line_count=count)
        yield time_command("queue delete", "one", "--yes")
        yield time_command("queue clear", "--yes")
        time_command("queue add", runner.endpoint.get_url("/ok"), "--name", "two")
        runner.measure_command("--drain")
        yield time_command("queue response", "two")


@register_scenario("help-time")
def run_help_time(runner):
    """The duration of `shf --help`, compared with a Python process that only imports click."""
    commands = {"import click": [sys.executable, "-c", "import click"], "shf --help": [PROGRAM, "--help"]}
    rounds = [[_measure_duration(command) for command in commands.values()] for _ in runner.get_rounds(21)]
    for index, name in enumerate(commands):
        yield {
            "command": name,
            "ms": 1000 * statistics.median(durations[index] for durations in rounds),
            "ratio": statistics.median(durations[index] / durations[0] for durations in rounds),
        }


def _measure_duration(command):
    start_time = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start_time
