"""Reads, replays and deletes a subscription's dead letters. A dead letter's ID is its entry ID."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from shf.brokers import record
from shf.brokers.base import DeadLetterCursor
from shf.brokers.redis.codec import encode_replay_record, parse_entry_id
from shf.brokers.redis.connection import CommandExecutor
from shf.brokers.redis.connection_manager import ConnectionManager
from shf.brokers.redis.keys import SubscriptionKeys
from shf.brokers.redis.scripts import create_script_runner
from shf.core.concurrency import gather_or_cancel
from shf.core.models import DeadLetter


class RedisDeadLetterCursor(DeadLetterCursor):
    """Pages by entry ID, so it holds no lock or other state in Redis."""

    def __init__(self, keys: SubscriptionKeys, connections: ConnectionManager, ids: Sequence[str]) -> None:
        self._keys = keys
        self._connections = connections
        self._pages = self._read_pages(ids)

    @property
    def is_ordered(self) -> bool:
        return True

    def __aiter__(self) -> AsyncIterator[list[DeadLetter]]:
        return self._pages

    async def replay(self, dead_letters: Sequence[DeadLetter]) -> None:
        scripts = await create_script_runner(self._connections, self._keys)
        records = list(map(encode_replay_record, dead_letters))
        for data in records:
            scripts.connection.server.check_value_size(data)
        await gather_or_cancel(
            scripts.run("replay", dead_letter.id, dead_letter.message.idempotency_key, data)
            for dead_letter, data in zip(dead_letters, records, strict=True)
        )

    async def delete(self, dead_letters: Sequence[DeadLetter]) -> None:
        if ids := [dead_letter.id for dead_letter in dead_letters]:
            connection = await self._connections.get_shared_connection(self._keys.source_stream)
            await connection.call("XDEL", self._keys.dead_letter_stream, *ids)

    async def aclose(self) -> None:
        await self._pages.aclose()

    async def _read_pages(self, ids: Sequence[str]) -> AsyncGenerator[list[DeadLetter]]:
        scripts = await create_script_runner(self._connections, self._keys)
        for start, end in _get_id_ranges(ids):
            while start:
                entries, end_id = await scripts.run("dead_letter_page", start, end)
                if not entries:
                    break
                page = [
                    record.decode_for_listing(fields[-1], entry_id.decode()) for entry_id, fields in entries
                ]
                end = end_id.decode()
                start = "" if page[-1].id == end else f"({page[-1].id}"
                yield page


async def count_dead_letters(connection: CommandExecutor, keys: SubscriptionKeys) -> int:
    return int(await connection.call("XLEN", keys.dead_letter_stream))


def _get_id_ranges(ids: Sequence[str]) -> list[tuple[str, str]]:
    """Return a range for each well-formed ID, in order, or the whole stream's range if `ids` is empty."""
    if not ids:
        return [("-", "")]
    entry_ids = sorted(set(filter(None, map(parse_entry_id, ids))))
    return [(str(entry_id), str(entry_id)) for entry_id in entry_ids]
