"""The part of the broker contract that indexes a request queue and stores its responses."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

from shf.brokers.errors import BrokerError
from shf.core.models import Message


@dataclass(frozen=True, slots=True)
class QueuedRequestInfo:
    """An unfinished message of a request queue."""

    id: str
    payload: bytes
    published_at: int
    """Unix nanoseconds."""
    is_started: bool
    """Whether it has been delivered to a process: it is held, in flight, or due for a retry or a replay."""


class RequestStore(Protocol):
    """The index and the stored responses of a request queue. Its methods raise BrokerError."""

    is_scan_complete: bool
    """Whether one `scan` yields every request. If not, it can miss one that a daemon moves meanwhile."""

    async def add(self, name: str, payload: bytes) -> bool:
        """Atomically publish `payload`, or return False if a request named `name` is still queued."""

    async def find(self, name: str) -> str | None:
        """Return the ID of the queued request that was added as `name`, without a scan."""

    def scan(self) -> AsyncGenerator[list[QueuedRequestInfo]]:
        """Yield pages, possibly empty, of all requests that are neither completed nor deleted."""

    async def delete(self, ids: Sequence[str]) -> None:
        """Delete `ids` for this subscription only: free their names, and make `check_active` return False."""

    async def check_active(self, messages: Sequence[Message]) -> list[bool]:
        """Return whether each of the fetched `messages` is still to be sent."""

    async def mark_completed(self, messages: Sequence[Message]) -> Sequence[BrokerError | None]:
        """Free the names of `messages`, and return each one's error. Call it before the ack. Idempotent."""

    async def prune_index(self) -> None:
        """Delete the index entries of messages that the broker no longer has."""

    async def store_responses(self, responses: Sequence[tuple[str, bytes]]) -> Sequence[BrokerError | None]:
        """Store each response under its name for `keep-responses`, and return each one's error."""

    async def get_response(self, name: str) -> bytes | None: ...
