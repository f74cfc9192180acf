"""Scans, counts, replays and deletes a subscription's dead letters."""

import bisect
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Literal, Self

from shf.brokers.base import Broker, DeadLetterCursor
from shf.config import SubscriptionConfig
from shf.core.selection import MessageFilter
from shf.dead_letters.views import DeadLetterView, RequestRedactor

MAX_SUMMARY_TEXT_LENGTH = 500
MAX_REPLACEMENT_BYTES = 64 * 2**20
MAX_BUFFERED_SUMMARY_COUNT = 1_000
"""The largest `skip` that one scan of an unordered store serves."""
MAX_BUFFERED_KEY_COUNT = 20_000
"""How many dead letters each additional scan skips, for a larger `skip`."""

type Action = Literal["replay", "delete"]
type Summary = dict[str, Any]
type PageCallback = Callable[[list[DeadLetterView]], None]
type _SortKey = tuple[int, str]


class InvalidPayloadError(ValueError):
    """A corrected payload cannot be replayed."""


@dataclass
class ScanResult:
    count: int = 0
    """The dead letters that matched, excluding those in `corrupt_count`."""
    corrupt_count: int = 0
    """The matching records that a replay skipped because they cannot be decoded."""
    missing_ids: set[str] = field(default_factory=set)
    """The filter's IDs that the store does not contain."""


@dataclass(frozen=True)
class SummaryPage:
    summaries: list[Summary]
    has_more: bool


@dataclass
class _Scan:
    """Iterates over the non-empty pages of the dead letters that match `message_filter`."""

    cursor: DeadLetterCursor
    message_filter: MessageFilter
    redactor: RequestRedactor | None
    on_progress: Callable[[int], None]

    def __post_init__(self) -> None:
        self._pages = aiter(self.cursor)
        self.missing_ids = set(self.message_filter.ids)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[DeadLetterView]:
        while True:
            views = [DeadLetterView(dead_letter, self.redactor) for dead_letter in await anext(self._pages)]
            self.missing_ids -= {view.id for view in views}
            self.on_progress(len(views))
            if matching_views := list(filter(self.message_filter.matches, views)):
                return matching_views


class DeadLetterService:
    """The operations on one subscription's dead letters. Its coroutines raise BrokerError.

    A scan covers only the dead letters that exist when it starts, so a replay never repeats a message
    that is dead-lettered again while it runs.
    """

    def __init__(
        self,
        broker: Broker,
        subscription: SubscriptionConfig,
        request_redactor: RequestRedactor,
        on_progress: Callable[[int], None] = lambda _read_count: None,
    ) -> None:
        """`on_progress` receives the number of dead letters in each page that is read, matching or not.

        `request_redactor` is required for every subscription, and applied if it is a request queue, so
        that no caller can expose credentials by omitting it.
        """
        self._broker = broker
        self._subscription = subscription
        self._redactor = None if subscription.requests is None else request_redactor
        self._on_progress = on_progress

    async def scan(
        self, message_filter: MessageFilter, on_page: PageCallback = lambda _views: None
    ) -> ScanResult:
        """Count the matching dead letters, and pass each page of them to `on_page`, in store order."""
        match_count = 0
        async with self._open_scan(message_filter) as scan:
            async for views in scan:
                on_page(views)
                match_count += len(views)
        return ScanResult(match_count, missing_ids=scan.missing_ids)

    async def find_by_id(self, dead_letter_id: str) -> DeadLetterView | None:
        async with self._open_scan(MessageFilter(ids=(dead_letter_id,))) as scan:
            async for views in scan:
                return views[0]
        return None

    async def apply_action(
        self,
        action: Action,
        message_filter: MessageFilter,
        *,
        dry_run: bool = False,
        payload: bytes | None = None,
        on_page: PageCallback = lambda _views: None,
    ) -> ScanResult:
        """Replay or delete the matching dead letters, and pass each completed page to `on_page`.

        A replay has `payload`, if given. Raises InvalidPayloadError if a request queue would reject that.
        """
        result = ScanResult()
        async with self._open_scan(message_filter) as scan:
            apply_to_page = scan.cursor.replay if action == "replay" else scan.cursor.delete
            async for views in scan:
                affected_views = [view for view in views if action == "delete" or not view.is_corrupt]
                result.corrupt_count += len(views) - len(affected_views)
                if not affected_views:
                    continue
                if payload is not None:
                    for view in affected_views:
                        self._replace_payload(view, payload)
                if not dry_run:
                    await apply_to_page([view.unredacted for view in affected_views])
                result.count += len(affected_views)
                on_page(affected_views)
        result.missing_ids = scan.missing_ids
        return result

    async def list_page(self, message_filter: MessageFilter, skip: int, limit: int) -> SummaryPage:
        """Summarize `limit` matching dead letters, oldest first, after the first `skip`.

        No payload is retained, and the memory used has a bound that does not depend on `skip`.
        """
        read_limit = limit + 1  # The extra one determines `has_more`.
        last_skipped_key: _SortKey | None = None
        while True:
            async with self._open_scan(message_filter) as scan:
                if scan.cursor.is_ordered:
                    summaries = await _read_summaries(scan, skip, read_limit)
                    break
                if skip <= MAX_BUFFERED_SUMMARY_COUNT:
                    entries = await _select_oldest(scan, last_skipped_key, skip + read_limit, _summarize)
                    summaries = [summary for _, summary in entries[skip:]]
                    break
                key_count = min(skip, MAX_BUFFERED_KEY_COUNT)
                skipped_entries = await _select_oldest(scan, last_skipped_key, key_count, lambda _view: None)
            if len(skipped_entries) < key_count:
                return SummaryPage([], has_more=False)
            last_skipped_key = skipped_entries[-1][0]
            skip -= key_count
        return SummaryPage(summaries[:limit], has_more=len(summaries) > limit)

    def _replace_payload(self, view: DeadLetterView, payload: bytes) -> None:
        message = view.unredacted.message
        # An editor may have added it, and JSON forbids it.
        if not message.payload.startswith(BOM_UTF8):
            payload = payload.removeprefix(BOM_UTF8)
        if self._redactor is not None and (problem := self._redactor.find_problem(payload)):
            raise InvalidPayloadError(f"the payload is not a valid request: {problem}")
        message.payload = payload

    @asynccontextmanager
    async def _open_scan(self, message_filter: MessageFilter) -> AsyncIterator[_Scan]:
        async with self._broker.open_dead_letters(self._subscription, message_filter.ids) as cursor:
            yield _Scan(cursor, message_filter, self._redactor, self._on_progress)


async def _read_summaries(scan: _Scan, skip: int, limit: int) -> list[Summary]:
    """Summarize `limit` dead letters after the first `skip`, in store order, and read no further."""
    summaries: list[Summary] = []
    async for views in scan:
        summaries += map(_summarize, views[skip : skip + limit - len(summaries)])
        skip = max(0, skip - len(views))
        if len(summaries) == limit:
            break
    return summaries


async def _select_oldest[T](
    scan: _Scan, after_key: _SortKey | None, limit: int, convert: Callable[[DeadLetterView], T]
) -> list[tuple[_SortKey, T]]:
    """Read the whole scan, and return its `limit` oldest dead letters after `after_key`, sorted."""
    entries: list[tuple[_SortKey, T]] = []
    async for views in scan:
        for view in views:
            # The ID breaks ties, so that every scan produces the same order.
            key = view.failed_at, view.id
            if (after_key is None or key > after_key) and (len(entries) < limit or key < entries[-1][0]):
                bisect.insort(entries, (key, convert(view)), key=itemgetter(0))
                del entries[limit:]
    return entries


def _summarize(view: DeadLetterView) -> Summary:
    return truncate_summary(view.to_summary_dict())


def truncate_summary(summary: Summary) -> Summary:
    return {
        name: value[:MAX_SUMMARY_TEXT_LENGTH] if isinstance(value, str) else value
        for name, value in summary.items()
    }
