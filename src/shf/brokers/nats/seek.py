"""Moves a subscription's consumer position."""

import re
from collections.abc import Callable
from datetime import datetime

from shf.brokers.base import Position, SeekPlan, SeekTarget
from shf.brokers.errors import NonRetryableBrokerError
from shf.brokers.nats.api import ApiProvider, JetStreamApi
from shf.brokers.nats.attempt_store import AttemptStore
from shf.brokers.nats.consumer_api import build_filter_config, get_ack_floor, parse_backlog
from shf.brokers.nats.durable_consumer import DurableConsumer
from shf.brokers.nats.ephemeral_consumer import open_ephemeral_consumer
from shf.brokers.nats.presence import has_active_consumer
from shf.brokers.nats.stream import Stream
from shf.brokers.nats.stream_queries import count_initial_backlog, find_sequence_by_time
from shf.brokers.nats.streams import StreamManager
from shf.config import SubscriptionConfig


async def seek_consumer(
    get_api: ApiProvider,
    streams: StreamManager,
    subscription: SubscriptionConfig,
    target: SeekTarget,
    approve: Callable[[SeekPlan], None],
) -> None:
    api = await get_api()
    stream = await streams.find(api, subscription)
    if stream is None:
        raise NonRetryableBrokerError(f"no stream stores {subscription.subject} yet")
    sequence = await _resolve_target(api, stream, target)
    if (retention := stream.config["retention"]) != "limits":
        raise NonRetryableBrokerError(
            f"{stream.name} has {retention} retention: its acked messages are deleted, "
            "and a seek could delete the unacked ones"
        )
    await _check_no_active_consumer(api, subscription)
    approve(await _create_plan(get_api, stream, subscription, sequence))
    # `approve` may have waited a long time for the user.
    api = await get_api()
    await _check_no_active_consumer(api, subscription)
    await AttemptStore(subscription).purge_live_records(api)
    await DurableConsumer.from_subscription(subscription).recreate_at(api, stream, sequence)


async def _check_no_active_consumer(api: JetStreamApi, subscription: SubscriptionConfig) -> None:
    if await has_active_consumer(api, subscription.storage_id):
        raise NonRetryableBrokerError(f"a daemon is connected to {subscription.name}: stop it first")


async def _resolve_target(api: JetStreamApi, stream: Stream, target: SeekTarget) -> int:
    """Return the stream sequence that `target` refers to."""
    state = (await api.call(f"STREAM.INFO.{stream.name}"))["state"]
    next_sequence: int = state["last_seq"] + 1
    if isinstance(target, datetime):
        return await find_sequence_by_time(api, stream.name, state, target)
    if not isinstance(target, Position):
        return next_sequence if target == "last" else 1
    if not re.fullmatch("[0-9]{1,20}", target.text) or not 1 <= int(target.text) <= next_sequence:
        raise NonRetryableBrokerError(
            f"a position in {stream.name} is a sequence from 1 to {next_sequence}; got {target.text!r}"
        )
    return int(target.text)


async def _create_plan(
    get_api: ApiProvider, stream: Stream, subscription: SubscriptionConfig, sequence: int
) -> SeekPlan:
    """Return exact counts, or upper bounds if `sequence` is within the range of unacked messages."""
    start_config = {"deliver_policy": "by_start_sequence", "opt_start_seq": sequence}
    config = build_filter_config(subscription.subjects) | start_config
    async with open_ephemeral_consumer(get_api, stream.name, config) as ephemeral_info:
        new_backlog_count = int(ephemeral_info["num_pending"])
    api = await get_api()
    info = await DurableConsumer.from_subscription(subscription).get_info(api, stream)
    if info is None:
        return SeekPlan(0, max(0, await count_initial_backlog(api, stream, subscription) - new_backlog_count))
    backlog = parse_backlog(info)
    if get_ack_floor(info) + 1 < sequence <= info["delivered"]["stream_seq"]:
        return SeekPlan(new_backlog_count - backlog.ready_count, backlog.unacked_count)
    difference = new_backlog_count - backlog.total_count
    return SeekPlan(max(0, difference), max(0, -difference))
