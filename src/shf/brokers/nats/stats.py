"""The statistics that status and metrics poll. Nothing here validates or changes a stream or consumer."""

from contextlib import suppress

from shf.brokers.base import Backlog, BrokerStats
from shf.brokers.errors import BrokerError
from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.consumer_api import get_ack_floor, get_consumer_name, get_pause, parse_backlog
from shf.brokers.nats.internal_streams import StreamKind
from shf.brokers.nats.record_stream import ChunkedRecordStream
from shf.brokers.nats.stream import get_stream
from shf.brokers.nats.stream_finder import StreamFinder
from shf.brokers.nats.stream_queries import count_by_subject, count_initial_backlog
from shf.config import SubscriptionConfig


async def collect_stats(
    api: JetStreamApi, finder: StreamFinder, subscription: SubscriptionConfig
) -> BrokerStats:
    backlog, oldest_timestamp, info = Backlog(0, 0), None, None
    consumer_name = get_consumer_name(subscription)
    if (stream_name := await finder.resolve_name(api, subscription)) is not None:
        info = await api.get_consumer_info(stream_name, consumer_name)
        if info is not None:
            backlog = parse_backlog(info)
        elif (stream := await get_stream(api, stream_name)) is not None and stream.config:
            backlog = Backlog(await count_initial_backlog(api, stream, subscription), 0)
        if backlog.total_count:
            oldest_timestamp = await _get_oldest_timestamp(api, subscription, stream_name, info)
        if info is not None:
            backlog += await get_replay_backlog(api, subscription)
    return BrokerStats(
        backlog,
        oldest_timestamp,
        await _count_dead_letters(api, subscription),
        source=stream_name,
        consumer_name=consumer_name,
        blocker=get_pause(info or {}),
    )


async def get_replay_backlog(api: JetStreamApi, subscription: SubscriptionConfig) -> Backlog:
    stream = ChunkedRecordStream(StreamKind.REPLAYS, subscription)
    with suppress(PermissionDeniedError):
        if info := await api.get_consumer_info(stream.name, get_consumer_name(subscription)):
            return parse_backlog(info)
    return Backlog(0, 0)


async def _get_oldest_timestamp(
    api: JetStreamApi, subscription: SubscriptionConfig, stream_name: str, consumer_info: Json | None
) -> int | None:
    """Return None if it is unknown, as for an account that may consume but not read messages by sequence."""
    if consumer_info is None and subscription.start != "all":
        return None
    sequence = get_ack_floor(consumer_info) + 1 if consumer_info else 1
    with suppress(BrokerError):
        messages = [
            await api.get_next_message(stream_name, subject, sequence) for subject in subscription.subjects
        ]
        return min((message.timestamp for message in messages if message), default=None)
    return None


async def _count_dead_letters(api: JetStreamApi, subscription: SubscriptionConfig) -> int | None:
    """Return 0 if the store does not exist, and None if it cannot be read."""
    stream = ChunkedRecordStream(StreamKind.DEAD_LETTERS, subscription)
    try:
        return sum((await count_by_subject(api, stream.name, stream.record_subject)).values())
    except BrokerError as error:
        return 0 if isinstance(error, ApiError) and error.is_not_found else None
