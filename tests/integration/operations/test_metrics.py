"""The metrics are correct, and the alerts and the dashboard in deploy/ use only existing ones."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.harness import RESET, generate_payloads, wait_until
from tests.integration.operations.support import DEAD_LETTER_WITHOUT_RETRY

PROJECT_ROOT = Path(__file__).parents[3]
ALERTS_PATH = PROJECT_ROOT / "deploy/prometheus/alerts.yaml"
PANELS = json.loads((PROJECT_ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
RULES = yaml.safe_load(ALERTS_PATH.read_text())["groups"][0]["rules"]


def run_promtool(*arguments, text=None):
    result = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_metrics_have_expected_values_and_cover_dashboard_and_alerts(nats_system, endpoint, create_admin):
    system, admin, name = nats_system, create_admin(nats_system), 'a "name" with \\ and {braces}'
    responses = {b"dead": 422, b"retried": 500, b"reset": RESET}
    endpoint.respond = lambda request: responses.get(request.body, 204)
    system.publish([*responses, *generate_payloads(5)])
    system.start(name=name, concurrency=1, retry={"schedule": ["1h"]}, **DEAD_LETTER_WITHOUT_RETRY)
    wait_until(
        lambda: (admin.get_metric("shf_backlog_messages"), admin.get_metric("shf_dead_letters")) == (2, 1)
    )

    samples = admin.get_samples()

    def get_values(metric, label="subscription"):
        return {sample.labels[label]: sample.value for sample in samples if sample.name == metric}

    assert get_values("shf_deliveries_total", "outcome") == {"delivered": 5, "failed": 2, "dead": 1}
    assert get_values("shf_responses_total", "status") == {"204": 5, "422": 1, "500": 1, "connection_lost": 1}
    assert get_values("shf_retries_total") == {name: 2}
    assert get_values("shf_request_duration_seconds_bucket", "le")["30.0"] == 8
    assert get_values("shf_delivery_delay_seconds_count") == {name: 5}
    assert get_values("shf_oldest_message_age_seconds")[name] > 0
    assert (get_values("shf_in_flight_messages"), get_values("shf_endpoint_up")) == ({name: 0}, {name: 1})
    text = admin.get("/metrics").text
    assert system.subject not in text
    run_promtool("check", "metrics", text=text)

    labels = {sample.name: {*sample.labels, "job", "instance"} for sample in samples}
    for query in QUERIES + [rule["expr"] for rule in RULES]:
        selectors = re.findall(r"\b((?:shf|process)_\w+)(?:\{(.*?)\})?", query)
        assert selectors or query.startswith("up{"), query
        grouping_labels = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        for metric, matchers in selectors:
            assert grouping_labels | set(re.findall(r"(\w+)[=!]", matchers)) <= labels[metric], query
    documentation = (PROJECT_ROOT / "docs/operations.md").read_text()
    assert all(f"`{name}`" in documentation for name in re.findall(r"# TYPE (shf_\w+)", text))


def test_chunked_exposition_is_valid_and_complete(nats_system, create_admin):
    system, admin = nats_system, create_admin(nats_system)
    system.start(*(system.build_subscription(name=f"copy-{index}") for index in range(60)))

    text = admin.get("/metrics").text

    run_promtool("check", "metrics", text=text)
    assert text.count("\nshf_request_duration_seconds_count{") == 60


def test_alert_rules_pass_promtool_tests_and_link_to_runbook_sections():
    run_promtool("check", "rules", ALERTS_PATH)
    run_promtool("test", "rules", ALERTS_PATH.with_name("alerts_test.yaml"))

    headings = re.findall(r"^## (.*)", (PROJECT_ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    anchors = {f"docs/runbook.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    assert {rule["annotations"]["runbook"] for rule in RULES} <= anchors


def test_dashboard_queries_are_valid_promql(tmp_path):
    rules = [
        {"record": f"q{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(QUERIES)
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))

    run_promtool("check", "rules", tmp_path / "rules.yaml")


def test_batch_metrics_count_messages_and_split_is_not_a_retry(nats_system, endpoint, create_admin):
    system, admin = nats_system, create_admin(nats_system)
    endpoint.respond = lambda request: 422 if b"bad" in request.body else 200
    system.publish([b"1", b"2", b"3", b"4", b"5", b"6", b"7", b'"bad"'])
    system.start(batch={"max_messages": 8}, **DEAD_LETTER_WITHOUT_RETRY)
    wait_until(
        lambda: admin.get_metric("shf_deliveries_total", outcome="dead") and not system.unfinished_count
    )

    outcomes = [
        admin.get_metric("shf_deliveries_total", outcome=outcome) for outcome in ("delivered", "dead")
    ]
    assert outcomes == [7, 1]
    assert admin.get_metric("shf_delivery_delay_seconds_count") == 7
    assert admin.get_metric("shf_retries_total") == 0
    assert admin.get_metric("shf_request_duration_seconds_count") == len(endpoint.requests)
