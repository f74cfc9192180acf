"""The subscription keys that some brokers or strategies do not support.

Setting such a key on a subscription that does not support it is an error. In `defaults`, the key is
inherited only by the subscriptions that support it.
"""

from collections.abc import Iterator
from typing import Any

# Endpoints depend on these keys, so a subscription that cannot inherit one must override it explicitly.
REQUIRES_EXPLICIT_OPT_OUT = frozenset({"ordering"})

_NO_RETRIES_MESSAGE = "fire-forget makes one attempt and stores nothing: remove it, or write strategy = ack"

# Dotted key -> broker or strategy that does not support it -> error message.
_UNSUPPORTED_KEY_MESSAGES = {
    "start": {"rabbitmq": "a RabbitMQ queue has no position, and always delivers every message: remove it"},
    "lease": {
        "rabbitmq": "RabbitMQ has no lease, and requeues a message when its connection closes: remove it"
    },
    "ordering": {
        "rabbitmq": "RabbitMQ times out unacked deliveries, and cannot make an existing queue exclusive: "
        "write ordering = none",
        "fire-forget": "fire-forget acks before a message is delivered: "
        "write strategy = ack, or ordering = none",
    },
    "stream": {
        "redis": "is for NATS: remove it, and write the Redis stream's key as subject",
        "rabbitmq": "is for NATS: remove it, and write the RabbitMQ queue as subject",
    },
    "body-field": dict.fromkeys(("nats", "rabbitmq"), "only Redis entries have fields: remove it"),
    "exchange": dict.fromkeys(("nats", "redis"), "only RabbitMQ has exchanges: remove it"),
    "routing-key": dict.fromkeys(("nats", "redis"), "only RabbitMQ has routing keys: remove it"),
    "reply-subject": {
        "fire-forget": "fire-forget acks before there is a reply to store: remove it, or write strategy = ack"
    },
    "requests": {
        "rabbitmq": "RabbitMQ cannot look up or delete a message by name: use NATS or Redis",
        "fire-forget": "fire-forget has no dead letters for rejected requests: write strategy = ack",
    },
    "history": {"rabbitmq": "RabbitMQ cannot look up a record: remove it, or use NATS or Redis"},
    "retry": {"fire-forget": _NO_RETRIES_MESSAGE},
    "outage": {"fire-forget": _NO_RETRIES_MESSAGE},
    "dead-letter": {"fire-forget": _NO_RETRIES_MESSAGE},
    "dead-letter.max-bytes": dict.fromkeys(
        ("redis", "rabbitmq"), "is supported only on NATS: remove it, and set a limit in the broker"
    ),
}


def find_inapplicable_keys(broker: str, strategy: str) -> Iterator[tuple[str, str]]:
    """Yield each dotted key that `broker` or `strategy` does not support, with its error message.

    A block is yielded before the keys inside it.
    """
    for key, messages in _UNSUPPORTED_KEY_MESSAGES.items():
        if message := messages.get(broker) or messages.get(strategy):
            yield key, message


def pop_dotted_key(data: dict[str, Any], key: str) -> Any:
    """Remove `key`, which has at most one dot, from `data`. Return its value, or None if it is missing."""
    block_key, _, name = key.rpartition(".")
    return (data.get(block_key, {}) if block_key else data).pop(name, None)
