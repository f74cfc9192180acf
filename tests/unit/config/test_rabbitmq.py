"""The `rabbitmq` block with several URLs."""

import json

import pytest


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('["amqp://a:1", " AMQP://b:2/%2F"]', ("amqp://a:1", "amqp://b:2/%2F")),
        ('"amqp://a:1/shop, amqp://b:2/shop"', ("amqp://a:1/shop", "amqp://b:2/shop")),
        ('"amqp://user:pass,word@a:1/x,y"', ("amqp://user:pass,word@a:1/x,y",)),
    ],
)
def test_url_is_a_list_or_a_comma_separated_string(build_config, value, expected):
    assert build_config(forwarder=f"rabbitmq.url = {value}").rabbitmq.urls == expected


@pytest.mark.parametrize(
    ("keys", "expected_prefix"),
    [
        ("url = []", "rabbitmq.url: must be one URL or a list"),
        ('url = ["amqp://a:1", {}]', "rabbitmq.url: must be one URL or a list"),
        ('url = ["amqp://a:1", "u:s3cret@b:2"]', "rabbitmq.url: must start with amqp://"),
        ('url = "amqp://a:1,amqp://u:s3cret/x@b:2"', "rabbitmq.url: needs a host"),
        ('url = ["amqp://a:1", "amqp://b:2/shop"]', "rabbitmq.url: names different vhosts (/, shop)"),
        ('url = ["amqps://a:1", "amqps://b:2?cafile=x"]', "rabbitmq.url: cannot set TLS options (cafile)"),
        ('url = ["amqps://a:1", "amqp://b:2", "amqp://c:3"], tls {}', "rabbitmq.tls: has no effect"),
    ],
)
def test_each_url_is_validated(get_errors, keys, expected_prefix):
    [error] = get_errors(forwarder=f"rabbitmq {{ {keys} }}")

    assert error.startswith(expected_prefix)
    assert "s3cret" not in error


def test_password_of_each_url_is_a_secret(build_config):
    config = build_config(forwarder='rabbitmq.url = ["amqp://u:s3cret-a@a:1", "amqp://u:s3cret-b@b:2"]')

    assert config.rabbitmq.dump_effective()["url"] == "amqp://***@a:1,amqp://***@b:2"
    assert "s3cret" not in json.dumps(config.dump_effective()) + repr(config)
    assert {"s3cret-a", "s3cret-b"} <= set(config.get_secrets())
