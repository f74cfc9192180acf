"""The `requests` block."""

import pytest

from shf.config import ConfigError, parse_config

# The first URL has no port and the second has the default one: both must normalize to one origin.
ONE_ORIGIN = 'requests.allow-urls = ["https://a.example/v1/", "HTTPS://A.example:443/v2"]'
TWO_ORIGINS = 'requests.allow-urls = ["https://a.example:443/", "https://a.example:8443/"]'
NATS_URL = 'nats.url = "nats://localhost:1"'
RABBITMQ_URL = 'rabbitmq.url = "amqp://localhost:1"'
OAUTH2 = 'oauth2 { token-url = "http://localhost:1/token", client-id = shf, client-secret = hush }'


def build_request_queue(keys, forwarder_keys=""):
    broker_block = "" if RABBITMQ_URL in forwarder_keys else NATS_URL
    text = (
        f"forwarder {{ {broker_block}\n{forwarder_keys}\nsubscriptions = [{{ subject = calls, {keys} }}] }}"
    )
    return parse_config(text).subscriptions[0]


@pytest.mark.parametrize(
    ("keys", "forwarder_keys", "expected"),
    [
        ("requests {}", "", "allow-urls: is required"),
        ('requests.allow-urls = ["a.example"]', "", "must start with"),
        ('requests.allow-urls = ["https://me:hush@a.example:443/"]', "", "remove the user"),
        ('requests.allow-urls = ["https://a.example:443/*"]', "", "no wildcard"),
        (f'{ONE_ORIGIN}, endpoint = "http://localhost:1/"', "", "its own URL"),
        (f"{ONE_ORIGIN}, batch {{}}", "", "conflicts with requests"),
        (f"{ONE_ORIGIN}, cloudevents = true", "", "not an event"),
        (f"{ONE_ORIGIN}, strategy = fire-forget", "", "no dead letters"),
        (f'{TWO_ORIGINS}, headers = ["X-Key: hush"]', "", "every host"),
        (TWO_ORIGINS, f"defaults {{ {OAUTH2} }}", "every host"),
        (ONE_ORIGIN, RABBITMQ_URL, "RabbitMQ cannot"),
        ("name = calls", f"{RABBITMQ_URL}, defaults {{ {ONE_ORIGIN} }}", "endpoint: is required"),
    ],
)
def test_invalid_combination_is_rejected_without_leaking_secret(keys, forwarder_keys, expected):
    with pytest.raises(ConfigError) as exc_info:
        build_request_queue(keys, forwarder_keys)

    (error,) = exc_info.value.errors
    assert expected in error
    assert "hush" not in error


def test_single_origin_queue_allows_secrets_and_does_not_inherit_endpoint():
    subscription = build_request_queue(
        f'{ONE_ORIGIN}, headers = ["X-Key: hush"]', 'defaults.endpoint = "http://localhost:1/"'
    )

    assert subscription.urls == ("https://a.example/v1/", "https://a.example/v2")
    assert subscription.requests.keep_responses == 86400
    assert (
        build_request_queue(f"{ONE_ORIGIN}, requests.keep-responses = none").requests.keep_responses is None
    )
