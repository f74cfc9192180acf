"""Trims a stream that shf created: purges the old messages that every consumer has acked."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from shf.brokers.errors import BrokerError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.consumer_api import get_filter_subjects
from shf.brokers.nats.stored_subjects import list_stored_subjects
from shf.brokers.nats.stream import Stream
from shf.brokers.nats.stream_queries import count_by_subject, find_sequence_by_time
from shf.core.subjects import is_covered

MIN_TRIM_INTERVAL = 0.5
MAX_TRIM_INTERVAL = 600.0


class StreamTrimmer:
    """Shared by all subscriptions, so that only one of them trims a stream that several read."""

    def __init__(self, retention_seconds: float) -> None:
        self._retention_seconds = retention_seconds
        self._interval = min(MAX_TRIM_INTERVAL, max(MIN_TRIM_INTERVAL, retention_seconds / 10))
        self._stream_locks: dict[str, asyncio.Lock] = {}

    async def run_trim_loop(self, api: JetStreamApi, stream_name: str) -> None:
        async with self._stream_locks.setdefault(stream_name, asyncio.Lock()):
            while True:
                # A failed trim loses nothing, and the next iteration retries it.
                with suppress(BrokerError):
                    await self._trim_stream(api, stream_name)
                await asyncio.sleep(self._interval)

    async def _trim_stream(self, api: JetStreamApi, stream_name: str) -> None:
        # Read before the consumers: one whose backlog is empty afterwards has acked up to this last_seq.
        info = await api.call(f"STREAM.INFO.{stream_name}")
        state = info["state"]
        cutoff = datetime.now(UTC) - timedelta(seconds=self._retention_seconds)
        if not state["messages"] or datetime.fromisoformat(state["first_ts"]) >= cutoff:
            return
        consumers = await api.list_all(f"CONSUMER.LIST.{stream_name}", "consumers")
        if not consumers or not await _are_all_subjects_consumed(api, Stream.from_info(info), consumers):
            return
        ack_floor = min(
            consumer["ack_floor"]["stream_seq"]
            if consumer["num_pending"] or consumer["num_ack_pending"]
            else state["last_seq"]
            for consumer in consumers
        )
        first_retained = min(ack_floor + 1, await find_sequence_by_time(api, stream_name, state, cutoff))
        # No filter: on old servers, a purge by subject moves other consumers past unread messages.
        if first_retained > max(1, state["first_seq"]):
            await api.call(f"STREAM.PURGE.{stream_name}", {"seq": first_retained})


async def _are_all_subjects_consumed(api: JetStreamApi, stream: Stream, consumers: list[Json]) -> bool:
    """Return whether every stored subject matches a consumer's filter. Others were never delivered."""
    filters = {subject for consumer in consumers for subject in get_filter_subjects(consumer["config"])}
    for pattern in await list_stored_subjects(api, stream):
        if not is_covered(pattern, filters):
            subjects = await count_by_subject(api, stream.name, pattern)
            if not all(is_covered(subject, filters) for subject in subjects):
                return False
    return True
