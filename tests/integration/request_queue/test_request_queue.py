"""The request queue, through the real command."""

from base64 import b64decode

import httpx

from tests.harness import Endpoint, Response, SystemUnderTest
from tests.harness.endpoint import HANG
from tests.harness.ports import HOST, get_free_port
from tests.harness.waiting import wait_until
from tests.integration.request_queue.helpers import (
    configure_queue,
    get_request_paths,
    list_request_names,
    publish_requests,
    run_queue_command,
)


def test_one_of_concurrent_adds_succeeds_and_its_response_is_stored(system, endpoint):
    endpoint.respond = lambda request: Response(201, b"made " + request.head + b"." * 70_000)
    configure_queue(system, headers=["X-Key: config-secret"], start="new")
    add_arguments = (
        "queue",
        "add",
        system.NAME,
        f"{endpoint.url}/a",
        "--name",
        "a",
        "-X",
        "put",
        "--form",
        "q=1 2",
    )
    processes = [
        system.shf.start(*add_arguments, "-H", "X-Custom: request-secret", "-H", "X-Key: from-request")
        for _ in range(3)
    ]
    assert sorted(process.wait() for process in processes) == [0, 1, 1]

    system.drain()

    (request,) = endpoint.requests
    assert (request.method, request.body, request.headers["x-key"]) == ("PUT", b"q=1+2", "config-secret")
    (stored_response,) = run_queue_command(system, "response", "a", "--json").json_lines
    assert (stored_response["status"], stored_response["truncated"], stored_response["body"][:8]) == (
        201,
        True,
        "made PUT",
    )
    assert "-secret" not in stored_response["body"]
    raw_body = run_queue_command(system, "response", "a", "--payload").stdout
    assert "request-secret" in raw_body
    assert "config-secret" not in raw_body
    system.shf.run(*add_arguments)


def test_failed_requests_are_dead_lettered_with_credentials_redacted(system, endpoint):
    endpoint.respond = lambda request: Response(422, request.head + request.body)
    admin_address = f"{HOST}:{get_free_port()}"
    system.forwarder["admin"] = {"listen": admin_address}
    configure_queue(system, dead_letter={"on_status": [422]})
    url = endpoint.url.replace("//", "//me:secret-1@") + "?t=secret-2"
    add_arguments = (
        "add",
        url,
        "--name",
        "bad",
        "-H",
        "X-Custom: secret-3",
        "--json",
        '{"a": {"password": "secret-4"}}',
    )
    run_queue_command(system, *add_arguments)
    publish_requests(system, "../outside")
    system.publish([b"secret-5"])
    outputs = [run_queue_command(system, "list").stdout]

    daemon = system.start()
    system.wait_until_finished()

    assert len(endpoint.requests) == 1
    assert "allow-urls" in system.list_dead_letters("--name", "../outside")[0]["reason"]
    (dead_letter,) = system.list_dead_letters("--status", "422")
    api_url = f"http://{admin_address}/api/dead/letter?subscription={system.NAME}&id={dead_letter['id']}"
    details = httpx.get(api_url, trust_env=False).json()
    outputs += system.run_dead_command("show", "--all").stdout, daemon.output, str(details)
    assert "secret-" not in "".join(outputs) + b64decode(details["payload_base64"]).decode()
    assert "secret-4" in system.run_dead_command("show", dead_letter["id"], "--payload").stdout

    daemon.stop()
    system.run_dead_command("replay", "--name", "bad")
    run_queue_command(system, *add_arguments)
    assert list_request_names(system) == ["bad", "bad"]
    run_queue_command(system, "clear", "--yes")
    system.drain()
    assert len(endpoint.requests) == 1


def test_deleted_request_is_not_sent_even_if_already_fetched(system, endpoint):
    endpoint.respond = lambda request: HANG if request.path.endswith("first") else 200
    configure_queue(system, concurrency=1, timeout="60s")
    publish_requests(system, "first")
    run_queue_command(system, "add", f"{endpoint.url}/deleted", "--name", "deleted")
    publish_requests(system, "last")
    daemon = system.start()
    endpoint.wait_for_requests(1)

    run_queue_command(system, "delete", "deleted", expect=2)
    run_queue_command(system, "delete", "deleted", "--yes")
    endpoint.release()

    system.wait_until_finished()
    assert get_request_paths(endpoint) == ["first", "last"]
    assert not daemon.get_logs("dead letter")


def test_request_awaiting_retry_is_listed_and_keeps_name_after_crash(system, endpoint):
    endpoint.respond = lambda request: 500 if request.path.endswith("failing") else 200
    configure_queue(system, retry={"schedule": ["1h"]}, concurrency=1)
    add_arguments = "add", f"{endpoint.url}/failing", "--name", "failing"
    run_queue_command(system, *add_arguments)
    publish_requests(system, "fine")
    daemon = system.start()
    endpoint.wait_for_requests(2)
    system.wait_until_unfinished(1)
    daemon.kill()

    assert list_request_names(system) == ["failing"]
    run_queue_command(system, *add_arguments, expect=1)
    run_queue_command(system, "delete", "failing", "--yes")
    assert list_request_names(system) == []


def test_clear_does_not_affect_another_subscription(system, endpoint):
    configure_queue(system, system.build_subscription(name="audit"))
    names = [f"n{number}" for number in range(600)]
    publish_requests(system, *names)
    assert list_request_names(system) == names

    assert "600" in run_queue_command(system, "clear", "--yes").stdout
    system.drain()

    assert [request.path for request in endpoint.requests] == ["/hook"] * 600


def test_stored_response_has_token_redacted_and_expires(system, endpoint, enter_context):
    token_server = enter_context(Endpoint(Response(200, b'{"access_token": "c0ffee-token"}')))
    oauth2_config = {"token_url": token_server.url, "client_id": "shf", "client_secret": "s3cret"}
    endpoint.respond = lambda request: Response(200, request.head)
    configure_queue(system, oauth2=oauth2_config, ordering="strict")
    publish_requests(system, "a")
    system.drain()
    assert "Bearer ***" in run_queue_command(system, "response", "a", "--payload").stdout

    configure_queue(system, keep_responses="1s")
    publish_requests(system, "a")
    system.drain()
    wait_until(
        lambda: run_queue_command(system, "response", "a", expect=None).exit_code == 1,
        "the response to expire",
    )


def test_index_prunes_only_entries_of_removed_messages(nats, endpoint, shf):
    system = SystemUnderTest(nats, endpoint, shf, nats.create_subject(retention="workqueue"))
    configure_queue(system)
    publish_requests(system, "a", "b")
    system.drain()
    run_queue_command(system, "add", endpoint.url, "--name", "c")
    (index_stream,) = (
        stream for stream in nats.call_api("STREAM.NAMES")["streams"] if stream.startswith("SHF_INDEX")
    )

    configure_queue(system, paused=True)
    system.start()

    # The name and the watermark remain.
    wait_until(lambda: nats.get_stream_info(index_stream)["state"]["messages"] == 2, "the index to be pruned")
    run_queue_command(system, "add", endpoint.url, "--name", "c", expect=1)
