"""The asyncio client of a request queue, which `shf queue` uses too. It needs no running daemon."""

import secrets
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from json import dumps
from os import PathLike
from pathlib import Path
from typing import Any

from shf.brokers import check_client_libraries, create_broker
from shf.brokers.base import SupportsRequestQueue
from shf.brokers.request_store import QueuedRequestInfo
from shf.config import ForwarderConfig, load_config
from shf.core.concurrency import AsyncResource
from shf.core.selection import MessageFilter
from shf.core.subjects import is_literal
from shf.dead_letters.service import Action, DeadLetterService
from shf.http.errors import InvalidRequestError
from shf.request_queue.allowlist import UrlAllowlist
from shf.request_queue.dead_letters import QueuedRequestRedactor
from shf.request_queue.errors import DuplicateNameError, UnreadableResponseError, UnsupportedSubscriptionError
from shf.request_queue.listings import DeadRequest, PendingRequest
from shf.request_queue.responses import StoredResponse
from shf.request_queue.schema import ORDERED_DELAY_MESSAGE, get_request_name, parse_request

RANDOM_NAME_BYTES = 6

type ConfigArgument = str | PathLike[str] | ForwarderConfig | None
type Fields = Mapping[str, str | float | Sequence[str]]
"""Headers or a form. A sequence repeats its name."""
type ProgressCallback = Callable[[int], None]
"""Called after each scanned page, with the number of requests in it."""


@dataclass(frozen=True)
class QueueSnapshot:
    """The extent of a queue at one time. It limits what `AsyncRequestQueue.clear` deletes."""

    request_count: int
    last_published_at: int
    """When the newest request was published, in Unix nanoseconds; 0 if the queue was empty."""


class AsyncRequestQueue(AsyncResource):
    """One subscription's request queue. It connects on first use. Every coroutine can raise BrokerError."""

    def __init__(self, config: ConfigArgument, subscription_name: str) -> None:
        """`config` is a file's path, or None for $CONFIG or else ./config.conf.

        Raises ConfigError, and UnsupportedSubscriptionError if the subscription is not a request queue.
        """
        if not isinstance(config, ForwarderConfig):
            config = load_config(None if config is None else Path(config))
        subscription = next((item for item in config.subscriptions if item.name == subscription_name), None)
        if subscription is None:
            raise UnsupportedSubscriptionError(f"there is no subscription named {subscription_name}")
        if subscription.requests is None:
            raise UnsupportedSubscriptionError(
                f"{subscription.name} is not a request queue: it has no requests block"
            )
        check_client_libraries(config.model_copy(update={"subscriptions": (subscription,)}))
        broker = self._broker = create_broker(subscription.broker, config)
        self._dead_letters = DeadLetterService(broker, subscription, QueuedRequestRedactor())
        assert isinstance(broker, SupportsRequestQueue)  # The config rejects `requests` for other brokers.
        self._subscription = subscription
        self._allowlist = UrlAllowlist(subscription.requests.allow_urls)
        self._store = broker.create_request_store(subscription)

    async def aclose(self) -> None:
        await self._broker.aclose()

    async def add(
        self,
        url: str,
        *,
        name: str | None = None,
        method: str | None = None,
        headers: Fields | None = None,
        form: Fields | None = None,
        json: Any = None,
        body: str | None = None,
        delay: float | timedelta | None = None,
        not_before: datetime | None = None,
    ) -> str:
        """Queue a request under `name`, or a random name, and return that name.

        It is sent after `delay`, in seconds, or from `not_before` on. Raises InvalidRequestError if a daemon
        would reject the request, and DuplicateNameError if `name` is still queued.
        """
        name = secrets.token_hex(RANDOM_NAME_BYTES) if name is None else name
        fields = {
            "name": name,
            "url": url,
            "method": method,
            "headers": headers and dict(headers),
            "form": form and dict(form),
        }
        fields |= {"json": json, "body": body, "not_before": self._format_not_before(delay, not_before)}
        try:
            payload = dumps({key: value for key, value in fields.items() if value is not None}).encode()
        except RecursionError:
            raise InvalidRequestError("json is nested too deeply") from None
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"the request cannot be written as JSON: {error}") from None
        self._allowlist.check_url(parse_request(payload).url)
        subject = self._subscription.subject
        if self._subscription.broker == "nats" and not is_literal(subject):
            raise UnsupportedSubscriptionError(
                f"the subject {subject} has a wildcard: publish the request to a subject that it matches"
            )
        if not await self._store.add(name, payload):
            raise DuplicateNameError(f"a request named {name} is already queued")
        return name

    async def list_requests(self) -> list[PendingRequest]:
        """Return the unfinished requests. `scan_requests` yields them in pages."""
        return [PendingRequest.from_info(info) async for page in self.scan_requests() for info in page]

    async def delete(self, name: str) -> int:
        """Delete the queued requests called `name`, so that none is sent again. Return their count."""
        await self.delete_requests(request_ids := await self.find_request_ids(name))
        return len(request_ids)

    async def clear(
        self, snapshot: QueueSnapshot | None = None, on_progress: ProgressCallback | None = None
    ) -> int:
        """Delete the requests that are queued now, or were at `snapshot`, and return their count."""
        snapshot = snapshot or await self.take_snapshot()
        total_count = 0
        while deleted_count := await self._delete_published_until(snapshot.last_published_at, on_progress):
            total_count += deleted_count
            if self._store.is_scan_complete:
                break
        return total_count

    async def get_response(self, name: str) -> StoredResponse | None:
        """Return the last response stored under `name`, or None. Raises UnreadableResponseError."""
        if (record := await self._store.get_response(name)) is None:
            return None
        if (response := StoredResponse.decode(record)) is None:
            raise UnreadableResponseError(
                f"the response stored for {name} has a format that this release cannot read"
            )
        return response

    async def list_dead_letters(self, *, name: str | None = None) -> list[DeadRequest]:
        """Return all dead letters, or those of the request `name`, oldest first."""
        requests: list[DeadRequest] = []
        await self._dead_letters.scan(
            MessageFilter(request_name=name), lambda views: requests.extend(map(DeadRequest.from_view, views))
        )
        return requests

    async def replay_dead_letters(self, ids: Iterable[str] | None = None, *, name: str | None = None) -> int:
        """Queue the dead letters with `ids` or `name` again, or else all of them, and return their count."""
        return await self._apply_action("replay", ids, name)

    async def delete_dead_letters(self, ids: Iterable[str] | None = None, *, name: str | None = None) -> int:
        """Permanently delete the dead letters with `ids` or `name`, and return their count."""
        if ids is None and name is None:
            raise ValueError("pass ids or name, or call clear_dead_letters")
        return await self._apply_action("delete", ids, name)

    async def clear_dead_letters(self) -> int:
        """Permanently delete all dead letters, and return their count."""
        return await self._apply_action("delete", None, None)

    # The steps of the above, for a caller that shows progress or asks for confirmation

    async def scan_requests(
        self, on_progress: ProgressCallback | None = None
    ) -> AsyncGenerator[list[QueuedRequestInfo]]:
        """Yield non-empty pages of the unfinished requests. Their payloads are not redacted."""
        async with aclosing(self._store.scan()) as pages:
            async for page in pages:
                if page:
                    yield page
                    if on_progress is not None:
                        on_progress(len(page))

    async def find_request_ids(self, name: str, on_progress: ProgressCallback | None = None) -> list[str]:
        """Return the ID of the request that was added as `name`, or else of all published with that name."""
        if request_id := await self._store.find(name):
            return [request_id]
        # Only `add` indexes a name.
        return [
            request.id
            async for page in self.scan_requests(on_progress)
            for request in page
            if get_request_name(request.payload) == name
        ]

    async def delete_requests(self, request_ids: Sequence[str]) -> None:
        """Delete `request_ids`, so that no further attempt is made, and free their names."""
        if request_ids:
            await self._store.delete(request_ids)

    async def take_snapshot(self, on_progress: ProgressCallback | None = None) -> QueueSnapshot:
        """Count the unfinished requests, for `clear`."""
        request_count = last_published_at = 0
        async for page in self.scan_requests(on_progress):
            request_count += len(page)
            last_published_at = max(last_published_at, *(request.published_at for request in page))
        return QueueSnapshot(request_count, last_published_at)

    async def _apply_action(self, action: Action, ids: Iterable[str] | None, name: str | None) -> int:
        id_tuple = (ids,) if isinstance(ids, str) else tuple(ids or ())
        if ids is not None and not id_tuple:  # A filter without IDs would match all.
            return 0
        result = await self._dead_letters.apply_action(action, MessageFilter(ids=id_tuple, request_name=name))
        return result.count

    def _format_not_before(self, delay: float | timedelta | None, not_before: datetime | None) -> str | None:
        if delay is not None:
            if not_before is not None:
                raise InvalidRequestError("only one of delay and not_before is allowed")
            try:
                not_before = datetime.now(UTC) + (
                    delay if isinstance(delay, timedelta) else timedelta(seconds=delay)
                )
            except OverflowError, ValueError:
                raise InvalidRequestError("delay must end before the year 10000") from None
        if not_before is not None and self._subscription.ordering:
            raise InvalidRequestError(ORDERED_DELAY_MESSAGE)
        return not_before.isoformat() if not_before else None

    async def _delete_published_until(self, timestamp: int, on_progress: ProgressCallback | None) -> int:
        deleted_count = 0
        async with aclosing(self.scan_requests(on_progress)) as pages:
            async for page in pages:
                if request_ids := [request.id for request in page if request.published_at <= timestamp]:
                    await self._store.delete(request_ids)
                    deleted_count += len(request_ids)
        return deleted_count
