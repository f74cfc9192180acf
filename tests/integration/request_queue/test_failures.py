"""The request queue with invalid requests, and during outages."""

import json

import pytest

from tests.harness import Endpoint, Response
from tests.harness.endpoint import HANG
from tests.integration.request_queue.helpers import (
    configure_queue,
    get_request_paths,
    list_request_names,
    publish_requests,
    run_queue_command,
)


def test_rejected_requests_are_never_sent(system, endpoint, enter_context):
    other_endpoint = enter_context(Endpoint())
    endpoint.respond = lambda request: Response(307, headers={"Location": other_endpoint.url})
    configure_queue(system, retry={"max_attempts": 1})
    allowed_url, other_address_and_path = endpoint.url, other_endpoint.url.removeprefix("http://")
    urls = [
        other_endpoint.url,
        f"{allowed_url.removesuffix('/hook')}@{other_address_and_path}",
        f"{allowed_url}s",
        allowed_url.replace("http", "https"),
    ]
    urls += [
        f"{allowed_url}/{segment}/x"
        for segment in ("..", "%2e%2e", "..%2f", "..;", "%252e%252e", "a\\..\\..", ".\t.")
    ]
    rejected_requests = [{"url": url} for url in [*urls, f"{allowed_url}/{'x' * 70_000}"]]
    rejected_requests += [
        {"url": allowed_url} | fields
        for fields in (
            {"method": "CONNECT"},
            {"headers": {"A": "b\r\nC: d"}},
            {"headers": {f"h{number}": "" for number in range(40_000)}},
            {"headers": {"h" * 70_000: ""}},
            {"body": "\ud800"},
        )
    ]
    system.publish([json.dumps(request).encode() for request in rejected_requests] + [b"[" * 100_000])
    publish_requests(
        system, "moved", headers={"Host": other_address_and_path.removesuffix("/hook"), "Content-Length": 9}
    )

    system.drain()

    assert (get_request_paths(endpoint), other_endpoint.requests) == (["moved"], [])
    assert f"//{endpoint.requests[0].headers['host']}/" in allowed_url
    reasons = [
        dead_letter["reason"] for dead_letter in system.list_dead_letters() if dead_letter["status"] is None
    ]
    assert len(reasons) == len(rejected_requests) + 1
    assert len({reason.partition(":")[0] for reason in reasons}) == 1, reasons


@pytest.mark.worker_policy
def test_response_body_is_fully_redacted_if_request_has_too_many_secrets(system, endpoint):
    endpoint.respond = lambda request: Response(422, request.body)
    configure_queue(system, dead_letter={"on_status": [422]})
    publish_requests(system, "many", json={"keys": [f"secret-{number}" for number in range(50_000)]})

    output = system.drain().output + system.run_dead_command("show", "--all").stdout

    assert "too many secrets" in run_queue_command(system, "response", "many").stdout
    assert "secret-" not in output
    assert "secret-1" in run_queue_command(system, "response", "many", "--payload").stdout


@pytest.mark.worker_policy
def test_add_rejects_json_null(system, endpoint):
    configure_queue(system)
    assert "no body" in run_queue_command(system, "add", endpoint.url, "--json", "null", expect=2).stderr


@pytest.mark.worker_policy
def test_add_rejects_deeply_nested_json(system, endpoint):
    configure_queue(system)
    for depth in 50_000, 60_000:
        process = run_queue_command(
            system, "add", endpoint.url, "--json", "[" * depth + "]" * depth, expect=2
        )
        assert "nested too deeply" in process.stderr


def test_names_deletions_and_replies_survive_broker_outage(system, endpoint):
    endpoint.respond = HANG
    reply_subject = system.broker.create_subject()
    configure_queue(system, concurrency=1, timeout="60s", reply_subject=reply_subject)
    add_arguments = "add", f"{endpoint.url}/first", "--name", "first"
    run_queue_command(system, *add_arguments)
    publish_requests(system, "deleted", "last")
    daemon = system.start()
    endpoint.wait_for_requests(1)
    run_queue_command(system, "delete", "deleted", "--yes")

    system.broker.stop()
    endpoint.release()
    daemon.wait_for_log("cannot store a response")
    system.broker.start()

    system.wait_until_finished()
    daemon.stop()
    assert get_request_paths(endpoint) == ["first", "last"]
    assert system.broker.count_unfinished(reply_subject) == 2
    assert run_queue_command(system, "response", "first", "--json").json_lines[0]["status"] == 200
    run_queue_command(system, *add_arguments)
    assert list_request_names(system) == ["first"]


def test_origin_that_refuses_connections_does_not_stop_another(system, endpoint, enter_context):
    other_endpoint = enter_context(Endpoint())
    other_endpoint.stop()
    system.configure(
        endpoint=None, requests={"allow_urls": [other_endpoint.url, endpoint.url]}, retry={"max_attempts": 1}
    )
    urls = [f"{other_endpoint.url}/{index}" for index in range(10)] + [
        f"{endpoint.url}/{index}" for index in range(20)
    ]
    system.publish([json.dumps({"url": url}).encode() for url in urls])
    daemon = system.start()

    endpoint.wait_for_requests(20)
    assert other_endpoint.url.startswith(daemon.wait_for_log("endpoint down")["origin"])
    other_endpoint.start()

    system.wait_until_finished()
    assert (len(endpoint.requests), len(other_endpoint.requests)) == (20, 10)
