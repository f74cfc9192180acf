"""Recognizes the duplicates that a lost connection causes, through lost acks and lost confirms."""

import math
import secrets
from collections import Counter
from collections.abc import Iterable
from time import monotonic

from shf.brokers.rabbitmq.codec import RabbitMQMessage

CACHE_SIZE = 10_000
# Longer than RabbitMQ 4.3 keeps the messages of a consumer whose node is unreachable.
RECENT_ACK_TTL = 120.0
_COPY_PREFIX_LENGTH = 12
_ORIGINAL = ""


class RedeliveryDeduplicator:
    """Recognizes the redeliveries of messages whose channel ended.

    Only a message with a `message_id` can be recognized: equal payloads may be different messages.
    """

    def __init__(self) -> None:
        self._held: dict[int, RabbitMQMessage] = {}
        self._acked: dict[int, float] = {}
        """When each record expires, by fingerprint."""
        self._released: dict[int, None] = {}
        """The messages that went back to RabbitMQ unacked, since the last `add_recent_acks`."""

    def add_held(self, message: RabbitMQMessage) -> None:
        if message.message_id:
            self._held[get_fingerprint(message)] = message

    def release(self, message: RabbitMQMessage) -> None:
        """Record that `message` is no longer held, so its redelivery must be sent."""
        if message.message_id and not self._discard_held(message):
            _put_bounded(self._released, get_fingerprint(message), None)

    def forget_ack(self, message: RabbitMQMessage) -> None:
        """Record the first delivery of `message`, whose redelivery must not match an equal earlier one."""
        if self._acked and message.message_id:
            self._acked.pop(get_fingerprint(message), None)

    def add_acked(self, message: RabbitMQMessage) -> None:
        """Record an ack that may not have reached RabbitMQ."""
        self._discard_held(message)
        if message.message_id:
            _put_bounded(self._acked, get_fingerprint(message), math.inf)

    def add_recent_acks(self, fingerprints: Iterable[int], unacked: Iterable[RabbitMQMessage]) -> None:
        """Record acks that reached a channel, but possibly not its queue.

        Most did, so a fingerprint that several messages share must not match a redelivery.
        """
        ambiguous = {*map(get_fingerprint, unacked), *self._released}
        self._released.clear()
        for fingerprint, count in Counter(fingerprints).items():
            if count == 1 and fingerprint not in ambiguous:
                _put_bounded(self._acked, fingerprint, monotonic() + RECENT_ACK_TTL)

    def pop_acked(self, redelivery: RabbitMQMessage) -> bool:
        """Return whether the original of `redelivery` was acked, and remove that record."""
        return bool(self._acked) and self._acked.pop(get_fingerprint(redelivery), 0) > monotonic()

    def pop_held(self, redelivery: RabbitMQMessage) -> RabbitMQMessage | None:
        """Remove and return the original of `redelivery`, if it is still held."""
        return self._held.pop(get_fingerprint(redelivery), None) if self._held else None

    def _discard_held(self, message: RabbitMQMessage) -> bool:
        if is_held := self._held.get(fingerprint := get_fingerprint(message)) is message:
            del self._held[fingerprint]
        return is_held


class CopyDeduplicator:
    """Selects one among the copies of a message, since a publish that failed may have stored its copy.

    The IDs of those copies share a prefix. The first copy to arrive is selected, and is never reported as a
    duplicate. So the message survives, whichever processes receive the others.
    """

    def __init__(self) -> None:
        self._pending: set[str] = set()
        """The prefixes that are being published."""
        self._selected_ids: dict[str, str | None] = {}
        """By prefix. None until a copy arrives."""

    def create_prefix(self) -> str:
        prefix = secrets.token_hex(_COPY_PREFIX_LENGTH // 2)
        self._pending.add(prefix)
        return prefix

    @staticmethod
    def format_id(prefix: str, publish_index: int) -> str:
        return f"{prefix}{publish_index:04x}"

    def finish(self, prefix: str, *, may_have_duplicates: bool) -> None:
        self._pending.discard(prefix)
        selected_id = self._selected_ids.pop(prefix, None)
        if may_have_duplicates:
            _put_bounded(self._selected_ids, prefix, selected_id)

    def has_arrived(self, prefix: str) -> bool:
        return bool(self._selected_ids.get(prefix))

    def select_original(self, prefix: str) -> None:
        """Make every copy a duplicate. The caller must keep the original."""
        self._selected_ids[prefix] = _ORIGINAL

    def is_duplicate(self, message_id: str | None) -> bool:
        prefix = (message_id or "")[:_COPY_PREFIX_LENGTH]
        if prefix not in self._pending and prefix not in self._selected_ids:
            return False
        if self._selected_ids.get(prefix) is None:
            self._selected_ids[prefix] = message_id
        return self._selected_ids[prefix] != message_id


def get_fingerprint(message: RabbitMQMessage) -> int:
    # Some publishers use one ID for many messages. The key covers the payload.
    return hash(
        (message.message_id, message.idempotency_key, message.subject, message.timestamp, *message.headers)
    )


def _put_bounded[K, V](cache: dict[K, V], key: K, value: V) -> None:
    cache[key] = value
    if len(cache) > CACHE_SIZE:
        del cache[next(iter(cache))]
