"""Each validation error is reported once, with its subscription, its key and a fix."""

import pytest

from shf.config import ConfigError, ForwarderConfig, SubscriptionConfig, parse_config
from shf.config.validation import list_dotted_keys

BROKER_BLOCKS = {
    "nats": 'nats.url = "nats://localhost:1"',
    "redis": 'redis.url = "redis://localhost:1"',
    "rabbitmq": 'rabbitmq.url = "amqp://localhost:1"',
}


def get_errors_in(text):
    with pytest.raises(ConfigError) as exc_info:
        parse_config(text)
    return exc_info.value.errors


@pytest.mark.parametrize(
    ("keys", "key", "hint"),
    [
        ("ratelimit = 1", "ratelimit", "did you mean rate-limit?"),
        ("rate_limit = 1", "rate_limit", "did you mean rate-limit?"),
        ("retry.maxAttempts = 1", "retry.maxAttempts", "did you mean max-attempts?"),
        ("max-attempts = 1", "max-attempts", "retry.max-attempts in a subscription"),
        ("retry.zzz = 1", "retry.zzz", "one of max-attempts, max-age"),
        ("endpoint = ${SHF_TEST_UNSET}", "endpoint", "SHF_TEST_UNSET is not set (config, line 5"),
        ('endpoint = ""', "endpoint", "is required"),
        ("endpoint = localhost:80", "endpoint", "start with http:// or https://"),
        ('endpoint = "http://h:99999"', "endpoint", "port from 1 to 65535"),
        ('endpoint = "http://a b/"', "endpoint", "needs a host"),
        ('endpoint = "http://1.2.3.256/"', "endpoint", "neither a valid name nor a valid IP address"),
        *((f'rate-limit = "{rate}"', "rate-limit", '"10/1s"') for rate in ("0/1s", "100", "1/0s", "0.5/1s")),
        ("timeout = 5", "timeout", "needs a unit"),
        ("lease = 500ms", "lease", "at least 1s"),
        ("concurrency = 0", "concurrency", "at least 1"),
        ("burst = 1.5", "burst", "must be an integer"),
        ("burst = [1]", "burst", "single value"),
        ("strategy = nack", "strategy", "ack or fire-forget"),
        ("healthy-status = [200, 2000]", "healthy-status", "100 to 599"),
        ('start = "2026-01-01T00:00:00"', "start", "with its zone"),
        ("start = 1-0", "start", "only Redis"),
        ("stream = a.b", "stream", "none of ."),
        ("retry = 3", "retry", "must be a block"),
        ("retry.jitter = 20", "retry.jitter", "at most 1"),
        ("retry.factor = nan", "retry.factor", "must be a"),
        ("retry.initial = 1h", "retry.initial", "raise retry.max"),
        ("retry { backoff = fixed, schedule = [1s] }", "retry.backoff", "schedule = []"),
        ("dead-letter.on-status = [204, 400]", "dead-letter.on-status", "shares 204 with healthy-status"),
        ("strategy = fire-forget, retry.max = 1m", "retry", "one attempt"),
        ("strategy = fire-forget, dead-letter.on-status = [400]", "dead-letter", "one attempt"),
        ("body-field = b", "body-field", "only Redis"),
        ("exchange = x", "exchange", "only RabbitMQ"),
        ("broker = redis", "broker", "no redis block"),
        ('headers = ["A: 1", "Bad name: 1"]', "headers", "entry 2"),
        (r'headers = ["A: 1\r\nB: 2"]', "headers", "line break"),
        ('headers = ["content-length: 1"]', "headers", "framing header"),
        ("headers { Idempotency-Key = 1 }", "headers", "shf itself sets"),
        ("headers = [Host]", "headers", "cannot be passed through"),
        ("headers = [{ A = 1 }]", "headers", "must be a list such as"),
    ],
)
def test_subscription_error_names_subscription_key_and_fix(get_errors, keys, key, hint):
    [error] = get_errors(keys)
    assert error.startswith(f"subscription 1 (orders): {key}: ")
    assert hint in error


@pytest.mark.parametrize("subject", ["a..b", ".a", "a b", "a.>.b", "a*", "a" * 2000, r"a\tb"])
def test_invalid_nats_subject_is_rejected(get_errors, subject):
    [error] = get_errors(f'subject = "{subject}"')
    assert "): subject: " in error


@pytest.mark.parametrize(
    ("broker", "keys", "reason"),
    [
        ("rabbitmq", "start = new", "no position"),
        ("rabbitmq", "lease = 5s", "no lease"),
        ("rabbitmq", "routing-key = k", "add exchange"),
        ("redis", "stream = s", "key as subject"),
        ("redis", "dead-letter.max-bytes = 1MB", "only on NATS"),
    ],
)
def test_key_unsupported_by_broker_is_rejected(get_errors, broker, keys, reason):
    [error] = get_errors(keys, BROKER_BLOCKS[broker])
    assert reason in error


def test_all_errors_are_reported_and_errors_in_defaults_only_once():
    errors = get_errors_in("""
        forwarder {
          nats { url = "nats://localhost:1", user = u, password = ${SHF_TEST_UNSET}, token = t }
          log.level = loud
          defaults { timeout = soon, retry { initial = 9s, max = 2s } }
          subscriptions = [
            { subject = a, endpont = "http://h:1", headers = [TE, Stan-Seq] }
            { subject = a, endpoint = "http://h:1", burst = 0, exchange = x }
            { endpoint = "http://h:1" }
            oops
          ]
        }""")
    assert sorted(tuple(error.split(": ")[:2]) for error in errors if error[0] in "ds") == [
        ("defaults", "retry.initial"),
        ("defaults", "timeout"),
        *(("subscription 1 (a)", key) for key in ("endpoint", "endpont", "headers", "headers")),
        *(("subscription 2 (a)", key) for key in ("burst", "exchange", "name")),
        ("subscription 3", "subject"),
        ("subscription 4", "must be a block"),
    ]
    assert [error.split(": ")[0] for error in errors[:3]] == ["nats.password", "log.level", "nats.user"]
    assert len(errors) == 14


def test_broker_key_is_required_with_several_broker_blocks(get_errors):
    [error] = get_errors(forwarder=f"{BROKER_BLOCKS['nats']}, {BROKER_BLOCKS['redis']}")
    assert "write broker = nats or redis" in error


def test_named_subscriptions_can_share_subject_but_not_rabbitmq_queue():
    text = """forwarder {
        %s, defaults { subject = jobs, endpoint = "http://h:1" }, subscriptions = [{}, { name = audit }]
    }"""
    assert [
        subscription.name for subscription in parse_config(text % BROKER_BLOCKS["nats"]).subscriptions
    ] == ["jobs", "audit"]
    [error] = get_errors_in(text % BROKER_BLOCKS["rabbitmq"])
    assert "subscription 1 reads this queue too" in error


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("", "no forwarder block"),
        ("fowarder {}", "did you mean forwarder?"),
        ("forwarder {}", "at least one subscription"),
        ("forwarder {}, subscriptions = []", "move it inside"),
        ("forwarder { stan {}, nats {} }", "keep one of the two"),
        ("forwarder { defaults = [1] }", "must be a block"),
        ("forwarder { warnings = [] }", "unknown key"),
        ("a = ${SHF_TEST_UNSET}", "SHF_TEST_UNSET is not set"),
    ],
)
def test_invalid_top_level_structure_is_rejected(text, hint):
    assert hint in get_errors_in(text)[0]


def test_control_characters_are_escaped(get_errors):
    [error] = get_errors(r'"\u001b[2J\n" = 1')
    assert r"\x1b[2J\n" in error


@pytest.mark.parametrize(
    "value", ['"http://u:hush@h:x/ ?"', '["hush hush"]', "{ a = [hush] }", "[[hush], null]"]
)
def test_invalid_value_of_any_type_has_specific_error_that_omits_value(get_errors, value):
    subscription_keys = "\n".join(
        f"{key} = {value}" for key in list_dotted_keys(SubscriptionConfig) if "." not in key
    )
    forwarder_keys = "\n".join(f"{key} = {value}" for key in list_dotted_keys(ForwarderConfig))
    defaults_keys = "\n".join(f"{key} = {value}" for key in list_dotted_keys(SubscriptionConfig))
    errors = get_errors(subscription_keys, f"{forwarder_keys}\ndefaults {{ {defaults_keys} }}")
    assert len(errors) > 20
    assert not [error for error in errors if "hush" in error or "not a valid value" in error]
