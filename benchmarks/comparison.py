"""Compares measurements, and converts them to table rows."""

import bisect
import statistics

from benchmarks.runner import Throughput


def run_interleaved(runner, backlog, column_name, cases, *, round_count=5, **shared_options):
    """Interleave `cases`, each (implementation, options), so that load changes affect all of them."""
    results = [
        [
            runner.measure_throughput(implementation, backlog, **shared_options, **options)
            for implementation, options in cases.values()
        ]
        for _ in runner.get_rounds(round_count)
    ]
    return summarize_rounds(column_name, cases, results)


def compare_with_baseline(runner, backlog, extra_cases=None, **shared_options):
    """Compare shf with the broker's baseline, if it has one. `extra_cases` add to or replace those two."""
    cases = {implementation.name: (implementation, {}) for implementation in runner.implementations}
    cases |= extra_cases or {}
    return run_interleaved(runner, backlog, "forwarder", cases, **shared_options)


def summarize_rounds(column_name, labels, rounds):
    """Yield each label's medians, and its throughput relative to the first label in the same round."""
    for index, label in enumerate(labels):
        ratios = [samples[index].messages_per_second / samples[0].messages_per_second for samples in rounds]
        yield {
            column_name: label,
            **build_columns(Throughput.from_medians(samples[index] for samples in rounds)),
            "ratio": statistics.median(ratios),
            "range": f"{min(ratios):.2f} to {max(ratios):.2f}" if index else "",
        }


def build_columns(throughput):
    return {
        "messages/s": throughput.messages_per_second,
        "CPU µs/message": throughput.cpu_us_per_message,
        "peak MB": throughput.peak_rss_mb,
        "other core %": 100 * throughput.other_core_utilization,
    }


def estimate_throughput(timestamps, concurrency):
    """Return messages/s from the mean cycle time of a concurrency slot.

    Responses arrive in bursts of `concurrency`, so a count over a window could be off by one burst.
    """
    cycle_times = [
        later - earlier for earlier, later in zip(timestamps, timestamps[concurrency:], strict=False)
    ]
    return 1000 * concurrency / statistics.mean(cycle_times)


def summarize_rate(timestamps):
    """Return the average rate and the maximum in any second, for `timestamps` in milliseconds."""
    return {
        "average/s": 1000 * (len(timestamps) - 1) / (timestamps[-1] - timestamps[0]),
        "max in any second": max(
            bisect.bisect_left(timestamps, timestamp + 1000) - index
            for index, timestamp in enumerate(timestamps)
        ),
    }
