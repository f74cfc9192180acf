"""Finds the consumers that shf created, and that neither the config nor a live process uses."""

import re
from contextlib import suppress

from shf.brokers.errors import BrokerError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.consumer_api import get_consumer_name, get_filter_subjects, parse_backlog
from shf.brokers.nats.internal_streams import INTERNAL_STREAM_PREFIXES
from shf.brokers.nats.presence import has_active_consumer
from shf.brokers.nats.streams import StreamManager
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel

_CONSUMER_NAME_PATTERN = re.compile(r"shf_[A-Za-z0-9-]*_[0-9a-f]{10}")


async def list_orphaned_consumers(api: JetStreamApi, streams: StreamManager) -> list[str]:
    subscriptions = {get_consumer_name(subscription): subscription for subscription in streams.subscriptions}
    candidates = []
    for stream_name in await api.list_all("STREAM.NAMES", "streams"):
        if stream_name.startswith(INTERNAL_STREAM_PREFIXES):
            continue
        for info in await api.list_all(f"CONSUMER.LIST.{stream_name}", "consumers"):
            if not _CONSUMER_NAME_PATTERN.fullmatch(info["name"]) or info["num_waiting"]:
                continue
            subscription = subscriptions.get(info["name"])
            if subscription is None or await _uses_other_stream(api, streams, subscription, info):
                candidates.append(info)
    # A daemon that is paused, rate limited or in an outage has no open pull request.
    are_active = await gather_or_cancel(
        has_active_consumer(api, info["name"].removeprefix("shf_")) for info in candidates
    )
    return [
        _describe_consumer(info)
        for info, is_active in zip(candidates, are_active, strict=True)
        if not is_active
    ]


def _describe_consumer(info: Json) -> str:
    backlog_count = parse_backlog(info).total_count
    return f"consumer {info['name']} on stream {info['stream_name']} (backlog {backlog_count:,})"


async def _uses_other_stream(
    api: JetStreamApi, streams: StreamManager, subscription: SubscriptionConfig, consumer_info: Json
) -> bool:
    """Return whether `subscription` no longer reads the stream of `consumer_info`; False if unknown."""
    stream_name = consumer_info["stream_name"]
    has_same_filter = get_filter_subjects(consumer_info["config"]) == list(subscription.subjects)
    if has_same_filter and subscription.stream in (None, stream_name):
        return False
    with suppress(BrokerError):
        stream = await streams.find(api, subscription)
        return stream is None or stream.name != stream_name
    return False
