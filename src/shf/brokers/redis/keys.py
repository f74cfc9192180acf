"""The names of shf's keys in Redis. Changing one would orphan the state that users have stored."""

import itertools
from binascii import crc_hqx
from functools import cache

from shf.config import SubscriptionConfig
from shf.core import encoding

GROUP_PREFIX = "shf_"
CLUSTER_SLOT_COUNT = 16384


class SubscriptionKeys:
    def __init__(self, subscription: SubscriptionConfig, storage_id: str | None = None) -> None:
        """`storage_id` selects another subscription on the stream of `subscription`."""
        storage_id = storage_id or subscription.storage_id
        self.group_name = f"{GROUP_PREFIX}{storage_id}"
        self.source_stream = encoding.encode(subscription.subject)
        prefix = b"shf:{%b}:%b:" % (get_hash_tag(self.source_stream), storage_id.encode())
        self._prefix = prefix
        self.redelivery_stream = prefix + b"again"
        self.dead_letter_stream = prefix + b"dead"
        self.retry_records = prefix + b"records"
        self.state = prefix + b"state"
        retry_schedule = prefix + b"due"
        retry_publish_times = prefix + b"published"
        leases = prefix + b"leases"
        saved_attempts = prefix + b"attempts"
        self.script_keys = [
            self.source_stream,
            self.redelivery_stream,
            self.dead_letter_stream,
            retry_schedule,
            self.retry_records,
            retry_publish_times,
            leases,
            self.state,
            saved_attempts,
        ]
        """The KEYS of every script, in the order in which lua/common.lua unpacks them."""


class RequestQueueKeys(SubscriptionKeys):
    def __init__(self, subscription: SubscriptionConfig) -> None:
        super().__init__(subscription)
        self.deleted_requests = self._prefix + b"deleted"
        request_ids_by_name = self._prefix + b"names"
        request_names_by_id = self._prefix + b"named"
        self.script_keys += [request_ids_by_name, request_names_by_id, self.deleted_requests]

    def get_response_key(self, request_name: str) -> bytes:
        return self._prefix + b"response:" + encoding.encode(request_name)


class HistoryKeys(SubscriptionKeys):
    def __init__(self, subscription: SubscriptionConfig) -> None:
        super().__init__(subscription)
        self.script_keys += [
            self._prefix + name for name in (b"history", b"history-index", b"history-totals")
        ]


@cache
def get_hash_tag(key: bytes) -> bytes:
    """Return a hash tag that puts another key in the cluster slot of `key`."""
    tag, closing_brace, _ = key.partition(b"{")[2].partition(b"}")
    if tag and closing_brace:
        return tag
    if b"}" not in key:
        return key
    # Redis hashes this whole key, but a tag cannot contain "}". Use the lowest number with the same slot.
    slot = _hash_to_slot(key)
    return next(tag for number in itertools.count() if _hash_to_slot(tag := b"%d" % number) == slot)


def _hash_to_slot(value: bytes) -> int:
    return crc_hqx(value, 0) % CLUSTER_SLOT_COUNT
