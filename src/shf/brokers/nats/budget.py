"""Adds up the streams, consumers and storage that requirements need, as the server would."""

from collections import Counter
from collections.abc import Iterator
from typing import Self

from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.nats.account import AccountLimits
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.requirements import Requirement
from shf.core.units import format_size

# A stream or an account with less free space counts as full: about one small record.
MIN_FREE_BYTES = 1024


class AccountBudget:
    """Each `add_` method raises NonRetryableBrokerError with the limit that the addition would exceed."""

    def __init__(self, account_info: Json, stream_configs: list[Json]) -> None:
        self._account_info = account_info
        self._stream_configs = stream_configs
        self._added_stream_names: set[str] = set()
        self._added_consumers: Counter[str] = Counter()
        """By stream name."""
        self._added_streams: Counter[str] = Counter()
        """By tier, like `_added_bytes`."""
        self._added_bytes: Counter[str] = Counter()

    @classmethod
    async def load(cls, api: JetStreamApi) -> Self:
        """Raise PermissionDeniedError if the account's limits are not readable."""
        info = await api.call("INFO")
        # The account's `reserved_storage` omits the replicas that the server counts, and 2.9 has none.
        has_storage_limit = info.get("tiers") or info["limits"]["max_storage"] >= 0
        streams = await api.list_all("STREAM.LIST", "streams") if has_storage_limit else []
        return cls(info, [stream["config"] for stream in streams])

    @classmethod
    def create_unlimited(cls) -> Self:
        return cls({"limits": {}, "streams": 0, "storage": 0}, [])

    def add_stream(self, requirement: Requirement) -> int | None:
        """Count a missing stream once. Return its size if that is the default for a required size."""
        if requirement.stream_name in self._added_stream_names:
            return None
        limits = self._get_limits(requirement)
        if (count := limits.stream_count + self._added_streams[limits.tier] + 1) > limits.max_streams:
            raise NonRetryableBrokerError(
                f"{requirement.stream_name} would be stream {count} of the account, "
                f"whose max_streams is {limits.max_streams}"
            )
        needs_default = limits.requires_max_bytes and not requirement.max_bytes
        default_bytes = limits.default_stream_bytes if needs_default else None
        self._reserve(requirement, limits, requirement.max_bytes or default_bytes or 0, 0)
        self._added_streams[limits.tier] += 1
        self._added_stream_names.add(requirement.stream_name)
        return default_bytes

    def add_resize(self, requirement: Requirement, current_bytes: int) -> None:
        if requirement.stream_name not in self._added_stream_names:
            limits = self._get_limits(requirement)
            self._reserve(requirement, limits, requirement.max_bytes or 0, max(0, current_bytes))
            self._added_stream_names.add(requirement.stream_name)

    def add_consumer(self, requirement: Requirement, stream_info: Json | None) -> None:
        name = requirement.stream_name
        count = (
            self._added_consumers[name] + 1 + (stream_info["state"]["consumer_count"] if stream_info else 0)
        )
        stream_limit = stream_info["config"]["max_consumers"] if stream_info else -1
        account_limit = self._get_limits(requirement).max_consumers
        for owner, limit in (("its", stream_limit), ("the account's", account_limit)):
            if 0 < limit < count:
                raise NonRetryableBrokerError(
                    f"{name} would have {count} consumers, and {owner} max_consumers is {limit}"
                )
        self._added_consumers[name] += 1

    def check_free_storage(self, requirement: Requirement) -> None:
        limits = self._get_limits(requirement)
        # A tier's usage includes every replica, and its limit only one.
        max_storage = limits.max_storage * (requirement.replica_count if limits.tier else 1)
        if max_storage - limits.stored_bytes < MIN_FREE_BYTES:
            raise NonRetryableBrokerError(
                f"the account's file storage of {format_size(int(limits.max_storage))} is full"
            )

    def _get_limits(self, requirement: Requirement) -> AccountLimits:
        return AccountLimits.from_info(self._account_info, requirement.replica_count)

    def _reserve(self, requirement: Requirement, limits: AccountLimits, size: int, current_size: int) -> None:
        if size > limits.max_stream_bytes:
            raise NonRetryableBrokerError(
                f"the size of {requirement.stream_name}, {format_size(size)}, exceeds the account's "
                f"limit of {format_size(int(limits.max_stream_bytes))} for each stream"
            )
        added_bytes = (size - current_size) * self._get_copy_count(requirement.replica_count)
        reserved_bytes = self._added_bytes[limits.tier] + sum(self._list_reservations(limits.tier))
        # The server requires one unreserved byte for a stream without a size.
        if reserved_bytes + (added_bytes or 1) > limits.max_storage:
            raise NonRetryableBrokerError(
                f"{requirement.stream_name} needs {format_size(added_bytes) if size else 'some'} of the "
                f"account's file storage of {format_size(int(limits.max_storage))}, "
                f"of which other streams reserve {format_size(reserved_bytes)}"
            )
        self._added_bytes[limits.tier] += added_bytes

    def _list_reservations(self, tier: str) -> Iterator[int]:
        for config in self._stream_configs:
            if config["storage"] == "file" and tier in ("", f"R{config['num_replicas']}"):
                yield max(0, config["max_bytes"]) * self._get_copy_count(config["num_replicas"])

    def _get_copy_count(self, replica_count: int) -> int:
        """Return how many times a stream's size is reserved. From 2.10, a tier's limit is for one replica."""
        is_before_2_10 = "reserved_storage" not in self._account_info
        return replica_count if is_before_2_10 or not self._account_info.get("tiers") else 1
