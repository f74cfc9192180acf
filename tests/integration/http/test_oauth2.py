"""OAuth2 tokens are cached, refreshed before they expire, and redacted."""

import json
from time import monotonic

import pytest

from shf.http.oauth2 import MIN_REFRESH_INTERVAL
from tests.harness import HANG, Endpoint, Response, get_free_port, wait_until
from tests.harness.system import generate_payloads


@pytest.fixture
def token_server(enter_context):
    def issue_token(request):
        token = {"access_token": f"token-{request.occurrence}-c0ffee", "expires_in": server.lifetime}
        return Response(200, json.dumps(token).encode(), delay=0.1)

    server = enter_context(Endpoint(issue_token))
    server.lifetime = 3600
    server.oauth2_config = {
        "token_url": server.url,
        "client_id": "shf",
        "client_secret": "s3cret",
        "scopes": "a b",
    }
    return server


def test_one_token_fetch_serves_all_requests_and_revocation_causes_one_more(
    nats_system, endpoint, token_server, shf
):
    def respond(request):
        if request.headers["authorization"] != "Bearer token-2-c0ffee":
            return 401
        return Response(400, request.head) if request.body == b"bad" else 200

    endpoint.respond = respond
    bodies = nats_system.publish([*generate_payloads(20), b"bad"], {"Authorization": "from-message"})

    nats_system.drain(
        oauth2=token_server.oauth2_config, headers=["Authorization"], dead_letter={"on_status": [400, 401]}
    )

    assert sorted(endpoint.delivered) == bodies[:-1]
    assert token_server.bodies == [b"grant_type=client_credentials&scope=a+b"] * 2
    assert token_server.requests[0].headers["authorization"] == "Basic c2hmOnMzY3JldA=="
    (dead_letter,) = nats_system.list_dead_letters()
    assert "Bearer ***" in nats_system.run_dead_command("show", dead_letter["id"], "--json").stdout
    assert not any("c0ffee" in process.output for process in shf.processes)


@pytest.mark.parametrize("overrides", [{"retry": {"max_attempts": 1}}, {"strategy": "fire-forget"}], ids=str)
def test_token_server_outage_loses_no_message_and_tokens_are_refreshed(
    nats_system, endpoint, token_server, overrides
):
    token_server.lifetime = 1
    token_server.stop()
    bodies = nats_system.publish(generate_payloads(30))
    daemon = nats_system.start(oauth2=token_server.oauth2_config, rate_limit="20/1s", **overrides)

    assert "token server" in daemon.wait_for_log("oauth2 token not fetched")["cause"]
    token_server.start()

    endpoint.wait_for_delivery(bodies)
    assert len({request.headers["authorization"] for request in endpoint.requests}) > 1
    assert not daemon.get_logs("dead letter")


def get_token_number(request):
    return int(request.headers["authorization"].split("-")[1])


def test_two_revocations_count_as_no_attempt(nats_system, endpoint, token_server):
    revoked_numbers = set()

    def respond(request):
        # At 300 requests a second, the revocations are 3 s apart.
        if len(endpoint.requests) in (150, 1050):
            revoked_numbers.update(range(len(token_server.requests) + 1))
        return 401 if get_token_number(request) in revoked_numbers else 200

    endpoint.respond = respond
    bodies = nats_system.publish(generate_payloads(1500))

    daemon = nats_system.drain(
        oauth2=token_server.oauth2_config, rate_limit="300/1s", retry={"max_attempts": 3}
    )

    assert sorted(endpoint.delivered) == bodies
    assert {request.attempt for request in endpoint.requests} == {1}
    assert (len(token_server.requests), daemon.get_logs("dead letter")) == (3, [])


def test_endpoint_that_rejects_every_token_causes_few_fetches(nats_system, endpoint, token_server):
    endpoint.respond = 401
    nats_system.publish(generate_payloads(200))

    nats_system.drain(oauth2=token_server.oauth2_config, concurrency=8, dead_letter={"on_status": [401]})

    assert len(token_server.requests) == 2
    assert len(endpoint.requests) <= 200 + 8


def test_scattered_401_messages_are_dead_lettered_without_delaying_others(
    nats_system, endpoint, token_server
):
    endpoint.respond = lambda request: 401 if request.body.endswith(b"50") else 200
    nats_system.publish(generate_payloads(2000))
    start_time = monotonic()

    nats_system.drain(oauth2=token_server.oauth2_config, retry={"max_attempts": 3})

    assert len(endpoint.delivered) == 1980
    assert [dead_letter["attempts"] for dead_letter in nats_system.list_dead_letters()] == [3] * 20
    # A fetch can arrive late, which shortens the next interval, but never early.
    for index, request in enumerate(token_server.requests):
        assert request.received_at - start_time >= index * MIN_REFRESH_INTERVAL
    # A stall for each rejected message would need a token for each.
    assert len(token_server.requests) < 20


def test_revocation_during_token_server_outage_counts_as_no_attempt(nats_system, endpoint, token_server, shf):
    nats_system.forwarder["admin"] = {"listen": f"127.0.0.1:{get_free_port()}"}
    nats_system.start(oauth2=token_server.oauth2_config, dead_letter={"on_status": [401]})
    endpoint.wait_for_delivery(nats_system.publish([b"first"]))
    token_server.stop()
    endpoint.respond = lambda request: 401 if get_token_number(request) == 1 else 200

    bodies = nats_system.publish(generate_payloads(5))
    wait_until(lambda: shf.run("status", "--json").json_lines[0]["state"] == "no oauth2 token")
    token_server.start()

    endpoint.wait_for_delivery(bodies)
    assert len(endpoint.requests) == 1 + 2 * 5


def test_401_message_during_token_server_outage_does_not_stop_the_others(nats_system, endpoint, token_server):
    endpoint.respond = lambda request: 401 if request.body == b"bad" else 200
    daemon = nats_system.start(
        oauth2=token_server.oauth2_config, rate_limit="50/1s", dead_letter={"on_status": [401]}
    )
    endpoint.wait_for_delivery(nats_system.publish([b"first"]))
    token_server.stop()

    nats_system.publish([b"bad", *generate_payloads(10)])
    daemon.wait_for_log("dead letter")

    endpoint.wait_for_delivery([*generate_payloads(10), *nats_system.publish([b"last"])])


def test_messages_waiting_for_token_do_not_delay_shutdown(nats_system, endpoint, token_server):
    token_server.respond = HANG
    nats_system.publish(generate_payloads(5))
    daemon = nats_system.start(oauth2=token_server.oauth2_config, timeout="5m")
    token_server.wait_for_requests(1)

    daemon.stop()

    assert (endpoint.requests, daemon.get_logs("shutdown-grace expired")) == ([], [])
