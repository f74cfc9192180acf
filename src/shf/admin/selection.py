"""Parses the API parameters that select dead letters, retries and history records."""

import asyncio
import secrets
from collections.abc import Set
from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from shf.core.selection import MessageFilter, MessageSnapshot, parse_statuses
from shf.core.timestamps import parse_timestamp

PAGE_SIZE = 50
MAX_SKIP_DIGITS = 15
MAX_CONCURRENT_SCANS = 2
"""A scan holds a page of messages in memory, and shares the event loop with deliveries."""
MAX_STORED_SNAPSHOTS = 8
SNAPSHOT_TTL_SECONDS = 15 * 60
FILTER_PARAMETERS = frozenset(
    {"subscription", "id", "status", "since", "until", "subject", "name", "all", "skip"}
)
SNAPSHOT_PARAMETERS = frozenset({"subscription", "snapshot"})


class SnapshotStore:
    """Holds filters that are limited to a snapshot, between a client's count and its confirmation."""

    def __init__(self) -> None:
        self._filters: dict[tuple[str, str], MessageFilter] = {}

    def add(self, request: Request, message_filter: MessageFilter, snapshot: MessageSnapshot) -> str:
        """Store the filter, evicting the oldest if the store is full, and return its token."""
        if len(self._filters) >= MAX_STORED_SNAPSHOTS:
            del self._filters[next(iter(self._filters))]
        token = secrets.token_hex(16)
        key = request.query_params["subscription"], token
        self._filters[key] = replace(message_filter, snapshot=snapshot)
        asyncio.get_running_loop().call_later(SNAPSHOT_TTL_SECONDS, self._filters.pop, key, None)
        return token

    def take_filter(self, request: Request) -> MessageFilter:
        """Return the filter of an action: that of its `snapshot`, or else the explicit one."""
        query = request.query_params
        if "snapshot" not in query:
            return parse_explicit_filter(request)
        validate_parameters(request, SNAPSHOT_PARAMETERS)
        if (message_filter := self._filters.pop((query["subscription"], query["snapshot"]), None)) is None:
            raise HTTPException(
                409, "the snapshot has expired, was already used, or is unknown: nothing was changed"
            )
        return message_filter


def parse_skip(request: Request) -> int:
    text = request.query_params.get("skip", "0")
    if not (text.isdecimal() and len(text) <= MAX_SKIP_DIGITS):
        raise HTTPException(400, f"skip must be a non-negative integer of at most {MAX_SKIP_DIGITS} digits")
    return int(text)


def validate_parameters(request: Request, allowed_names: Set[str]) -> None:
    """Reject unknown and empty parameters: ignoring a misspelled filter would widen a deletion."""
    for name, value in request.query_params.multi_items():
        if name not in allowed_names:
            expected_names = ", ".join(sorted(allowed_names))
            raise HTTPException(400, f"unexpected parameter {name!r}: expected {expected_names}")
        if not value:
            raise HTTPException(400, f"parameter {name} must not be empty")


def parse_conditions(request: Request) -> dict[str, Any]:
    """Return the `statuses`, `since` and `until` of a filter. Raises ValueError."""
    query = request.query_params
    times = {name: parse_timestamp(query[name]) for name in ("since", "until") if name in query}
    return {"statuses": parse_statuses(query.getlist("status")), **times}


def parse_filter(request: Request) -> MessageFilter:
    validate_parameters(request, FILTER_PARAMETERS)
    query = request.query_params
    try:
        return MessageFilter(
            ids=tuple(query.getlist("id")),
            subject=query.get("subject"),
            request_name=query.get("name"),
            select_all=query.get("all") == "true",
            **parse_conditions(request),
        )
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


def parse_explicit_filter(request: Request) -> MessageFilter:
    message_filter = parse_filter(request)
    if not message_filter.is_explicit:
        raise HTTPException(400, "specify id, a filter such as status, or all=true")
    return message_filter
