"""Reads and counts a stream's messages without changing it.

Only a limits stream is read with a consumer. One would change what an interest stream retains, and a
work-queue stream would reject it.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta

from shf.brokers.nats.api import ApiError, ApiProvider, JetStreamApi
from shf.brokers.nats.codec import Json, StoredMessage
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.consumer_api import build_filter_config
from shf.brokers.nats.durable_consumer import DurableConsumer
from shf.brokers.nats.ephemeral_consumer import read_pages
from shf.brokers.nats.stored_subjects import list_stored_subjects
from shf.brokers.nats.stream import Stream
from shf.config import SubscriptionConfig
from shf.core.subjects import is_covered

MAX_SCAN_PAGE_SIZE = 64
# A consumer reads several times faster, but takes time to create.
MIN_CONSUMER_SCAN_LENGTH = 5000
_UNIX_EPOCH = datetime.fromtimestamp(0, UTC)


async def get_stream_state(api: JetStreamApi, stream_name: str) -> Json:
    """Return the `state` field of the stream's info, or an empty object if the stream does not exist."""
    info = await api.get_stream_info(stream_name)
    return info["state"] if info else {}


async def find_sequence_by_time(api: JetStreamApi, stream_name: str, state: Json, time: datetime) -> int:
    """Return the sequence below which every message was stored before `time`, by binary search."""
    timestamp = (time - _UNIX_EPOCH) // timedelta(microseconds=1) * 1000
    low, high = max(1, state["first_seq"]), state["last_seq"] + 1
    while low < high:
        middle = (low + high) // 2
        message = await api.get_next_message(stream_name, ">", middle)
        if message is None or message.timestamp >= timestamp:
            high = middle
        else:
            low = message.sequence + 1
    return int(low)


async def count_by_subject(api: JetStreamApi, stream_name: str, subject: str) -> dict[str, int]:
    """Return the message count of each subject that matches `subject`."""
    counts: dict[str, int] = {}
    while True:
        offset = len(counts)
        info = await api.call(f"STREAM.INFO.{stream_name}", {"subjects_filter": subject, "offset": offset})
        counts |= info["state"].get("subjects") or {}
        if len(counts) == offset or len(counts) >= info.get("total", 0):
            return counts


async def count_initial_backlog(api: JetStreamApi, stream: Stream, subscription: SubscriptionConfig) -> int:
    """Return how many messages the subscription's missing consumer would deliver once it is created.

    Unless it starts at the first message, the result is an upper bound if the stream has other subjects.
    """
    ack_floor = await DurableConsumer.from_subscription(subscription).load_position(api, stream)
    if ack_floor is None and subscription.start == "new":
        return 0
    state = (await api.call(f"STREAM.INFO.{stream.name}"))["state"]
    count: int = state["messages"]
    if not await reads_whole_stream(api, stream, subscription):
        count = await count_matching(api, stream.name, subscription.subjects)
    if ack_floor is None and isinstance(subscription.start, datetime):
        ack_floor = await find_sequence_by_time(api, stream.name, state, subscription.start) - 1
    return min(count, int(state["last_seq"]) - (ack_floor or 0))


async def count_matching(api: JetStreamApi, stream_name: str, subjects: Sequence[str]) -> int:
    return sum([sum((await count_by_subject(api, stream_name, subject)).values()) for subject in subjects])


async def reads_whole_stream(api: JetStreamApi, stream: Stream, subscription: SubscriptionConfig) -> bool:
    return all(
        is_covered(subject, subscription.subjects) for subject in await list_stored_subjects(api, stream)
    )


async def scan_backlog(
    get_api: ApiProvider, stream: Stream, subject: str, first_sequence: int
) -> AsyncGenerator[list[StoredMessage]]:
    """Like `scan_messages`, but read a long range with a consumer, where the stream and account allow one."""
    api = await get_api()
    state = await get_stream_state(api, stream.name)
    last_sequence = state.get("last_seq", 0)
    length = last_sequence - max(first_sequence, state.get("first_seq", 0))
    if stream.config.get("retention") == "limits" and length >= MIN_CONSUMER_SCAN_LENGTH:
        start = {"deliver_policy": "by_start_sequence", "opt_start_seq": first_sequence}
        pages = read_pages(get_api, stream.name, build_filter_config([subject]) | start, last_sequence)
        with suppress(ApiError, PermissionDeniedError):
            async with aclosing(pages):
                async for page in pages:
                    first_sequence = page[-1].sequence + 1
                    yield [message for message in page if message.sequence <= last_sequence]
    async for page in scan_messages(api, stream.name, subject, first_sequence, last_sequence):
        yield page


async def scan_messages(
    api: JetStreamApi, stream_name: str, subject: str, first_sequence: int, last_sequence: int | None = None
) -> AsyncGenerator[list[StoredMessage]]:
    """Yield pages of the messages that match `subject`, up to `last_sequence` or the stream's current end."""
    state = await get_stream_state(api, stream_name)
    if last_sequence is None:
        last_sequence = state.get("last_seq", 0)
    next_sequence, query_count = max(first_sequence, state.get("first_seq", 0)), 1
    while next_sequence <= last_sequence:
        sequences = range(next_sequence, next_sequence + query_count)
        messages = await api.get_next_messages(stream_name, subject, sequences)
        page = {
            message.sequence: message for message in messages if message and message.sequence <= last_sequence
        }
        if not page:
            return
        yield [page[sequence] for sequence in sorted(page)]
        # If other subjects are interleaved, adjacent queries return the same message.
        next_sequence, query_count = max(page) + 1, min(MAX_SCAN_PAGE_SIZE, 2 * len(page))
