"""Creates and updates the server-side durable consumer, and tracks its position."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.nats import probes
from shf.brokers.nats.api import ACK_PENDING_OVER_LIMIT_CODE, ApiError, JetStreamApi
from shf.brokers.nats.codec import NANOSECONDS_PER_SECOND, Json
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.consumer_api import (
    get_ack_floor,
    get_consumer_name,
    get_create_operation,
    put_consumer,
)
from shf.brokers.nats.consumer_settings import ConsumerSettings
from shf.brokers.nats.position_store import PositionStore
from shf.brokers.nats.stream import Stream
from shf.config import SubscriptionConfig
from shf.core.subjects import is_literal
from shf.core.units import format_duration

# A stored format: `get_last_unrecorded_sequence` parses it.
_DESCRIPTION_FORMAT = "shf records attempts after sequence {}"


@dataclass
class EnsureResult:
    info: Json
    start_description: str | None = None
    """The start position, for the log. It is set only if the consumer has just been created."""
    warnings: list[str] = field(default_factory=list)
    resumed_at: int | None = None
    """The ack floor of the deleted consumer that this one replaces."""


def get_last_unrecorded_sequence(info: Json) -> float:
    """Return the last stream sequence that may have been nacked without an attempt record."""
    match = re.fullmatch(_DESCRIPTION_FORMAT.format("([0-9]{1,20})"), info["config"].get("description", ""))
    return int(match[1]) if match else math.inf


class DurableConsumer:
    def __init__(
        self,
        name: str,
        subjects: Sequence[str],
        lease: float,
        start: object = "all",
        position_store: PositionStore | None = None,
    ) -> None:
        self.name = name
        self._start = start
        self._position_store = position_store
        self.expires = False
        """Whether the server deletes it when it is inactive, so that its position must be saved."""
        self._settings = ConsumerSettings(subjects, lease)
        self._stream: Stream | None = None
        self._ack_floor = 0

    @classmethod
    def from_subscription(cls, subscription: SubscriptionConfig) -> Self:
        """Return the consumer of the source stream."""
        return cls(
            get_consumer_name(subscription),
            subscription.subjects,
            subscription.lease,
            subscription.start,
            PositionStore(subscription.storage_id, "ack-floor"),
        )

    def is_same_stream(self, stream: Stream) -> bool:
        """Return whether `stream` is that of the last `ensure`, and has not been recreated since."""
        previous = self._stream
        return previous is not None and (previous.name, previous.created) == (stream.name, stream.created)

    async def get_info(self, api: JetStreamApi, stream: Stream) -> Json | None:
        """Return None if it does not exist. Raises NonRetryableBrokerError if shf cannot use or create it."""
        info = await api.get_consumer_info(stream.name, self.name)
        if info is None:
            if stream.is_work_queue and self._start != "all":
                raise NonRetryableBrokerError(
                    f"{stream.name} is a work-queue stream, where `start` can only be all"
                )
        elif info["config"].get("deliver_subject") or info["config"]["ack_policy"] != "explicit":
            raise NonRetryableBrokerError(
                f"the consumer {self.name} on {stream.name} is not a pull consumer with explicit acks: "
                "delete it, or give the subscription another name"
            )
        return info

    async def check_update(self, api: JetStreamApi, stream: Stream, info: Json) -> list[str]:
        """Return the warnings, or raise the error, of `ensure` for an existing consumer. Changes nothing."""
        if self._must_recreate(api, info):
            self._check_can_recreate(stream)
        if self._settings.find_stale_keys(info["config"]):
            operation = get_create_operation(stream.name, self.name, self._settings.subjects)
            try:
                await probes.check_permissions(api.connection, [probes.create_api_probe(api, operation)])
            except PermissionDeniedError as error:
                return [self._settings.accept_stale(stream, info, error)]
        return []

    async def ensure(self, api: JetStreamApi, stream: Stream) -> EnsureResult:
        info = await self.get_info(api, stream)
        if info is not None and self._must_recreate(api, info):
            self._check_can_recreate(stream)
            return await self.recreate_at(api, stream, get_ack_floor(info) + 1)
        if info is not None:
            result = await self._update_config(api, stream, info)
            if not result.warnings and not info["config"].get("description"):
                result.info = await self._add_description(api, stream, result.info)
        else:
            ack_floor = await self.load_position(api, stream)
            start_config, start_description = self._get_start_position(ack_floor)
            config = {"durable_name": self.name, "name": self.name, "ack_policy": "explicit"}
            config["description"] = _DESCRIPTION_FORMAT.format(0)
            info = await self._save_config(api, stream, config | start_config | self._settings.config)
            result = EnsureResult(
                info, start_description, resumed_at=None if stream.deletes_acked else ack_floor
            )
        self._stream = stream
        self._ack_floor = get_ack_floor(result.info)
        self.expires = bool(result.info["config"].get("inactive_threshold"))
        if self.expires:
            result.warnings += await self._prepare_for_expiry(api, stream, result.info)
        return result

    async def refresh_info(self, api: JetStreamApi) -> Json:
        """Return its info and remember its ack floor. Raises BrokerError if it no longer exists."""
        if self._stream is None:
            raise BrokerError(f"the consumer {self.name} is not connected yet")
        info = await api.call(f"CONSUMER.INFO.{self._stream.name}.{self.name}")
        self._ack_floor = get_ack_floor(info)
        self.expires = bool(info["config"].get("inactive_threshold"))
        await self._save_position(api)  # An older position repeats messages, and loses none.
        return info

    async def recreate_at(self, api: JetStreamApi, stream: Stream, sequence: int) -> EnsureResult:
        """Delete it and create it to start at `sequence`, because the server cannot move a consumer."""
        await api.call_if_exists(f"CONSUMER.DELETE.{stream.name}.{self.name}")
        self._stream, self._ack_floor = stream, sequence - 1
        return await self.ensure(api, stream)

    async def load_position(self, api: JetStreamApi, stream: Stream) -> int | None:
        """Return the ack floor at which the missing consumer resumes, or None if it is a new one."""
        if self._stream is not None:
            ack_floor: int | None = self._ack_floor if self.is_same_stream(stream) else 0
        else:
            ack_floor = await self._position_store.load(api, stream) if self._position_store else None
        # Without the permission to read `created`, a recreated stream cannot be detected.
        return 0 if ack_floor and (not stream.created or stream.is_work_queue) else ack_floor

    async def _prepare_for_expiry(self, api: JetStreamApi, stream: Stream, info: Json) -> list[str]:
        """Save the position, and return warnings. Raises BrokerError if an expiry would skip messages."""
        threshold = format_duration(info["config"]["inactive_threshold"] / NANOSECONDS_PER_SECOND)
        expiry = f"the server deletes the consumer {self.name} when it is inactive for {threshold}"
        error = await self._save_position(api)
        if error and self._start == "new":
            raise BrokerError(f"{expiry}, and start = new needs a saved position to skip nothing: {error}")
        if stream.config.get("retention") == "interest":
            return [f"{expiry}, and {stream.name} then drops its messages, as it has interest retention"]
        return (
            [f"{expiry}, which repeats messages, as its position cannot be saved: {error}"] if error else []
        )

    async def _save_position(self, api: JetStreamApi) -> BrokerError | None:
        """Save the ack floor if the consumer expires. Return the error if the server rejects the write."""
        if self.expires and self._position_store is not None and self._stream is not None:
            try:
                await self._position_store.save(api, self._stream, self._ack_floor)
            except BrokerConnectionError:
                raise
            except BrokerError as error:
                return error
        return None

    def _get_start_position(self, ack_floor: int | None) -> tuple[Json, str]:
        """Return the config fields that set the start position, and its description."""
        if ack_floor:
            config = {"deliver_policy": "by_start_sequence", "opt_start_seq": ack_floor + 1}
            return config, f"sequence {ack_floor + 1}"
        if ack_floor is None and isinstance(self._start, datetime):
            start_time = self._start.astimezone(UTC).isoformat()
            return {"deliver_policy": "by_start_time", "opt_start_time": start_time}, start_time
        if ack_floor is None and self._start == "new":
            return {"deliver_policy": "new"}, "the next message"
        return {"deliver_policy": "all"}, "the first message"

    def _must_recreate(self, api: JetStreamApi, info: Json) -> bool:
        """Return whether an update would add the filter's first wildcard on a server before 2.10.

        Such a server accepts the update, matches the wildcard literally, and skips every message.
        """
        return (
            api.connection.client.server_version < (2, 10)
            and is_literal(info["config"].get("filter_subject", ""))
            and not is_literal(self._settings.subjects[0])
        )

    def _check_can_recreate(self, stream: Stream) -> None:
        # Allowed only if a crash between the deletion and the creation can repeat messages, but lose none.
        if stream.config.get("retention") != "limits" or self._start != "all":
            raise NonRetryableBrokerError(
                f"this server cannot add a wildcard to the subject of the consumer {self.name}: "
                "upgrade it to 2.10, or keep the old subject"
            )

    async def _update_config(self, api: JetStreamApi, stream: Stream, info: Json) -> EnsureResult:
        """Update only if a field differs, because any change of ack_wait shifts the scheduled retries."""
        if not (stale_keys := self._settings.find_stale_keys(info["config"])):
            return EnsureResult(info)
        retained_config = {key: value for key, value in info["config"].items() if key not in stale_keys}
        try:
            return EnsureResult(await self._save_config(api, stream, retained_config | self._settings.config))
        except (PermissionDeniedError, ApiError) as error:
            return EnsureResult(info, warnings=[self._settings.accept_stale(stream, info, error)])

    async def _add_description(self, api: JetStreamApi, stream: Stream, info: Json) -> Json:
        """Return the updated info, or `info` if the account may not update the consumer."""
        description = _DESCRIPTION_FORMAT.format(info["delivered"]["stream_seq"])
        try:
            return await self._save_config(api, stream, info["config"] | {"description": description})
        except PermissionDeniedError, ApiError:
            return info

    async def _save_config(self, api: JetStreamApi, stream: Stream, config: Json) -> Json:
        """Return the consumer's info. Lower max_ack_pending to the server's limit if it is rejected."""
        try:
            return await put_consumer(api, stream.name, self.name, config)
        except ApiError as error:
            limit = re.search(r"\d+$", str(error))
            if (
                error.code != ACK_PENDING_OVER_LIMIT_CODE
                or limit is None
                or int(limit[0]) >= config["max_ack_pending"]
            ):
                raise
        self._settings.config["max_ack_pending"] = int(limit[0])
        return await self._save_config(api, stream, config | self._settings.config)
