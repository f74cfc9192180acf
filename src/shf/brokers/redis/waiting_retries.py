"""Lists and settles retries: those that a process holds, those that are due, and the scheduled ones."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress

from shf.brokers import record
from shf.brokers.redis.codec import (
    Delivery,
    MessageDecoder,
    StreamKind,
    decode_entry_id,
    restore_saved_attempt,
)
from shf.brokers.redis.scripts import ScriptRunner
from shf.brokers.request_store import RequestStore
from shf.brokers.waiting_retries import RetryCursor, WaitingRetry
from shf.config import SubscriptionConfig
from shf.core.models import DeadLetter

PAGE_SIZE = 500
MAX_REMEMBERED_KEY_COUNT = 10_000


class RedisRetryCursor(RetryCursor):
    """It skips a record that cannot be decoded, which the daemon reports once that is due."""

    def __init__(
        self, subscription: SubscriptionConfig, scripts: ScriptRunner, request_store: RequestStore | None
    ) -> None:
        self._request_store = request_store
        self._scripts = scripts
        self._decoder = MessageDecoder(subscription)
        self._pages = self._read_pages()

    def __aiter__(self) -> AsyncIterator[list[WaitingRetry]]:
        return self._pages

    async def aclose(self) -> None:
        await self._pages.aclose()

    async def load_messages(self, retries: Sequence[WaitingRetry]) -> None:
        """Each retry is read with its message. Deleting a request removes only a scheduled retry."""
        if self._request_store is None:
            return
        messages = {retry: retry.message for retry in retries if retry.may_be_held and retry.message}
        are_active = await self._request_store.check_active(list(messages.values()))
        for retry, is_active in zip(messages, are_active, strict=True):
            if not is_active:
                retry.message = None

    async def run(self, retries: Sequence[WaitingRetry]) -> None:
        keys = [retry.message.idempotency_key for retry in retries if retry.message and not retry.may_be_held]
        if keys:
            await self._scripts.run("run_retries", *keys)

    async def dead_letter(self, retry: WaitingRetry, dead_letter: DeadLetter) -> bool:
        message, data = retry.message, record.encode(dead_letter)
        assert isinstance(message, Delivery)
        self._scripts.connection.server.check_value_size(data)
        if retry.may_be_held:
            return bool(
                await self._scripts.run("dead_letter_retry", data, message.entry_id, int(message.stream_kind))
            )
        return bool(await self._scripts.run("dead_letter_retry", data, message.idempotency_key))

    async def _read_pages(self) -> AsyncGenerator[list[WaitingRetry]]:
        # A message that fails again during the pass moves to a part that is read later.
        listed_keys: set[str] = set()
        for pages in self._read_held(), self._read_due(), self._read_scheduled():
            async for page in pages:
                retries = {retry.message.idempotency_key: retry for retry in page if retry.message}
                yield [retry for key, retry in retries.items() if key not in listed_keys]
                if len(listed_keys) < MAX_REMEMBERED_KEY_COUNT:
                    listed_keys.update(retries)

    async def _read_held(self) -> AsyncIterator[list[WaitingRetry]]:
        cursor = None
        while cursor != b"0":
            entries, cursor = await self._scripts.run("held_retry_page", cursor or b"0")
            page = []
            for stream_kind, entry_id, fields, saved_attempt in entries:
                with suppress(record.CorruptRecordError):
                    message = self._decoder.decode(StreamKind(stream_kind), entry_id, fields)
                    next_attempt_at = restore_saved_attempt(message, saved_attempt)
                    page.append(WaitingRetry.from_message(message, next_attempt_at, may_be_held=True))
            yield page

    async def _read_due(self) -> AsyncIterator[list[WaitingRetry]]:
        start, end_id = b"-", b""
        while start:
            entries, last_id, end_id = await self._scripts.run("due_retry_page", start, end_id)
            start = b"(" + last_id if last_id and last_id != end_id else b""
            yield [
                retry
                for entry_id, fields in entries
                if (retry := self._decode_retry(entry_id, fields[-1], decode_entry_id(entry_id).milliseconds))
            ]

    async def _read_scheduled(self) -> AsyncIterator[list[WaitingRetry]]:
        keys, last_score = await self._scripts.run("scheduled_retry_keys", "-inf")
        while keys:
            results = await self._scripts.run("scheduled_retries", *keys[:PAGE_SIZE])
            yield [
                retry
                for data, due_ms in results
                if data and due_ms and (retry := self._decode_retry(b"", data, float(due_ms)))
            ]
            del keys[: len(results)]
            if not keys:
                keys, last_score = await self._scripts.run("scheduled_retry_keys", b"(" + last_score)

    def _decode_retry(self, entry_id: bytes, data: bytes, due_ms: float) -> WaitingRetry | None:
        """`entry_id` is empty for a scheduled one. Return None for a message that has never failed."""
        with suppress(record.CorruptRecordError):
            message = self._decoder.decode_redelivery_entry(entry_id, [data])
            if message.failures or message.attempt > 1:
                return WaitingRetry.from_message(message, due_ms / 1000, may_be_held=bool(entry_id))
        return None
