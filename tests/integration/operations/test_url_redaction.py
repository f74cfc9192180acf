"""A token in a URL's path reaches the endpoint, and appears in no output."""

import json

import pytest

from shf.config import redact_url
from tests.harness import RESET, Endpoint, Response, get_free_port

SLACK_TOKEN = "Zx9QkLm2Vt7RbN4cHs8WdY1p"
DISCORD_TOKEN = "aB3-dE5_fG7hI9jK1lM3nO5pQ7rS9tU1vW3xY5z"
TELEGRAM_TOKEN = "AAHdqTcvCH1vGWJxfSeofSAs0K5PALDsaw"
WEBHOOK_PATHS = {
    "slack": f"/services/T0123ABCD/B0123ABCD/{SLACK_TOKEN}",
    "discord": f"/api/webhooks/123456789012345678/{DISCORD_TOKEN}",
    "telegram": f"/bot110201543:{TELEGRAM_TOKEN}/sendMessage",
}


def echo_path(request):
    if request.body == b"reset":
        return RESET
    return Response(400, f"Cannot POST {request.path}; token {request.path.rpartition(':')[2]}".encode())


def assert_no_token(texts):
    for text in texts:
        assert not [token for token in (SLACK_TOKEN, DISCORD_TOKEN, TELEGRAM_TOKEN) if token in text], text


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://h/a/0123456789abcde/b", "https://h/a/0123456789abcde/b"),
        ("https://h/a/0123456789abcdef/b", "https://h/a/***/b"),
        ("https://h/customer-order_notifications", "https://h/customer-order_notifications"),
        ("HTTP://u:p@h/abcdefghijklmnoP?a=/b", "HTTP://***@h/***?***"),
        ("https://host-0123456789abcdef.example:8443/", "https://host-0123456789abcdef.example:8443/"),
        ("amqp://u:p@h/production-eu-west-1", "amqp://***@h/production-eu-west-1"),
    ],
)
def test_redact_url_redacts_only_secret_path_segments(url, expected):
    assert redact_url(url) == expected


def test_webhook_tokens_are_redacted_in_log_check_dead_letters_and_api(
    nats_system, endpoint, create_admin, shf
):
    system, admin, origin = nats_system, create_admin(nats_system), endpoint.url.removesuffix("/hook")
    system.forwarder["log"] = {"level": "debug"}
    endpoint.respond = echo_path
    system.publish([b"echo", b"reset"])
    options = {"retry": {"max_attempts": 1}, "outage": "none"}
    daemon = system.start(
        *(
            system.build_subscription(name=name, endpoint=origin + path, **options)
            for name, path in WEBHOOK_PATHS.items()
        )
    )
    daemon.wait_for_log("dead letter", count=6)

    responses = [admin.get("/api/status").text, admin.get("/metrics").text]
    for name in WEBHOOK_PATHS:
        responses += [admin.get(path, subscription=name).text for path in ("/api/failures", "/api/dead")]
        (dead_letter,) = admin.get("/api/dead", subscription=name, status=400).json()["letters"]
        responses.append(admin.get("/api/dead/letter", subscription=name, id=dead_letter["id"]).text)
        assert "Cannot POST /" in responses[-1]

    assert f"{origin}/services/T0123ABCD/B0123ABCD/***" in shf.run("check").stdout
    assert (
        daemon.wait_for_log("forwarding", subscription="telegram")["endpoint"] == f"{origin}/***/sendMessage"
    )
    assert {request.path for request in endpoint.requests} == set(WEBHOOK_PATHS.values())
    assert_no_token([*responses, *(process.output for process in shf.processes)])


def test_tokens_in_allow_urls_token_url_and_queued_urls_are_redacted(
    nats_system, endpoint, shf, enter_context
):
    system, origin = nats_system, endpoint.url.removesuffix("/hook")
    token_server = enter_context(
        Endpoint(
            lambda request: 500 if request.occurrence == 1 else Response(200, b'{"access_token": "abc"}')
        )
    )
    endpoint.respond = echo_path
    system.configure(
        endpoint=None,
        requests={"allow_urls": [f"{origin}/{SLACK_TOKEN}/"]},
        oauth2={
            "token_url": f"{token_server.url}/{TELEGRAM_TOKEN}",
            "client_id": "shf",
            "client_secret": "s3cret",
        },
        dead_letter={"on_status": [400]},
    )
    shf.run("queue", "add", system.NAME, f"{origin}/{SLACK_TOKEN}/{DISCORD_TOKEN}", "--name", "post")
    (queued,) = shf.run("queue", "list", system.NAME, "--json").json_lines

    daemon = system.drain()

    (dead_letter,) = system.list_dead_letters()
    system.run_dead_command("show", dead_letter["id"])
    shf.run("check")
    assert queued["url"] == dead_letter["url"] == f"{origin}/***/***"
    assert daemon.get_logs("oauth2 token not fetched")[0]["token_url"] == f"{token_server.url}/***"
    response = json.loads(shf.run("queue", "response", system.NAME, "post", "--json").stdout)
    assert response["body"].startswith("Cannot POST /***/***")
    assert_no_token(process.output for process in shf.processes)
    # --payload shows the request's secrets, but not those of the config.
    assert SLACK_TOKEN not in shf.run("queue", "response", system.NAME, "post", "--payload").stdout


def test_config_errors_do_not_quote_a_webhook_url(shf):
    url = f'"https://localhost:1{WEBHOOK_PATHS["slack"]}"'
    wrong_keys = [
        "endpont",
        "timeout",
        "headers",
        "strategy",
        "rate-limit",
        "tls.ca-file",
        "start",
        "ordering",
    ]
    assignments = "\n".join(f"{key} = {url}" for key in wrong_keys)
    shf.configure(
        f'forwarder.nats.url = "nats://127.0.0.1:{get_free_port()}"\n'
        f"forwarder.subscriptions = [{{ subject = a, endpoint = [{url}]\n{assignments} }}, {url}]"
    )

    assert_no_token([shf.run("check", expect=2).output])
