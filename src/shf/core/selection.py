"""Selects dead letters and retries: by ID, by their fields, or by membership in an earlier scan."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from shf.core.http_status import parse_status_range
from shf.core.subjects import covers_subject

MAX_RESPONSE_STATUS = 999
"""An endpoint can respond with any three-digit status."""
SNAPSHOT_BUCKET_COUNT = 4096


class FailedMessage(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def subject(self) -> str: ...

    @property
    def status(self) -> int | None: ...

    @property
    def failed_at(self) -> int:
        """When it was dead-lettered or, for a retry, when it first failed, in Unix nanoseconds."""

    def get_request_name(self) -> str | None: ...


class MessageSnapshot:
    """The exact set of messages that one scan matched. Pass `update` to the scan as `on_page`.

    A time limit cannot replace it: a dead letter's timestamp comes from another host's clock, and is set
    before the dead letter is stored, which can be minutes later.
    """

    def __init__(self) -> None:
        # Concatenated keys take about 40 bytes per message; a set of strings takes over 120.
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def update(self, views: Iterable[FailedMessage]) -> None:
        for key in map(_encode_key, views):
            self._buckets[hash(key) % SNAPSHOT_BUCKET_COUNT] += key

    def __contains__(self, view: FailedMessage) -> bool:
        key = _encode_key(view)
        return key in self._buckets.get(hash(key) % SNAPSHOT_BUCKET_COUNT, b"")


def _encode_key(view: FailedMessage) -> bytes:
    # The timestamp is part of the key because a recreated NATS stream reuses IDs.
    # `!a` escapes line feeds, so the delimiters cannot occur inside a key.
    return f"\n{view.failed_at} {view.id!a}\n".encode()


@dataclass(frozen=True, kw_only=True)
class MessageFilter:
    """A message matches if it meets every condition that is set."""

    ids: tuple[str, ...] = ()
    statuses: frozenset[int | None] = frozenset()
    """Last HTTP statuses. None means no response."""
    since: int | None = None
    """Unix nanoseconds, inclusive, like `until`."""
    until: int | None = None
    subject: str | None = None
    """May contain the wildcards * and >."""
    request_name: str | None = None
    snapshot: MessageSnapshot | None = None
    select_all: bool = False
    """Adds no condition: it only makes the filter explicit."""

    @property
    def has_field_conditions(self) -> bool:
        conditions = self.statuses or None, self.since, self.until, self.subject, self.request_name
        return any(condition is not None for condition in conditions)

    @property
    def is_explicit(self) -> bool:
        """False for an empty filter, which matches everything although `select_all` is not set."""
        return bool(self.ids) or self.has_field_conditions or self.snapshot is not None or self.select_all

    def matches(self, view: FailedMessage) -> bool:
        """Return whether `view` meets every condition except `ids`, which a cursor may look up."""
        return (
            (not self.statuses or view.status in self.statuses)
            and (self.since is None or view.failed_at >= self.since)
            and (self.until is None or view.failed_at <= self.until)
            and (self.subject is None or covers_subject(self.subject, view.subject))
            and (self.request_name is None or self.request_name == view.get_request_name())
            and (self.snapshot is None or view in self.snapshot)
        )


def parse_statuses(texts: Iterable[str]) -> frozenset[int | None]:
    """Parse comma-separated lists of statuses (422), classes (5xx) and "none". Raises ValueError."""
    statuses: set[int | None] = set()
    for item in (item.strip().lower() for text in texts for item in text.split(",")):
        if item == "none":
            statuses.add(None)
        elif status_range := parse_status_range(item, MAX_RESPONSE_STATUS):
            statuses.update(status_range)
        else:
            raise ValueError(f"expected a status such as 422, a class such as 5xx, or none; got {item!r}")
    return frozenset(statuses)
