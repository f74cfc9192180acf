import re

import pytest

from shf.config import ConfigError, parse_config


def format_config(subscription_keys, forwarder_keys):
    # A second broker block would make `broker` a required key.
    has_other_broker = re.search(r"\b(stan|redis|rabbitmq)\b", forwarder_keys)
    nats_url = "" if has_other_broker else 'nats.url = "nats://localhost:1"'
    return f"""forwarder {{ {nats_url}
        {forwarder_keys}
        subscriptions = [{{
            subject = orders, endpoint = "http://localhost:1/hook"
            {subscription_keys}
        }}]
    }}"""


@pytest.fixture
def build_config():
    """Return a function that parses a config with one valid subscription, plus the given keys."""
    return lambda subscription="", forwarder="": parse_config(format_config(subscription, forwarder))


@pytest.fixture
def build_subscription(build_config):
    return lambda *args, **kwargs: build_config(*args, **kwargs).subscriptions[0]


@pytest.fixture
def get_errors(build_config):
    """Return a function like `build_config` that expects a ConfigError, and returns its errors."""

    def get_errors(*args, **kwargs):
        with pytest.raises(ConfigError) as exc_info:
            build_config(*args, **kwargs)
        return exc_info.value.errors

    return get_errors
