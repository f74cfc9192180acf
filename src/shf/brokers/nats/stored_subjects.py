"""Derives the subjects under which a stream stores messages, through its mirror, sources and transforms."""

import asyncio
from collections.abc import Mapping

from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.connection import RequestTimeoutError
from shf.brokers.nats.stream import Stream, get_stream
from shf.brokers.nats.subject_transform import SubjectTransform
from shf.core.concurrency import gather_or_cancel

UNKNOWN_SUBJECTS = [">"]
# A stream without a leader does not respond, and its mirror must stay readable.
UPSTREAM_TIMEOUT = 1.0
# Transforms in a cycle of sources can multiply the subjects.
MAX_SUBJECT_COUNT = 1000
_BUCKET_SUBJECT_PREFIXES = {"KV": "$KV", "OBJ": "$O"}


async def list_stored_subjects(api: JetStreamApi, stream: Stream) -> list[str]:
    """Return the subjects that a consumer's filter can match. What cannot be determined counts as `>`."""
    if not stream.config:
        return UNKNOWN_SUBJECTS
    streams = await _collect_upstreams(api, stream)
    subjects_by_name: dict[str, list[str]] = {name: [] for name in streams}
    # Streams can source each other. Each round follows one more link of every chain.
    for _ in streams:
        previous = subjects_by_name
        subjects_by_name = {name: _derive_subjects(member, previous) for name, member in streams.items()}
        if subjects_by_name == previous:
            break
    return subjects_by_name[stream.name]


async def try_get_stream(api: JetStreamApi, name: str, timeout: float | None = None) -> Stream | None:
    """Return None if the stream is missing or offline, or the account may not read its info."""
    try:
        async with asyncio.timeout(timeout):
            stream = await get_stream(api, name)
    except ApiError, RequestTimeoutError, TimeoutError:
        return None
    return stream if stream and stream.config else None


async def _collect_upstreams(api: JetStreamApi, stream: Stream) -> dict[str, Stream]:
    """Return `stream` and each readable stream of this account that it copies from, also indirectly."""
    streams: dict[str, Stream] = {}
    requested_names, new_streams = {stream.name}, [stream]
    while new_streams:
        streams |= {member.name: member for member in new_streams}
        upstreams = [*member.upstreams for member in new_streams]
        names = {upstream["name"] for upstream in upstreams if "external" not in upstream} - requested_names
        requested_names |= names
        results = await gather_or_cancel(try_get_stream(api, name, UPSTREAM_TIMEOUT) for name in names)
        new_streams = list(filter(None, results))
    return streams


def _derive_subjects(stream: Stream, subjects_by_name: Mapping[str, list[str]]) -> list[str]:
    subjects = list(stream.subjects)
    for upstream in stream.upstreams:
        transforms = upstream.get("subject_transforms") or [{"src": upstream.get("filter_subject")}]
        for transform in map(SubjectTransform.from_config, transforms):
            subjects += transform.apply(_get_upstream_subjects(upstream, subjects_by_name))
    subjects = list(dict.fromkeys(stream.transform.apply_or_keep(subjects) if stream.transform else subjects))
    return UNKNOWN_SUBJECTS if stream.upstreams and len(subjects) > MAX_SUBJECT_COUNT else subjects


def _get_upstream_subjects(upstream: Json, subjects_by_name: Mapping[str, list[str]]) -> list[str]:
    name = upstream["name"]
    if "external" not in upstream and name in subjects_by_name:
        return subjects_by_name[name]
    kind, _, bucket = name.partition("_")
    prefix = _BUCKET_SUBJECT_PREFIXES.get(kind)
    return [f"{prefix}.{bucket}.>"] if prefix and bucket else UNKNOWN_SUBJECTS
