"""The index stream of a request queue: markers of deleted and completed requests, and their watermark."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.codec import StoredMessage, parse_timestamp
from shf.brokers.nats.delivery import Delivery
from shf.brokers.nats.internal_streams import KeyValueStream, StreamKind
from shf.brokers.nats.stream_queries import count_by_subject, get_stream_state, scan_messages

DELETED_MARKER = b"deleted"
COMPLETED_MARKER = b"finished"
# The second token of every key is a stream sequence, by which the entry is pruned.
WATERMARK_KEY = "watermark.0"
MAX_LISTED_ENTRY_COUNT = 50_000


class RequestIndex(KeyValueStream):
    """The watermark is a timestamp. No later request has been deleted.

    One read of it therefore replaces a read for each request. A deletion raises it first.
    """

    def __init__(self, storage_id: str) -> None:
        super().__init__(StreamKind.REQUEST_INDEX, storage_id)
        self._created_at: int | None = None

    async def get_watermark(self, api: JetStreamApi) -> float:
        """Return infinity if there is none."""
        entry = await self.get(api, WATERMARK_KEY)
        return math.inf if entry is None else int(entry.data)

    async def raise_watermark(self, api: JetStreamApi, timestamp: int, source_name: str) -> None:
        """Make it at least `timestamp`. A missing one is created above every marker that may exist."""
        while (entry := await self.get(api, WATERMARK_KEY)) is None or int(entry.data) < timestamp:
            value = timestamp
            if entry is None and (await get_stream_state(api, self.name)).get("messages"):
                value = max(timestamp, await _get_last_timestamp(api, source_name))
            if await self.put(api, WATERMARK_KEY, b"%d" % value, entry.sequence if entry else 0):
                return

    async def check_active(self, api: JetStreamApi, deliveries: Sequence[Delivery]) -> list[bool]:
        watermark = await self.get_watermark(api)
        if self._created_at is None and watermark < math.inf:
            info = await self.get_info(api)
            self._created_at = parse_timestamp(info["created"]) if info else None
        candidates = [delivery for delivery in deliveries if self._may_have_marker(delivery, watermark)]
        markers = await self.get_many(api, [delivery.record_key for delivery in candidates])
        deleted = set()
        for delivery, marker in zip(candidates, markers, strict=True):
            if marker is not None and marker.data == DELETED_MARKER:
                deleted.add(delivery)
            elif marker is not None:  # It was redelivered after a crash or a seek.
                with suppress(ApiError):
                    await api.delete_message(self.name, marker.sequence)
        return [delivery not in deleted for delivery in deliveries]

    async def list_marked_keys(self, api: JetStreamApi) -> set[str] | None:
        """Return the keys of the source stream's requests that have a marker, or None in a long index."""
        message_count = (await get_stream_state(api, self.name)).get("messages", 0)
        if message_count > MAX_LISTED_ENTRY_COUNT:
            return None
        subjects = await count_by_subject(api, self.name, self.get_subject("live.>")) if message_count else {}
        return {subject.removeprefix(self.get_subject("")) for subject in subjects}

    async def prune(self, api: JetStreamApi, is_needed: Callable[[StoredMessage], Awaitable[bool]]) -> None:
        """Purge the entries before the first that `is_needed`, except the watermark."""
        watermark_subject = self.get_subject(WATERMARK_KEY)
        async for page in scan_messages(api, self.name, ">", 1):
            entries = [entry for entry in page if entry.subject != watermark_subject]
            obsolete_count = 0
            while obsolete_count < len(entries) and not await is_needed(entries[obsolete_count]):
                obsolete_count += 1
            if obsolete_count:
                await self._purge_before(api, entries[obsolete_count - 1].sequence + 1)
            if obsolete_count < len(entries):
                return

    async def _purge_before(self, api: JetStreamApi, sequence: int) -> None:
        watermark = await self.get(api, WATERMARK_KEY)
        if watermark is not None and watermark.sequence < sequence:
            with suppress(NonRetryableBrokerError):  # Only the purge frees a full store.
                await self.put(api, WATERMARK_KEY, watermark.data, watermark.sequence)
        await api.call(f"STREAM.PURGE.{self.name}", {"seq": sequence})

    def _may_have_marker(self, delivery: Delivery, watermark: float) -> bool:
        session = delivery.session
        # A consumer that is newer than the index replaces one that may have completed the earlier requests.
        if session.created_at > (self._created_at or 0):
            watermark = max(watermark, session.created_at)
        return (
            delivery.stream_timestamp <= watermark or delivery.delivery_count > 1 or session.origin != "live"
        )


async def _get_last_timestamp(api: JetStreamApi, stream_name: str) -> int:
    state = await get_stream_state(api, stream_name)
    return max(0, parse_timestamp(state["last_ts"])) if state else 0
