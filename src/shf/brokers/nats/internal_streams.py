"""The streams in which shf stores a subscription's state: their names, creation and key-value access."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from enum import StrEnum
from typing import override

from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.brokers.nats.account import create_stream
from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.capacity import CapacityGuard
from shf.brokers.nats.codec import NANOSECONDS_PER_SECOND, Json, StoredMessage, encode_expected_revision
from shf.brokers.nats.connection import NoRespondersError
from shf.core.encoding import encode

MAX_SINGLE_VALUE_STREAM_BYTES = 2**16
_LAST_VALUE_CONFIG: Json = {"discard": "old", "max_msgs_per_subject": 1}


class StreamKind(StrEnum):
    """The values are part of stored stream names and subjects."""

    DEAD_LETTERS = "dead"
    REPLAYS = "replay"
    LEADER_LEASE = "turn"
    REQUEST_INDEX = "index"
    RESPONSES = "response"
    ATTEMPTS = "attempts"
    RATE_STATE = "rate"
    POSITION = "position"
    HISTORY = "history"

    @property
    def name_prefix(self) -> str:
        return f"SHF_{self.upper()}_"


INTERNAL_STREAM_PREFIXES = tuple(kind.name_prefix for kind in StreamKind)

# These are stored in the streams' configs.
_DESCRIPTIONS = {
    StreamKind.DEAD_LETTERS: "Dead letters of shf",
    StreamKind.REPLAYS: "Dead letters queued again by shf",
    StreamKind.LEADER_LEASE: "Which process of shf has the turn",
    StreamKind.REQUEST_INDEX: "The index of a request queue of shf",
    StreamKind.RESPONSES: "Responses that shf keeps",
    StreamKind.ATTEMPTS: "Attempt numbers of shf",
    StreamKind.RATE_STATE: "When shf may send its next request",
    StreamKind.POSITION: "The position of a consumer of shf",
    StreamKind.HISTORY: "The attempts that shf has made",
}


def build_stream_config(name: str, description: str, replica_count: int, max_bytes: int | None) -> Json:
    """Return the config of a file stream that, when full, rejects new messages and evicts none."""
    return {
        "name": name,
        "description": description,
        "retention": "limits",
        "storage": "file",
        "discard": "new",
        "num_replicas": replica_count,
        "max_bytes": max_bytes or -1,
    }


class InternalStream:
    """The stream SHF_KIND_STORAGE_ID, whose subjects start with _SHF.STORAGE_ID.KIND."""

    def __init__(self, kind: StreamKind, storage_id: str) -> None:
        self.name = kind.name_prefix + storage_id
        self.description = _DESCRIPTIONS[kind]
        self._base_subject = f"_SHF.{storage_id}.{kind}"

    @property
    def sample_subjects(self) -> list[str]:
        """One subject for each form that is written."""
        return [self._base_subject]

    async def get_info(self, api: JetStreamApi) -> Json | None:
        return await api.get_stream_info(self.name)

    async def update_config(self, api: JetStreamApi, config: Json) -> None:
        await api.call(f"STREAM.UPDATE.{self.name}", config)

    async def _create(
        self, api: JetStreamApi, subject: str, replica_count: int, max_bytes: int | None, overrides: Json
    ) -> Json:
        """Return the new stream's info."""
        config = build_stream_config(self.name, self.description, replica_count, max_bytes)
        return await create_stream(api, config | {"subjects": [subject]} | overrides)


class SingleValueStream(InternalStream):
    """Stores one message, which each write replaces."""

    async def create(self, api: JetStreamApi, replica_count: int) -> None:
        await self._create(
            api, self._base_subject, replica_count, MAX_SINGLE_VALUE_STREAM_BYTES, _LAST_VALUE_CONFIG
        )

    async def get(self, api: JetStreamApi) -> StoredMessage | None:
        return await api.get_last_message(self.name, self._base_subject)

    async def put(self, api: JetStreamApi, data: bytes, expected_revision: int | None = None) -> int | None:
        return await _compare_and_set(api, self._base_subject, data, expected_revision)


class KeyValueStream(InternalStream):
    """Stores one message per key, for `max_age` seconds, or without expiry if that is 0."""

    def __init__(self, kind: StreamKind, storage_id: str, max_age: float = 0) -> None:
        super().__init__(kind, storage_id)
        self._max_age_ns = round(max_age * NANOSECONDS_PER_SECOND)
        self._capacity = CapacityGuard(self.name)
        self.is_ready = False
        """Whether `ensure` has succeeded, and no write has shown the stream to be missing since."""

    @property
    @override
    def sample_subjects(self) -> list[str]:
        return [self.get_subject("live.0.0")]

    async def ensure(self, api: JetStreamApi, replica_count: int) -> None:
        # The server rejects a duplicate_window that is longer than max_age.
        limits = {"max_age": self._max_age_ns, "duplicate_window": NANOSECONDS_PER_SECOND}
        if (info := await self.get_info(api)) is None:
            info = await self._create(
                api, self.get_subject(">"), replica_count, None, _LAST_VALUE_CONFIG | limits
            )
        elif info["config"]["max_age"] != self._max_age_ns:
            await self.update_config(api, info["config"] | limits)
        self._capacity.has_max_bytes = info["config"]["max_bytes"] > 0
        self.is_ready = True

    def get_subject(self, key: str) -> str:
        return f"{self._base_subject}.{key}"

    async def get(self, api: JetStreamApi, key: str) -> StoredMessage | None:
        return await api.get_last_message(self.name, self.get_subject(key))

    async def get_many(self, api: JetStreamApi, keys: Sequence[str]) -> list[StoredMessage | None]:
        return await api.get_last_messages(self.name, [self.get_subject(key) for key in keys])

    async def put(
        self, api: JetStreamApi, key: str, data: bytes, expected_revision: int | None = None
    ) -> int | None:
        async with self._guard_write(api, len(data), 1):
            return await _compare_and_set(api, self.get_subject(key), data, expected_revision)

    async def put_many(
        self, api: JetStreamApi, items: Sequence[tuple[str, bytes]], *, only_if_absent: bool = False
    ) -> list[BrokerError | None]:
        """Pipeline the writes of keys and values, and return each one's error."""
        header_block = encode_expected_revision(0 if only_if_absent else None)
        requests = [(encode(self.get_subject(key)), data, header_block) for key, data in items]
        async with self._guard_write(api, sum([len(data) for _, data in items]), len(items)):
            errors = await api.publish_many(requests)
        for index, error in enumerate(errors):
            if isinstance(error, ApiError):  # A conflict only shows that the key has a value.
                errors[index] = None if error.is_conflict else self._translate_error(error)
        return errors

    @asynccontextmanager
    async def _guard_write(
        self, api: JetStreamApi, data_bytes: int, message_count: int
    ) -> AsyncIterator[None]:
        try:
            async with self._capacity.reserve(api, data_bytes, message_count):
                yield
        except NoRespondersError:
            self.is_ready = False
            raise
        except ApiError as error:
            raise self._translate_error(error) from None

    def _translate_error(self, error: ApiError) -> BrokerError:
        if not error.is_store_full:
            return error
        # Retrying would delay the ack, and on a work-queue stream only acks free space.
        return NonRetryableBrokerError(f"cannot write to {self.name}, the store is full: {error}")


async def _compare_and_set(
    api: JetStreamApi, subject: str, data: bytes, expected_revision: int | None
) -> int | None:
    """Publish `data` and return its revision (stream sequence), or None after a revision mismatch.

    An `expected_revision` of 0 requires that `subject` has no message. None makes the write unconditional.
    """
    publish_ack = await api.try_publish(subject, data, encode_expected_revision(expected_revision))
    return publish_ack["seq"] if publish_ack else None
