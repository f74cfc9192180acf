"""Scenarios that select their brokers themselves and ignore `--broker`."""

from benchmarks.comparison import summarize_rounds
from benchmarks.implementations import SHF
from benchmarks.scenarios import register_scenario
from tests.harness import BROKERS


@register_scenario("redis-vs-nats")
def run_redis_vs_nats(runner):
    """shf on Redis compared with shf on JetStream, with the workload of `main`."""
    return _compare_with_nats(runner, "redis", 250_000)


@register_scenario("rabbitmq-vs-nats")
def run_rabbitmq_vs_nats(runner):
    """shf on RabbitMQ compared with shf on JetStream, with the workload of `main`."""
    return _compare_with_nats(runner, "rabbitmq", 50_000)


def _compare_with_nats(runner, broker_name, message_count):
    with (
        runner.open_backlog(BROKERS["nats"]) as nats_backlog,
        runner.open_backlog(BROKERS[broker_name]) as other_backlog,
    ):
        nats_backlog.add(runner.scale_count(250_000))
        other_backlog.add(runner.scale_count(message_count))
        rounds = [
            [runner.measure_throughput(SHF, backlog, seconds=4) for backlog in (nats_backlog, other_backlog)]
            for _ in runner.get_rounds(5)
        ]
    yield from summarize_rounds("broker", ("nats", broker_name), rounds)
