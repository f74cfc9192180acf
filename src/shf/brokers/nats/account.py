"""The account's JetStream limits, and the creation of streams within them."""

import math
from dataclasses import dataclass
from typing import Self

from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.nats.api import MAX_BYTES_REQUIRED_CODE, ApiError, JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.connection import PermissionDeniedError

# A stream's size is reserved in the account's storage, and one subscription can have eight streams.
STORAGE_SHARES = 64
MIN_DEFAULT_STREAM_BYTES = 2 * 2**20
MAX_DEFAULT_STREAM_BYTES = 64 * 2**20


@dataclass(frozen=True)
class AccountLimits:
    """The limits and the usage of the account, or of its `tier`. An absent limit is infinite."""

    tier: str
    """R1, R3 and so on if the account has limits for each replica count. Otherwise empty."""
    max_streams: float
    max_consumers: float
    """For each stream."""
    max_storage: float
    max_stream_bytes: float
    requires_max_bytes: bool
    stream_count: int
    stored_bytes: int

    @classmethod
    def from_info(cls, info: Json, replica_count: int) -> Self:
        """Raise NonRetryableBrokerError if the account allows no stream with `replica_count` replicas."""
        tier = f"R{replica_count}" if info.get("tiers") else ""
        if tier and tier not in info["tiers"]:
            raise NonRetryableBrokerError(f"the account has no tier {tier}, only {', '.join(info['tiers'])}")
        usage = info["tiers"][tier] if tier else info
        limits = usage["limits"]

        def get_limit(key: str, minimum: int = 1) -> float:
            return limit if (limit := limits.get(key, -1)) >= minimum else math.inf

        return cls(
            tier,
            get_limit("max_streams"),
            get_limit("max_consumers"),
            get_limit("max_storage", minimum=0),
            get_limit("storage_max_stream_bytes"),
            limits.get("max_bytes_required", False),
            usage["streams"],
            usage["storage"],
        )

    @property
    def default_stream_bytes(self) -> int:
        """The size of a new stream that has none configured, if the account requires one."""
        share = max(MIN_DEFAULT_STREAM_BYTES, self.max_storage / STORAGE_SHARES)
        return int(min(share, MAX_DEFAULT_STREAM_BYTES, self.max_stream_bytes))


async def create_stream(api: JetStreamApi, config: Json) -> Json:
    """Create the stream, with a default size if the account requires one, and return its info."""
    try:
        return await api.call(f"STREAM.CREATE.{config['name']}", config)
    except ApiError as error:
        if error.code != MAX_BYTES_REQUIRED_CODE or config["max_bytes"] > 0:
            error.args = (f"cannot create the stream {config['name']}: {error}",)
            raise
    try:
        max_bytes = AccountLimits.from_info(
            await api.call("INFO"), config["num_replicas"]
        ).default_stream_bytes
    except PermissionDeniedError:
        max_bytes = MIN_DEFAULT_STREAM_BYTES
    # At its size, a stream that discards old messages would silently lose state that is still needed.
    return await create_stream(api, config | {"max_bytes": max_bytes, "discard": "new"})
