"""Converts the workers' counters to Prometheus metrics at scrape time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from shf.admin.runtime import SubscriptionRuntime
from shf.admin.status import RuntimeStatus, build_status_row, get_backlog, get_oldest_age, get_runtime_status
from shf.brokers.base import BrokerStats
from shf.brokers.errors import BrokerError
from shf.core.logging import get_dropped_line_count
from shf.core.models import ErrorKind
from shf.delivery.stats import Histogram, RequestMetrics

# About a millisecond of work between two yields to the event loop.
SAMPLE_BATCH_SIZE = 150


@dataclass(frozen=True)
class _MetricSource:
    supervisor: SubscriptionRuntime
    metrics: RequestMetrics
    runtime_status: RuntimeStatus
    stats_or_error: BrokerStats | BrokerError | None

    @property
    def state(self) -> str:
        return str(build_status_row("", self.stats_or_error, self.runtime_status)["state"])

    @property
    def response_counts(self) -> dict[str, int]:
        return {
            status.label if isinstance(status, ErrorKind) else str(status): count
            for status, count in self.metrics.response_counts.items()
        }


@dataclass(frozen=True)
class _MetricDefinition:
    family_type: type[Counter | Gauge | HistogramMetricFamily]
    name: str
    help: str
    get_value: Callable[[_MetricSource], float | Mapping[str, float] | Histogram | None]
    """None omits the sample. The keys of a mapping are the values of `label`."""
    label: str | None = None

    def create_family(self) -> Metric:
        return self.family_type(self.name, self.help, labels=["subscription", *filter(None, [self.label])])


def _create_broker_getter(
    get_value: Callable[[BrokerStats], float | None],
) -> Callable[[_MetricSource], float | None]:
    def get_broker_value(source: _MetricSource) -> float | None:
        if not isinstance(source.stats_or_error, BrokerStats):
            return None
        backlog = get_backlog(source.stats_or_error, source.runtime_status["held"])
        return get_value(replace(source.stats_or_error, backlog=backlog))

    return get_broker_value


METRIC_DEFINITIONS = (
    _MetricDefinition(
        Counter,
        "shf_deliveries_total",
        "Attempts to deliver a message, by outcome: delivered, failed, dead or filtered.",
        lambda source: source.supervisor.stats.outcome_counts,
        "outcome",
    ),
    _MetricDefinition(
        Counter,
        "shf_responses_total",
        "Requests, by response status, or by error kind if there was no response.",
        lambda source: source.response_counts,
        "status",
    ),
    _MetricDefinition(
        Counter,
        "shf_retries_total",
        "Messages nacked for a later attempt.",
        lambda source: source.supervisor.stats.retry_count,
    ),
    _MetricDefinition(
        Counter,
        "shf_lost_messages_total",
        "Messages that the broker removed before they were delivered.",
        lambda source: source.supervisor.lost_count,
    ),
    _MetricDefinition(
        Counter,
        "shf_history_dropped_total",
        "History records that were not stored.",
        lambda source: (
            source.supervisor.stats.dropped_history_count if source.supervisor.subscription.history else None
        ),
    ),
    _MetricDefinition(
        HistogramMetricFamily,
        "shf_request_duration_seconds",
        "The duration of requests.",
        lambda source: source.metrics.request_duration,
    ),
    _MetricDefinition(
        HistogramMetricFamily,
        "shf_delivery_delay_seconds",
        "The time from a message's publication to its delivery.",
        lambda source: source.metrics.delivery_delay,
    ),
    _MetricDefinition(
        Gauge,
        "shf_in_flight_messages",
        "Messages in this process's in-flight requests.",
        lambda source: source.metrics.in_flight_message_count,
    ),
    _MetricDefinition(
        Gauge,
        "shf_backlog_messages",
        "Unfinished messages in the broker, for all processes.",
        _create_broker_getter(lambda stats: stats.backlog.total_count),
    ),
    _MetricDefinition(
        Gauge,
        "shf_unacked_messages",
        "Messages in the backlog that have been fetched and not yet acked.",
        _create_broker_getter(lambda stats: stats.backlog.unacked_count),
    ),
    _MetricDefinition(
        Gauge,
        "shf_oldest_message_age_seconds",
        "The age of the oldest unfinished message, or 0 if there is none.",
        _create_broker_getter(lambda stats: get_oldest_age(stats) if stats.backlog.total_count else 0),
    ),
    _MetricDefinition(
        Gauge,
        "shf_dead_letters",
        "Dead letters in the broker.",
        _create_broker_getter(lambda stats: stats.dead_letter_count),
    ),
    _MetricDefinition(
        Gauge,
        "shf_endpoint_up",
        "0 during an outage of the endpoint, its token server or its reply destination.",
        lambda source: source.supervisor.get_status().is_endpoint_up,
    ),
    _MetricDefinition(
        Gauge,
        "shf_broker_attached",
        "1 while the subscription is connected to its broker.",
        lambda source: source.supervisor.is_ready,
    ),
    _MetricDefinition(
        Gauge,
        "shf_subscription_state",
        "1 for the state that shf status shows.",
        lambda source: {source.state: 1},
        "state",
    ),
)


async def render_metrics(
    supervisors: Mapping[str, SubscriptionRuntime],
    broker_stats: Mapping[str, BrokerStats | BrokerError],
    *,
    has_reload_failed: bool,
) -> AsyncIterator[bytes]:
    """Yield the text exposition in chunks: 1,000 subscriptions would block the event loop for 0.5s."""
    sources = {
        name: _MetricSource(
            supervisor, supervisor.stats.metrics, get_runtime_status(supervisor), broker_stats.get(name)
        )
        for name, supervisor in supervisors.items()
        if supervisor.stats.metrics
    }
    reload_gauge = Gauge(
        "shf_config_last_reload_successful", "0 after a failed reload.", not has_reload_failed
    )
    task_gauge = Gauge("shf_tasks", "The process's asyncio tasks.", len(asyncio.all_tasks()))
    dropped_line_counter = Counter(
        "shf_log_lines_dropped_total", "Log lines not written.", get_dropped_line_count()
    )
    yield _encode_families([reload_gauge, task_gauge, dropped_line_counter, *PROCESS_COLLECTOR.collect()])
    for definition in METRIC_DEFINITIONS:
        family = definition.create_family()
        yield (header := _encode_families([family]))
        for name, source in sources.items():
            _add_samples(family, name, definition.get_value(source))
            if len(family.samples) >= SAMPLE_BATCH_SIZE:
                yield _encode_families([family]).removeprefix(header)
                family.samples.clear()
                await asyncio.sleep(0)
        yield _encode_families([family]).removeprefix(header)


def _add_samples(family: Any, name: str, value: float | Mapping[str, float] | Histogram | None) -> None:
    if isinstance(value, Histogram):
        value.aggregate()
        bounds = [*map(str, value.bounds), "+Inf"]
        family.add_metric([name], list(zip(bounds, value.counts, strict=True)), value.total)
    elif isinstance(value, Mapping):
        for label_value, sample_value in value.items():
            family.add_metric([name, label_value], sample_value)
    elif value is not None:
        family.add_metric([name], value)


@dataclass(frozen=True)
class _StaticCollector:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _encode_families(families: Iterable[Metric]) -> bytes:
    return generate_latest(_StaticCollector(families))
