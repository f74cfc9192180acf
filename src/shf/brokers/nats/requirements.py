"""Lists what each configured feature of a subscription needs in JetStream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shf.brokers.base import needs_rate_state
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.history_store import HistoryStream
from shf.brokers.nats.internal_streams import (
    MAX_SINGLE_VALUE_STREAM_BYTES,
    InternalStream,
    KeyValueStream,
    SingleValueStream,
    StreamKind,
)
from shf.brokers.nats.record_stream import ChunkedRecordStream
from shf.brokers.nats.streams import StreamManager
from shf.config import SubscriptionConfig


@dataclass(frozen=True)
class Requirement:
    """One stream that `feature` uses, and that the daemon creates if it is missing."""

    feature: str
    stream_name: str
    replica_count: int
    max_bytes: int | None
    operations: Sequence[str] = ()
    """The requests that it needs for the existing stream, each without STREAM. and the stream's name."""
    write_subjects: Sequence[str] = ()
    """The internal subjects that it publishes to."""
    reply_subject: str | None = None
    consumer_filters: Sequence[str] = ()
    """Set if the subscription's durable consumer reads the stream."""
    stream_subjects: Sequence[str] | None = None
    """Set for a source stream, to which the daemon may add a subject."""
    max_age: float | None = None
    """Seconds. Set if the daemon must update an existing stream that has another."""
    is_optional: bool = False
    """Whether the config works as written without it."""


async def list_requirements(
    api: JetStreamApi,
    subscription: SubscriptionConfig,
    streams: StreamManager,
) -> list[Requirement]:
    source_config = await streams.plan(api, subscription)
    source = _require_planned_stream("delivery", source_config)
    requirements = [replace(source, consumer_filters=subscription.subjects)]
    if source_config.get("consumer_limits", {}).get("inactive_threshold"):
        stream = KeyValueStream(StreamKind.POSITION, subscription.storage_id)
        position = _require_internal_stream("consumer position", stream, source.replica_count, None)
        requirements.append(replace(position, is_optional=subscription.start != "new"))
    if subscription.requests is not None:
        requirements.append(replace(source, feature="request queue", operations=("INFO", "MSG.GET")))
    if subject := subscription.reply_subject:
        readers = streams.reply_routes.find_consumers(subscription)
        update = {"subjects": (subject,), "stream": None}
        destination = readers[0] if readers else subscription.model_copy(update=update)
        replies = _require_planned_stream("replies", await streams.plan_listener(api, destination, subject))
        requirements.append(replace(replies, reply_subject=subject))
    return [*requirements, *_list_internal_requirements(subscription, source.replica_count)]


def _require_planned_stream(feature: str, config: Json) -> Requirement:
    max_bytes = config["max_bytes"] if config.get("max_bytes", -1) > 0 else None
    replica_count = config.get("num_replicas", 1)
    return Requirement(
        feature, config["name"], replica_count, max_bytes, stream_subjects=config.get("subjects")
    )


def _require_internal_stream(
    feature: str, stream: InternalStream, replica_count: int, max_bytes: int | None, *operations: str
) -> Requirement:
    operations = ("INFO", "MSG.GET", *operations)
    return Requirement(feature, stream.name, replica_count, max_bytes, operations, stream.sample_subjects)


def _list_internal_requirements(
    subscription: SubscriptionConfig, replica_count: int
) -> Iterator[Requirement]:
    def require(feature: str, stream: InternalStream, max_bytes: int | None, *operations: str) -> Requirement:
        return _require_internal_stream(feature, stream, replica_count, max_bytes, *operations)

    storage_id, retry = subscription.storage_id, subscription.retry
    if subscription.stores_dead_letters:
        max_bytes = subscription.dead_letter.max_bytes
        yield require("dead letters", ChunkedRecordStream(StreamKind.DEAD_LETTERS, subscription), max_bytes)
        replays = ChunkedRecordStream(StreamKind.REPLAYS, subscription)
        requirement = require("replays", replays, max_bytes, "MSG.DELETE")
        yield replace(requirement, consumer_filters=[replays.record_subject])
    if subscription.ordering:
        lease = SingleValueStream(StreamKind.LEADER_LEASE, storage_id)
        yield require("leader lease", lease, MAX_SINGLE_VALUE_STREAM_BYTES)
    if subscription.requests is not None:
        yield require("request queue", KeyValueStream(StreamKind.REQUEST_INDEX, storage_id), None)
        if max_age := subscription.requests.keep_responses:
            responses = KeyValueStream(StreamKind.RESPONSES, storage_id)
            yield replace(require("stored responses", responses, None), max_age=max_age)
    if history := subscription.history:
        yield replace(
            require("history", HistoryStream(subscription), history.max_bytes), max_age=history.keep
        )
    if needs_rate_state(subscription):
        rate_state = SingleValueStream(StreamKind.RATE_STATE, storage_id)
        yield require("rate state", rate_state, MAX_SINGLE_VALUE_STREAM_BYTES)
    if subscription.strategy == "ack":
        attempts = KeyValueStream(StreamKind.ATTEMPTS, storage_id)
        requirement = require("attempt records", attempts, None, "MSG.DELETE")
        # An account that may only consume is supported, unless a limit depends on the records.
        yield replace(requirement, is_optional=not (retry.max_attempts or retry.max_age))
