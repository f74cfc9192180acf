"""The config's secrets appear in no log, error or dead letter, and payloads are not logged."""

import base64
import json

import pytest

from tests.harness import RESET, Response

pytestmark = pytest.mark.every_broker

BASIC_CREDENTIALS = base64.b64encode(b"user:pass-7f3a91").decode()
SECRETS = ["pass-7f3a91", BASIC_CREDENTIALS, "query-5c2e08", "token-d41b66"]


def echo_request(request):
    """Return an error response that quotes `request`, as some servers do."""
    if request.body.endswith(b"reset"):
        return RESET  # the HTTP client's error message contains the URL
    return Response(500, b"you sent: " + request.head, {"X-Echo": request.headers["x-api-key"]})


def test_secrets_are_sent_to_endpoint_and_appear_in_no_output(system, endpoint, shf):
    endpoint.respond = echo_request
    url = endpoint.url.replace("//", "//user:pass-7f3a91@") + "?key=query-5c2e08"
    system.forwarder["log"] = {"level": "debug"}
    system.publish([b"private-payload", b"private-payload-reset"])

    daemon = system.drain(endpoint=url, headers=["X-Api-Key: token-d41b66"], retry={"max_attempts": 2})
    (dead_letter_with_response,) = (
        dead_letter for dead_letter in system.list_dead_letters() if dead_letter["status"]
    )
    show_process = system.run_dead_command("show", dead_letter_with_response["id"], "--json")
    system.run_dead_command("show", dead_letter_with_response["id"])

    request = endpoint.requests[0]
    assert (request.path, request.headers["x-api-key"]) == ("/hook?key=query-5c2e08", "token-d41b66")
    assert request.headers["authorization"] == f"Basic {BASIC_CREDENTIALS}"
    assert "you sent" in json.loads(show_process.stdout)["response"]
    assert "private-payload" not in daemon.output
    for process in shf.processes:
        assert [secret for secret in SECRETS if secret in process.output] == [], process.arguments


@pytest.mark.worker_policy
def test_secret_truncated_by_response_size_limit_is_redacted(system, endpoint):
    secret = "token-0123456789abcdef0123456789abcdef"
    endpoint.respond = Response(400, b"." * (4096 - 30) + secret.encode() + b"." * 100)
    system.publish([b"order"])
    system.drain(headers=[f"Authorization: Bearer {secret}"], dead_letter={"on_status": [400]})

    (dead_letter,) = system.list_dead_letters()

    assert secret[:16] not in system.run_dead_command("show", dead_letter["id"], "--json").stdout
