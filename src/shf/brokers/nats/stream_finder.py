"""Finds the streams that store a subject, including mirrors, and streams with sources or a transform."""

import asyncio
import math
from itertools import batched
from time import monotonic

from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.internal_streams import INTERNAL_STREAM_PREFIXES
from shf.brokers.nats.stored_subjects import list_stored_subjects, try_get_stream
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel
from shf.core.subjects import overlaps_any

# Subscriptions that start together share one listing.
LISTING_TTL = 2.0
INFO_BATCH_SIZE = 64


class StreamFinder:
    def __init__(self) -> None:
        self._derived_subjects: dict[str, list[str]] = {}
        self._managed_names: set[str] = set()
        """Plain streams that shf created, one for each of up to thousands of subscriptions, are read once."""
        self._listed_at = -math.inf
        self._listing_lock = asyncio.Lock()

    async def resolve_name(self, api: JetStreamApi, subscription: SubscriptionConfig) -> str | None:
        """Return the configured `stream`, or else the only stream that stores any subject, or None."""
        if subscription.stream:
            return subscription.stream
        try:
            names = await self.find_names(api, subscription)
        except PermissionDeniedError as error:
            raise PermissionDeniedError(f"{error}; allow that, or name the stream with `stream`") from None
        if len(names) > 1:
            raise NonRetryableBrokerError(
                f"{subscription.subject} spans the streams {', '.join(names)}: choose one with `stream`"
            )
        return names[0] if names else None

    async def find_names(self, api: JetStreamApi, subscription: SubscriptionConfig) -> list[str]:
        """Return the streams that listen on each subject, or else those that copy or rewrite to it."""
        names = []
        for subject in subscription.subjects:
            names += await find_listening_streams(api, subject) or await self._find_derived(api, subject)
        return list(dict.fromkeys(names))

    async def list_opaque_streams(self, api: JetStreamApi) -> list[str]:
        """Return the streams that copy subjects that cannot be determined, as from another domain."""
        return [name for name, subjects in (await self._list_derived(api)).items() if ">" in subjects]

    async def _find_derived(self, api: JetStreamApi, subject: str) -> list[str]:
        return [
            name
            for name, subjects in (await self._list_derived(api)).items()
            if (await has_message(api, name, subject) if ">" in subjects else overlaps_any(subject, subjects))
        ]

    async def _list_derived(self, api: JetStreamApi) -> dict[str, list[str]]:
        """Return the stored subjects of each derived stream. The server searches only published subjects."""
        async with self._listing_lock:
            if monotonic() - self._listed_at > LISTING_TTL:
                names = await api.list_all("STREAM.NAMES", "streams")
                names = [
                    name
                    for name in names
                    if not (name.startswith(INTERNAL_STREAM_PREFIXES) or name in self._managed_names)
                ]
                subjects_by_name = {}
                for batch in batched(names, INFO_BATCH_SIZE, strict=False):
                    for stream in await gather_or_cancel(try_get_stream(api, name) for name in batch):
                        if stream is not None and stream.is_derived:
                            subjects_by_name[stream.name] = await list_stored_subjects(api, stream)
                        elif stream is not None and stream.is_managed:
                            self._managed_names.add(stream.name)
                self._derived_subjects, self._listed_at = subjects_by_name, monotonic()
            return self._derived_subjects


async def find_listening_streams(api: JetStreamApi, subject: str) -> list[str]:
    """Return the names of the streams that listen on any part of `subject`, except internal streams."""
    names = (await api.call("STREAM.NAMES", {"subject": subject})).get("streams") or []
    return [name for name in names if not name.startswith(INTERNAL_STREAM_PREFIXES)]


async def has_message(api: JetStreamApi, stream_name: str, subject: str) -> bool:
    """Return whether the stream has a message that matches `subject`. It needs no permission to read one."""
    # An offset past the end returns the total without the subjects, of which there can be millions.
    query = {"subjects_filter": subject, "offset": 2**31 - 1}
    info = await api.call_if_exists(f"STREAM.INFO.{stream_name}", query)
    return bool(info and (info.get("total") or info["state"].get("subjects")))
