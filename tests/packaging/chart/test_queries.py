"""promtool evaluates the rendered alerts and the autoscaler's query."""

import copy

import pytest
import yaml

from tests.packaging.commands import PROJECT_ROOT, run_command

RELEASE_LABELS = 'namespace="shop", job="orders-shf"'
OTHER_RELEASES_LABELS = ['namespace="staging", job="orders-shf"', 'namespace="shop", job="shf"']


def run_promtool_tests(directory, tests, rule_files=()):
    (directory / "tests.yaml").write_text(yaml.safe_dump({"rule_files": list(rule_files), "tests": tests}))
    run_command("promtool", "test", "rules", "tests.yaml", cwd=directory)


def add_labels(input_series, labels):
    return [
        item | {"series": item["series"].replace('job="shf", ', "").replace("{", f"{{{labels}, ")}
        for item in input_series
    ]


def test_alerts_fire_for_own_release_only(helm, tmp_path):
    (tmp_path / "alerts.yaml").write_text(yaml.safe_dump(helm.render()["PrometheusRule"]["spec"]))
    tests = yaml.safe_load((PROJECT_ROOT / "deploy/prometheus/alerts_test.yaml").read_text())["tests"]
    other_release_tests = copy.deepcopy(tests)
    for test in tests:
        test["input_series"] = add_labels(test["input_series"], RELEASE_LABELS)
        for case in test["promql_expr_test"]:
            case["expr"] = case["expr"].replace("ALERTS{", f"ALERTS{{{RELEASE_LABELS}, ")
    for test in other_release_tests:
        test["input_series"] = [
            item for labels in OTHER_RELEASES_LABELS for item in add_labels(test["input_series"], labels)
        ]
        for case in test["promql_expr_test"]:
            case["exp_samples"] = []

    run_promtool_tests(tmp_path, tests + other_release_tests, ["alerts.yaml"])


def build_replica_series(subscription, backlog, *states):
    """Return the series of one replica for each of `states`."""
    for instance, state in enumerate(states):
        labels = f'instance="{instance}", subscription="{subscription}"'
        yield {"series": f"shf_backlog_messages{{{labels}}}", "values": str(backlog)}
        yield {"series": f'shf_subscription_state{{{labels}, state="{state}"}}', "values": "1"}


@pytest.mark.parametrize(
    ("subscriptions", "expected_values"),
    [([], [111]), (["orders.*", "partly paused"], [101]), (["down", "paused"], [0]), (["absent"], [])],
)
def test_backlog_query_counts_each_deliverable_backlog_once(helm, tmp_path, subscriptions, expected_values):
    scaled_object = helm.render(keda={"backlog": {"subscriptions": subscriptions}})["ScaledObject"]
    (trigger,) = scaled_object["spec"]["triggers"]
    series = [
        *build_replica_series("orders.*", 1, "running", "running", "at concurrency"),
        *build_replica_series("orders.paid", 10, "running", "running"),
        *build_replica_series("partly paused", 100, "paused", "running"),
        *build_replica_series("paused", 1000, "paused", "paused"),
        *build_replica_series("down", 10000, "endpoint down", "endpoint down"),
    ]
    input_series = add_labels(series, RELEASE_LABELS)
    for labels in OTHER_RELEASES_LABELS:
        input_series += add_labels(build_replica_series("orders.*", 100000, "running"), labels)
    case = {
        "expr": trigger["metadata"]["query"],
        "exp_samples": [{"labels": "{}", "value": value} for value in expected_values],
    }

    run_promtool_tests(
        tmp_path, [{"interval": "1m", "input_series": input_series, "promql_expr_test": [case]}]
    )
    assert all(isinstance(value, str) for value in trigger["metadata"].values())
