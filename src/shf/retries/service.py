"""The operations on one subscription's retries, wherever they wait: in the broker or in a process."""

import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from itertools import batched, compress

from shf.brokers.base import Broker
from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.waiting_retries import RetryCursor
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel
from shf.core.selection import MessageFilter
from shf.dead_letters.service import SummaryPage, truncate_summary
from shf.dead_letters.views import RequestRedactor
from shf.retries.commands import RetryAction, create_manual_dead_letter
from shf.retries.holders import RetryHolders
from shf.retries.views import RetryView

MAX_PASS_COUNT = 3
MAX_LOADED_COUNT = 64
MAX_DISPLAYED_ID_COUNT = 20

type PageCallback = Callable[[list[RetryView]], None]


@dataclass
class RetryResult:
    count: int = 0
    missing_ids: set[str] = field(default_factory=set)
    """The filter's IDs that no retry has."""
    unsettled_ids: set[str] = field(default_factory=set)
    """Those that could not be dead-lettered, because they were in flight or no longer stored."""

    def describe_problem(self) -> str | None:
        if self.missing_ids:
            return f"no waiting retry has the ID {_format_ids(self.missing_ids)}"
        if self.unsettled_ids:
            cause = (
                "its request is in flight, the lease of a crashed process has not expired yet, "
                "the stream has removed it, or the dead-letter store refuses it"
            )
            return f"cannot dead-letter {_format_ids(self.unsettled_ids)}: {cause}"
        return None


def _format_ids(ids: set[str]) -> str:
    omitted_count = len(ids) - MAX_DISPLAYED_ID_COUNT
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(sorted(ids)[:MAX_DISPLAYED_ID_COUNT]) + suffix


class RetryService:
    """Its coroutines raise BrokerError. `on_page` receives each page of retries that is completed."""

    def __init__(
        self, broker: Broker, subscription: SubscriptionConfig, request_redactor: RequestRedactor
    ) -> None:
        self._broker = broker
        self._subscription = subscription
        self._redactor = None if subscription.requests is None else request_redactor
        self._holders = RetryHolders(broker, subscription)

    async def scan(
        self, message_filter: MessageFilter, on_page: PageCallback = lambda _: None
    ) -> RetryResult:
        result = RetryResult()
        async with aclosing(self._find_matches(message_filter, result)) as pages:
            async for _, views in pages:
                result.count += len(views)
                on_page(views)
        return result

    async def list_page(self, message_filter: MessageFilter, skip: int, limit: int) -> SummaryPage:
        """Summarize `limit` matching retries after the first `skip`, in the broker's order."""
        summaries = []
        async with aclosing(self._find_matches(message_filter, RetryResult())) as pages:
            async for _, views in pages:
                summaries += [truncate_summary(view.to_summary_dict()) for view in views[skip:]]
                skip = max(0, skip - len(views))
                if len(summaries) > limit:
                    break
        return SummaryPage(summaries[:limit], has_more=len(summaries) > limit)

    async def run(self, message_filter: MessageFilter, on_page: PageCallback = lambda _: None) -> RetryResult:
        """End the delay of the matching retries, and that of an open circuit breaker's next probe."""
        result = RetryResult()
        async with aclosing(self._find_matches(message_filter, result)) as pages:
            async for cursor, views in pages:
                # Only an ordered subscription waits for its delay in a process.
                if self._subscription.ordering:
                    await self._holders.send_command("run", [view.id for view in views])
                await cursor.run([view.unredacted for view in views])
                result.count += len(views)
                on_page(views)
        # An account without access to the heartbeats waits for the probe.
        with suppress(NonRetryableBrokerError):
            await self._holders.send_command("run", ())
        return result

    async def dead_letter(
        self, message_filter: MessageFilter, on_page: PageCallback = lambda _: None
    ) -> RetryResult:
        """Move the matching retries to the dead-letter store, which is created if necessary."""
        result = pass_result = await self._run_dead_letter_pass("dead-letter", message_filter, on_page)
        for _ in range(MAX_PASS_COUNT - 1):
            if pass_result.unsettled_ids:  # They were in flight.
                next_filter = replace(message_filter, ids=tuple(pass_result.unsettled_ids))
                pass_result = await self._run_dead_letter_pass("wait-and-dead-letter", next_filter, on_page)
                result.count += pass_result.count
        return replace(result, unsettled_ids=pass_result.unsettled_ids)

    async def _run_dead_letter_pass(
        self, action: RetryAction, message_filter: MessageFilter, on_page: PageCallback
    ) -> RetryResult:
        result = RetryResult()
        async with aclosing(self._find_matches(message_filter, result)) as pages:
            async for cursor, views in pages:
                # These go first, since they could become due while the processes respond.
                settled_ids = await _dead_letter_stored(
                    cursor, [view for view in views if not view.unredacted.may_be_held]
                )
                if due_views := [view for view in views if view.unredacted.may_be_held]:
                    response = await self._holders.send_command(action, [view.id for view in due_views])
                    unheld_views = [view for view in due_views if view.id not in response.held_ids]
                    settled_ids |= response.settled_ids | await _dead_letter_stored(cursor, unheld_views)
                result.unsettled_ids |= {view.id for view in views} - settled_ids
                if settled_views := [view for view in views if view.id in settled_ids]:
                    result.count += len(settled_views)
                    on_page(settled_views)
        return result

    async def _find_matches(
        self, message_filter: MessageFilter, result: RetryResult
    ) -> AsyncGenerator[tuple[RetryCursor, list[RetryView]]]:
        """Yield the non-empty pages of matches, and set the `missing_ids` of `result`."""
        ids = frozenset(message_filter.ids)
        result.missing_ids = set(ids)
        async with self._broker.open_retries(self._subscription) as cursor:
            async for page in cursor:
                retries = [retry for retry in page if not ids or retry.id in ids]
                if self._redactor is not None:
                    await cursor.load_messages(retries)
                    retries = [retry for retry in retries if retry.message is not None]
                result.missing_ids -= {retry.id for retry in retries}
                views = (RetryView(retry, self._redactor) for retry in retries)
                if matching_views := list(filter(message_filter.matches, views)):
                    yield cursor, matching_views


async def _dead_letter_stored(cursor: RetryCursor, views: Sequence[RetryView]) -> set[str]:
    """Return the IDs of those that became dead letters."""

    async def dead_letter_retry(view: RetryView) -> bool:
        retry = view.unredacted
        if retry.message is None:
            return False
        is_stored = await cursor.dead_letter(retry, create_manual_dead_letter(retry.message, time.time_ns()))
        if view.get_request_name() is None:
            retry.message = None  # A whole page of payloads could take hundreds of megabytes.
        return is_stored

    settled_ids: set[str] = set()
    for batch in batched(views, MAX_LOADED_COUNT, strict=False):
        await cursor.load_messages([view.unredacted for view in batch])
        results = await gather_or_cancel(map(dead_letter_retry, batch))
        settled_ids.update(view.id for view in compress(batch, results))
    return settled_ids
