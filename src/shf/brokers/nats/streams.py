"""Validates and creates the source stream of a subscription."""

import asyncio
import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from shf.brokers.errors import BrokerError, ConsumerConflictError, NonRetryableBrokerError
from shf.brokers.nats.account import create_stream
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import NANOSECONDS_PER_SECOND, Json
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.internal_streams import build_stream_config
from shf.brokers.nats.stored_subjects import list_stored_subjects
from shf.brokers.nats.stream import MANAGED_STREAM_MARKER, Stream, get_stream
from shf.brokers.nats.stream_finder import (
    StreamFinder,
    find_listening_streams,
    has_message,
)
from shf.config import ForwarderConfig, ReplyRoutes, SubscriptionConfig
from shf.core.subjects import WILDCARDS, covers_subject, is_covered, overlaps_any, widen_subject
from shf.core.units import format_duration


class StreamManager:
    def __init__(self, config: ForwarderConfig) -> None:
        self.finder = StreamFinder()
        self._create_config = config.nats.create_stream
        self._creation_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.reconfigure(config)

    def reconfigure(self, config: ForwarderConfig) -> None:
        self.subscriptions = [
            subscription for subscription in config.subscriptions if subscription.broker == "nats"
        ]
        self.reply_routes = ReplyRoutes(self.subscriptions)
        self._has_subject_lists = any(len(subscription.subjects) > 1 for subscription in self.subscriptions)

    async def find(self, api: JetStreamApi, subscription: SubscriptionConfig) -> Stream | None:
        """Return the validated source stream, or None if it does not exist and `ensure` can create it."""
        if len(subscription.subjects) > 1 and api.connection.client.server_version < (2, 10):
            raise NonRetryableBrokerError(
                "a list of subjects requires nats-server 2.10: upgrade it, or write one subscription for each"
            )
        name = await self.finder.resolve_name(api, subscription)
        stream = None if name is None else await get_stream(api, name)
        if stream is None:
            await self._check_can_create(api, subscription)
        else:
            await self._check_stores_subjects(api, stream, subscription)
            self._check_no_competing_subscription(stream, subscription)
        return stream

    async def ensure(self, api: JetStreamApi, subscription: SubscriptionConfig) -> Stream:
        stream = await self.find(api, subscription)
        if stream is not None and not self._needs_update(stream, subscription):
            return stream
        # Serialize the subscriptions that could resolve to the same stream.
        lock_name = subscription.stream or subscription.subjects[0].partition(".")[0]
        async with self._creation_locks["" if self._has_subject_lists else lock_name]:
            stream = await self.find(api, subscription)
            if stream is not None and not self._needs_update(stream, subscription):
                return stream
            return await self._create_or_update(api, subscription, stream)

    async def ensure_listener(
        self, api: JetStreamApi, subscription: SubscriptionConfig, subject: str
    ) -> None:
        """Like `ensure`, for a publisher: a stream that listens on `subject` may store it as another."""
        if subscription.stream or not await find_listening_streams(api, subject):
            await self.ensure(api, subscription)

    async def plan(self, api: JetStreamApi, subscription: SubscriptionConfig) -> Json:
        """Return the config that the source stream has after `ensure`. Changes nothing."""
        stream = await self.find(api, subscription)
        if stream is not None and not self._needs_update(stream, subscription):
            return {"name": stream.name} | stream.config
        return await self._build_config(api, subscription, stream)

    async def plan_listener(self, api: JetStreamApi, subscription: SubscriptionConfig, subject: str) -> Json:
        """Like `plan`, for `ensure_listener`."""
        names = [] if subscription.stream else await find_listening_streams(api, subject)
        if names and (stream := await get_stream(api, names[0])):
            return {"name": stream.name} | stream.config
        return await self.plan(api, subscription)

    async def get_replica_count(self, api: JetStreamApi, subscription: SubscriptionConfig) -> int:
        """Return the source stream's replica count, which new internal streams copy."""
        stream = await self.find(api, subscription)
        return stream.replica_count if stream else 1

    async def _check_can_create(self, api: JetStreamApi, subscription: SubscriptionConfig) -> None:
        problem = f"no stream stores {subscription.subject}"
        if subscription.stream:
            problem = f"the stream {subscription.stream} does not exist"
            with suppress(PermissionDeniedError):
                if names := await self.finder.find_names(api, subscription):
                    raise BrokerError(
                        f"{problem}, and {subscription.subject} is in {', '.join(names)}: "
                        f"write stream = {names[0]}"
                    )
        elif names := await self.finder.list_opaque_streams(api):
            raise BrokerError(
                f"no stream has a message on {subscription.subject}, but {', '.join(names)} may copy it from "
                f"elsewhere: write stream = {names[0]}, or set `stream` to a new name to create a stream"
            )
        if self._create_config is None:
            raise BrokerError(f"{problem}, and create-stream is false: create the stream")
        if any(map(_has_leading_wildcard, subscription.subjects)):
            raise NonRetryableBrokerError(
                f"{problem}, and a stream with a leading wildcard would capture the server's own messages: "
                "set `stream` to an existing stream"
            )

    async def _check_stores_subjects(
        self, api: JetStreamApi, stream: Stream, subscription: SubscriptionConfig
    ) -> None:
        can_add_subject = stream.is_managed and self._create_config is not None
        stored_subjects = await list_stored_subjects(api, stream)
        for subject in subscription.subjects:
            if overlaps_any(subject, stored_subjects):
                continue
            if stream.transform and (rewritten := stream.transform.apply([subject])):
                raise NonRetryableBrokerError(
                    f"the stream {stream.name} stores {subject} as {rewritten[0]}: "
                    f'write "{rewritten[0]}" as the subject'
                )
            if stream.upstreams and await has_message(api, stream.name, subject):
                continue  # Its origin used to store the subject.
            if not can_add_subject or _has_leading_wildcard(subject):
                subject_list = ", ".join(stored_subjects) or "nothing"
                raise NonRetryableBrokerError(
                    f"the stream {stream.name} stores {subject_list}, not {subject}"
                )

    def _check_no_competing_subscription(self, stream: Stream, subscription: SubscriptionConfig) -> None:
        for other in self.subscriptions if stream.is_work_queue else ():
            shares_stream = other.name != subscription.name and other.stream in (None, stream.name)
            if shares_stream and any(
                overlaps_any(subject, other.subjects) for subject in subscription.subjects
            ):
                raise ConsumerConflictError(
                    f"{stream.name} is a work-queue stream, which delivers a message to one consumer only, "
                    f"and the subject of the subscription {other.name} overlaps {subscription.subject}"
                )

    def _needs_update(self, stream: Stream, subscription: SubscriptionConfig) -> bool:
        if self._create_config is None or not stream.is_managed:
            return False
        lacks_subject = bool(_list_missing_subjects(stream, subscription))
        return lacks_subject or stream.should_resize(self._create_config.max_bytes)

    async def _create_or_update(
        self, api: JetStreamApi, subscription: SubscriptionConfig, stream: Stream | None
    ) -> Stream:
        config = await self._build_config(api, subscription, stream)
        if stream is None:
            return Stream.from_info(await create_stream(api, config))
        return Stream.from_info(await api.call(f"STREAM.UPDATE.{stream.name}", config))

    async def _build_config(
        self, api: JetStreamApi, subscription: SubscriptionConfig, stream: Stream | None
    ) -> Json:
        assert self._create_config is not None
        max_bytes = self._create_config.max_bytes
        subjects = stream.subjects if stream else []
        missing_subjects = _list_missing_subjects(stream, subscription) if stream else subscription.subjects
        for missing_subject in await self._add_related_subjects(api, missing_subjects):
            widened = widen_subject(missing_subject, subjects)
            subjects = [subject for subject in subjects if not covers_subject(widened, subject)] + [widened]
        if stream is None:
            name = subscription.stream or _generate_stream_name(subjects[0])
            config = build_stream_config(name, MANAGED_STREAM_MARKER, self._create_config.replicas, max_bytes)
        else:
            config = stream.config | ({"max_bytes": max_bytes} if stream.should_resize(max_bytes) else {})
        return config | {"subjects": subjects}

    async def _add_related_subjects(self, api: JetStreamApi, subjects: Sequence[str]) -> list[str]:
        """Add the other subscriptions' subjects that have no stream, and must share one with `subjects`.

        Streams may not overlap, and a subscription reads only one stream.
        """
        related_subjects = list(subjects)
        seen_subjects = set(subjects)
        for subject in related_subjects:
            widened = widen_subject(subject, related_subjects)
            for other in self.subscriptions:
                candidates = [item for item in other.subjects if not _has_leading_wildcard(item)]
                for candidate in candidates if overlaps_any(widened, candidates) else ():
                    if candidate not in seen_subjects:
                        seen_subjects.add(candidate)
                        if not await find_listening_streams(api, candidate):
                            related_subjects.append(candidate)
        return related_subjects


async def get_stream_warnings(
    api: JetStreamApi, stream: Stream, subscription: SubscriptionConfig
) -> list[str]:
    warnings = []
    stored_subjects = await list_stored_subjects(api, stream)
    for subject in subscription.subjects:
        if not is_covered(subject, stored_subjects):
            warnings.append(f"{stream.name} stores only part of {subject}: {', '.join(stored_subjects)}")
        elif stream.transform and (rewritten := stream.transform.apply([subject])):
            if not is_covered(rewritten[0], subscription.subjects):
                warnings.append(
                    f"{stream.name} stores part of {subject} as {rewritten[0]}, which is not read"
                )
        elif stream.upstreams and ">" in stored_subjects and not await has_message(api, stream.name, subject):
            warnings.append(f"{stream.name} has no message on {subject} yet: check that its origin stores it")
    max_age = stream.config.get("max_age", 0) / NANOSECONDS_PER_SECOND
    max_retry_delay = max(subscription.retry.schedule, default=subscription.retry.max)
    if subscription.strategy == "ack" and 0 < max_age <= max_retry_delay:
        warnings.append(f"{stream.name} drops messages after {format_duration(max_age)}, even before a retry")
    return warnings


def _list_missing_subjects(stream: Stream, subscription: SubscriptionConfig) -> list[str]:
    """Return the subjects that shf must add to the managed `stream`."""
    transformed_subjects = stream.transform.apply(stream.subjects) if stream.transform else []
    return [
        subject
        for subject in subscription.subjects
        if not (
            stream.upstreams
            or is_covered(subject, stream.subjects + transformed_subjects)
            or _has_leading_wildcard(subject)
        )
    ]


def _has_leading_wildcard(subject: str) -> bool:
    return subject.partition(".")[0] in WILDCARDS


def _generate_stream_name(subject: str) -> str:
    slug = re.sub(r"[^A-Za-z0-9]+", "-", subject).strip("-")[:40]
    return f"SHF_{slug}_{hashlib.sha256(subject.encode()).hexdigest()[:10]}"
