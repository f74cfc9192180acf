"""A subscription's consumer group: its creation, its backlog and seeking.

The group's cursor is its last delivered ID, so the next message is the first entry after the cursor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from shf.brokers.base import Backlog, ConsumerInfo, Position, SeekPlan, SeekTarget
from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.redis.codec import NANOSECONDS_PER_MS, decode_entry_id, get_previous_id, parse_entry_id
from shf.brokers.redis.scripts import ScriptRunner
from shf.config import EntryId, SubscriptionConfig

MIN_ENTRY_ID = EntryId(0, 0)

type AckFloor = Sequence[bytes]
"""The ID and fingerprint of the last entry up to which all entries are acked; empty if there is none."""


@dataclass(frozen=True)
class GroupInfo:
    """The result of lua/group_info.lua."""

    cursor: bytes | None
    """None if the group does not exist."""
    entries_read: int | None
    """The number of entries ever added up to the cursor; None if it is unknown."""
    entries_added: int
    stream_length: int
    first_id: bytes | None
    last_id: bytes
    ready_redelivery_count: int
    unacked_count: int
    is_ack_floor_valid: int | None
    """Whether the ack floor belongs to this stream, and not to an earlier stream with the same key."""


class ConsumerGroup:
    def __init__(self, subscription: SubscriptionConfig, scripts: ScriptRunner) -> None:
        self._subscription = subscription
        self._scripts = scripts

    async def validate(self) -> ConsumerInfo:
        """Return what `ensure` would find, without creating anything."""
        await self._scripts.run("check_writable")
        info = await self._get_info()
        return self._build_consumer_info(await self._count_backlog(info), is_new=info.cursor is None)

    async def ensure(self, ack_floor: AckFloor | None) -> tuple[ConsumerInfo, bool]:
        """Create the group if it is missing. `ack_floor` is None on a consumer's first connect.

        Also return whether the stream was recreated since `ack_floor` was recorded.
        """
        info = await self._get_info(ack_floor or ())
        cursor, start_description = self._resolve_cursor(info, ack_floor)
        unread_count = await self._count_unread(info, cursor)
        is_new = bool(await self._scripts.run("ensure_group", str(cursor), info.entries_added - unread_count))
        consumer_info = self._build_consumer_info(
            _build_backlog(info, unread_count), is_new=is_new, start=start_description if is_new else None
        )
        return consumer_info, info.cursor is None and not info.is_ack_floor_valid

    async def get_backlog(self) -> Backlog:
        return await self._count_backlog(await self._get_info())

    async def get_oldest_timestamp(self) -> int | None:
        """Return when the oldest unfinished message was published, in Unix nanoseconds."""
        candidates = await self._scripts.run("oldest_ids")
        timestamps_ms = [int(float(candidate.partition(b"-")[0])) for candidate in candidates]
        return min(timestamps_ms) * NANOSECONDS_PER_MS if timestamps_ms else None

    async def seek(self, target: SeekTarget, approve: Callable[[SeekPlan], None]) -> None:
        info = await self._get_info()
        old_cursor, _ = self._resolve_cursor(info)
        new_cursor = _get_seek_cursor(target, info)
        retained_count, dropped_count = await self._run_seek_script(new_cursor)
        old_unread_count = await self._count_entries_after(info, old_cursor)
        new_unread_count = await self._count_entries_after(info, new_cursor)
        redelivery_count = max(0, new_unread_count - old_unread_count - retained_count) if info.cursor else 0
        skip_count = dropped_count + max(0, old_unread_count - new_unread_count)
        approve(SeekPlan(redelivery_count, skip_count))
        await self._run_seek_script(new_cursor, entries_read=info.entries_added - new_unread_count)

    async def _run_seek_script(self, cursor: EntryId, entries_read: int | None = None) -> list[int]:
        """Run lua/seek.lua, which is a dry run without `entries_read`."""
        arguments = () if entries_read is None else (entries_read,)
        counts: list[int] | None = await self._scripts.run("seek", str(cursor), *arguments)
        if counts is None:
            raise NonRetryableBrokerError(
                f"a daemon is connected to {self._subscription.name}: stop it first, "
                "or wait until its lease expires if it crashed"
            )
        return counts

    async def _get_info(self, ack_floor: AckFloor = ()) -> GroupInfo:
        return GroupInfo(*await self._scripts.run("group_info", *ack_floor))

    def _build_consumer_info(
        self, backlog: Backlog, *, is_new: bool, start: str | None = None
    ) -> ConsumerInfo:
        warnings = self._scripts.connection.server.warnings
        return ConsumerInfo(self._subscription.subject, is_new, backlog, start, warnings)

    def _resolve_cursor(self, info: GroupInfo, ack_floor: AckFloor | None = None) -> tuple[EntryId, str]:
        """Return the group's cursor, or the one that a new group would get, and a description for the log."""
        start = self._subscription.start
        if info.cursor is not None:
            return decode_entry_id(info.cursor), "the previous consumer position"
        if ack_floor is not None:
            start = decode_entry_id(ack_floor[0]) if info.is_ack_floor_valid else "all"
        if isinstance(start, EntryId):
            return start, f"after entry {start}"
        if isinstance(start, datetime):
            return get_previous_id(_get_first_id_at(start)), start.isoformat()
        if start == "new":
            return decode_entry_id(info.last_id), "the next message"
        return MIN_ENTRY_ID, "the first message"

    async def _count_backlog(self, info: GroupInfo) -> Backlog:
        cursor, _ = self._resolve_cursor(info)
        return _build_backlog(info, await self._count_unread(info, cursor))

    async def _count_unread(self, info: GroupInfo, cursor: EntryId) -> int:
        if info.entries_read is None:
            return await self._count_entries_after(info, cursor)
        return max(0, min(info.stream_length, info.entries_added - info.entries_read))

    async def _count_entries_after(self, info: GroupInfo, cursor: EntryId) -> int:
        if info.first_id is None or cursor >= decode_entry_id(info.last_id):
            return 0
        if cursor < decode_entry_id(info.first_id):
            return info.stream_length
        # Redis has no command that counts a range, so the entries are scanned.
        total_count, after_id = 0, str(cursor).encode()
        while after_id:
            entry_count, after_id = await self._scripts.run("count_entries", after_id, info.last_id)
            total_count += entry_count
        return total_count


def _build_backlog(info: GroupInfo, unread_count: int) -> Backlog:
    return Backlog(unread_count + info.ready_redelivery_count, info.unacked_count)


def _get_first_id_at(time: datetime) -> EntryId:
    return EntryId(round(time.timestamp() * 1000), 0)


def _get_seek_cursor(target: SeekTarget, info: GroupInfo) -> EntryId:
    """Return the cursor that makes `target` the next message."""
    if isinstance(target, Position):
        entry_id = parse_entry_id(target.text)
        if entry_id is None:
            raise NonRetryableBrokerError(
                f"invalid position {target.text!r}: expected a Redis entry ID, such as 1700000000000-0"
            )
    elif isinstance(target, datetime):
        entry_id = _get_first_id_at(target)
    else:
        return MIN_ENTRY_ID if target == "first" else decode_entry_id(info.last_id)
    # A cursor beyond the last ID would skip future entries.
    return min(get_previous_id(entry_id), decode_entry_id(info.last_id))
