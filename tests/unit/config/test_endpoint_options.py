"""Signing, OAuth2, TLS, batching, replies and ordering, and their combinations."""

import pytest

from shf.config import ConfigError, parse_config

OAUTH2 = 'oauth2 { token-url = "http://localhost:1/token", client-id = shf, client-secret = hush-hush }'


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("signing-secrets = [hush-hush]", "whsec_"),
        ('oauth2 { token-url = "http://localhost:1/token", client-id = shf }', "client-secret: is required"),
        (f'{OAUTH2}, headers = ["Authorization: hush-hush"]', "sets Authorization"),
        ("tls {}", "unencrypted"),
        ("batch {}, ordering = strict", "conflicts with ordering"),
        ("batch {}, cloudevents = true", "conflicts with cloudevents"),
        ("batch {}, reply-subject = replies", "conflicts with reply-subject"),
        ("batch {}, headers = [X-Tenant]", "conflicts with headers"),
        ("reply-subject = orders", "route replies back"),
        ('reply-subject = "replies.*"', "wildcard"),
        ("reply-subject = replies, strategy = fire-forget", "acks before"),
        ("ordering = strict, strategy = fire-forget", "acks before"),
    ],
)
def test_invalid_combination_is_rejected_without_leaking_secret(get_errors, keys, expected):
    (error,) = get_errors(keys)

    assert expected in error
    assert "hush-hush" not in error


@pytest.mark.parametrize("unsupported_key", ["strategy = fire-forget", "broker = rabbitmq"])
def test_unsupported_inherited_ordering_requires_explicit_opt_out(
    get_errors, build_subscription, unsupported_key
):
    forwarder_keys = "defaults.ordering = strict"
    if "rabbitmq" in unsupported_key:
        forwarder_keys += ', rabbitmq.url = "amqp://localhost:1"'
    (error,) = get_errors(unsupported_key, forwarder_keys)

    assert "ordering = none" in error
    assert not build_subscription(f"{unsupported_key}, ordering = none", forwarder_keys).ordering


def test_reply_cycle_through_another_subscription_is_rejected():
    with pytest.raises(ConfigError, match="through b"):
        parse_config("""forwarder { nats.url = "nats://localhost:1", defaults.endpoint = "http://localhost:1/"
        subscriptions = [{ subject = "a.>", reply-subject = b }, { subject = b, reply-subject = a.x }] }""")


def test_oauth2_and_signing_credentials_are_redacted(build_config):
    config = build_config(f"{OAUTH2}, signing-secrets = [whsec_aHVzaA]")

    assert {"hush-hush", "aHVzaA"} <= config.get_secrets()
    assert not any(secret in f"{config.dump_effective()}{config!r}" for secret in ("hush-hush", "aHVzaA"))


def test_none_overrides_inherited_block(build_subscription):
    assert build_subscription("batch = none", "defaults.batch.max-messages = 5").batch is None
