"""The values of a valid subscription, including those inherited from `defaults`."""

from datetime import UTC, datetime

import pytest
from pydantic import ValidationError

from shf.config import EntryId, HeadersConfig, parse_config
from shf.core.units import Rate


def test_minimal_subscription_has_default_values(build_subscription):
    assert build_subscription().dump_effective() == {
        "method": "POST",
        "body": None,
        "filter": None,
        "healthy-when": None,
        "default-content-type": "auto",
        "compression": "none",
        "rate-limit-group": None,
        "signing-secrets": [],
        "oauth2": None,
        "tls": None,
        "http2": False,
        "connect-timeout": "5s",
        "cloudevents": False,
        "reply-subject": None,
        "max-reply-bytes": "1MiB",
        "batch": None,
        "requests": None,
        "subject": "orders",
        "endpoint": "http://localhost:1/hook",
        "name": "orders",
        "broker": "nats",
        "durable-name": "stan-http-forwarder",
        "queue-group": "stan-http-forwarder",
        "start": "all",
        "strategy": "ack",
        "healthy-status": ["2xx"],
        "rate-limit": "10/1s",
        "burst": 1,
        "concurrency": 64,
        "timeout": "5s",
        "lease": "30s",
        "headers": [],
        "retry": {
            "max-attempts": None,
            "max-age": None,
            "backoff": "exponential",
            "initial": "1s",
            "max": "5m",
            "factor": 2,
            "power": 4,
            "jitter": 0.2,
            "schedule": [],
        },
        "outage": {"on-status": [401, 403, 404, 405, 408, 410, 429, "5xx"], "max-wait": "1h"},
        "dead-letter": {"on-status": [], "max-age": None, "max-bytes": None},
        "history": None,
        "ordering": "none",
        "paused": False,
        "stream": None,
    }


def test_stan_http_forwarder_config_loads_unchanged(monkeypatch):
    monkeypatch.setenv("DURABLE", "billing v2")
    monkeypatch.setenv("RATE", "")
    config = parse_config("""
        forwarder {
          stan { url = "nats://bus:4222", cluster-id = "prod", client-id = "<relay one>" }
          defaults {
            rate-limit = "30/1m"
            timeout= 8s
            queue-group-name ="ignored"
          }
          subscriptions = [
            {
              subject= invoice.paid
              durable-name = ${DURABLE}
              queue-group ="the group"
              queue-group = ${?GROUP}
              rate-limit = ${?RATE}
              strategy= Fire-Forget
              endpoint= "http://billing:1/paid"
              timeout= 0
              healthy-status= [ 200 ]
              headers= [ "X-Trace", "X-From:relay" ]
            },
            { subject= b, endpoint= "http://b:1", timeout= 2500000000, healthy-status= [], strategy= "" }
          ]
        }""")
    first, second = config.subscriptions
    assert (config.nats.urls, config.nats.client_id) == (("nats://bus:4222",), "<relay one>")
    assert (first.durable_name, first.queue_group, first.strategy) == (
        "billing v2",
        "the group",
        "fire-forget",
    )
    assert (first.rate_limit, first.timeout, first.healthy_status) == (Rate(30, 60), 8, {200})
    assert first.headers == HeadersConfig((("X-From", "relay"),), frozenset({"X-Trace"}))
    assert (second.timeout, second.strategy, len(second.healthy_status)) == (2.5, "ack", 100)
    assert config.warnings == ("defaults: queue-group-name: has no effect: remove it, or write queue-group",)


@pytest.mark.parametrize(
    ("key", "text", "get_value", "expected"),
    [
        ("concurrency", "8", lambda subscription: subscription.concurrency, 8),
        ("rate-limit", "None", lambda subscription: subscription.rate_limit, None),
        ("healthy-status", "200, 404", lambda subscription: subscription.healthy_status, {200, 404}),
        ("retry.jitter", "0.5", lambda subscription: subscription.retry.jitter, 0.5),
        ("retry.schedule", "5s, 1m", lambda subscription: subscription.retry.schedule, (5, 60)),
        ("dead-letter.max-bytes", "1GiB", lambda subscription: subscription.dead_letter.max_bytes, 2**30),
        (
            "start",
            "2026-03-01T01:00:00+01:00",
            lambda subscription: subscription.start,
            datetime(2026, 3, 1, tzinfo=UTC),
        ),
        ("endpoint", "HTTPS://h:1/x\n", lambda subscription: subscription.endpoint, "https://h:1/x"),
    ],
)
def test_environment_variable_is_converted_to_key_type(
    build_subscription, monkeypatch, key, text, get_value, expected
):
    monkeypatch.setenv("VALUE", text)
    assert get_value(build_subscription(f"{key} = ${{VALUE}}")) == expected


def test_blocks_merge_with_defaults_key_by_key(build_subscription):
    merged = build_subscription(
        "retry { initial = 3s, max-attempts = none }, headers { x-a = override, X-B = null }",
        "defaults { retry { max = 1m, max-attempts = 3 }, headers { X-A = 1, X-B = 2, X-C = 3 } }",
    )
    assert (merged.retry.initial, merged.retry.max, merged.retry.max_attempts) == (3, 60, None)
    assert merged.headers.static == (("x-a", "override"), ("X-C", "3"))


def test_static_header_keeps_colons_and_overrides_passthrough(build_subscription):
    headers = build_subscription('headers = ["Link: http://h:1/", "link", "Host: inner"]').headers
    assert headers == HeadersConfig((("Link", "http://h:1/"), ("Host", "inner")))


def test_defaults_are_inherited_only_where_broker_supports_them():
    nats, redis, rabbitmq = parse_config("""
        forwarder {
          nats.url = "nats://localhost:1", redis.url = "redis://localhost:1"
          rabbitmq.url = "amqp://localhost:1"
          defaults {
            endpoint = "http://h:1", start = 17-3, lease = 9s, stream = S, body-field = b
            exchange = x, routing-key = k, dead-letter.max-bytes = 1MB
          }
          subscriptions = [
            { subject = a, broker = nats }
            { subject = "b *", broker = redis }
            { subject = c, broker = rabbitmq }
          ]
        }""").subscriptions

    def get_values(subscription):
        return (
            subscription.start,
            subscription.lease,
            subscription.stream,
            subscription.body_field,
            subscription.exchange,
            subscription.routing_key,
            subscription.dead_letter.max_bytes,
        )

    assert get_values(nats) == ("all", 9, "S", "data", None, None, 10**6)
    assert get_values(redis) == (EntryId(17, 3), 9, None, "b", None, None, None)
    assert get_values(rabbitmq) == ("all", 30, None, "data", "x", "k", None)


@pytest.mark.parametrize(
    ("blocks", "broker"),
    [
        ("", "nats"),
        ('stan.url = "nats://localhost:1"', "nats"),
        ('redis.url = "redis://localhost:1"', "redis"),
    ],
)
def test_broker_defaults_to_only_configured_broker(blocks, broker):
    text = f'forwarder {{ {blocks}\nsubscriptions = [{{ subject = a, endpoint = "http://localhost:1/" }}] }}'
    assert parse_config(text).subscriptions[0].broker == broker


@pytest.mark.parametrize(
    ("subscription_keys", "defaults", "expected"),
    [
        ("", "", False),
        ("retry.max-attempts = 3", "", True),
        ("dead-letter.on-status = [4xx]", "", True),
        ("strategy = fire-forget", "defaults.retry.max-attempts = 3", False),
    ],
)
def test_dead_letters_are_stored_only_if_configured(
    build_subscription, subscription_keys, defaults, expected
):
    assert build_subscription(subscription_keys, defaults).stores_dead_letters is expected


@pytest.mark.parametrize(
    ("keys", "storage_id"),
    [
        ("subject = a.b", "a-b_9049357d44"),
        ('subject = "crème.*.>", durable-name = d, queue-group = g', "cr-me_a65566ecfa"),
        (f"name = {'n' * 39}.long", "n" * 39 + "-_e95aa3580c"),
    ],
)
def test_storage_id_is_stable(build_subscription, keys, storage_id):
    assert build_subscription(keys).storage_id == storage_id


def test_config_is_frozen_and_compares_by_value(build_config):
    assert build_config("timeout = 60s") == build_config("timeout = 1m") != build_config()
    assert hash(build_config()) == hash(build_config())
    with pytest.raises(ValidationError, match="frozen"):
        build_config().subscriptions[0].timeout = 1


def test_variable_inside_quotes_causes_warning(build_config):
    [warning] = build_config('headers = ["Authorization: Bearer ${TOKEN}"]').warnings
    assert "line 5" in warning
    assert "inside quotes" in warning
