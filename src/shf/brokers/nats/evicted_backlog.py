"""Counts the messages that a stream's limits removed before their first delivery.

The server reports none of them. They are the sequences that the consumer has passed without a delivery.
"""

from dataclasses import dataclass

from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.stream import Stream
from shf.brokers.nats.stream_queries import count_matching, get_stream_state, reads_whole_stream
from shf.config import SubscriptionConfig


@dataclass(frozen=True, slots=True)
class Checkpoint:
    position: int
    """The stream sequence up to which every message was delivered, removed, or on another subject."""
    delivery_count: int
    ready_count: int | None = None
    """None if no process was watching."""


@dataclass(frozen=True, slots=True)
class BacklogLoss:
    count: int = 0
    max_unknown_count: int = 0
    """Further removed messages, which may have been on other subjects."""


class EvictedBacklogCounter:
    def __init__(self, subscription: SubscriptionConfig) -> None:
        self._subscription = subscription
        self._checkpoint = Checkpoint(0, 0)
        self._initial_last_sequence = 0
        self._is_filtered = True

    async def start(self, api: JetStreamApi, stream: Stream, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._initial_last_sequence = (await get_stream_state(api, stream.name)).get("last_seq", 0)
        self._is_filtered = await self._has_other_subjects(api, stream)

    async def count(
        self, api: JetStreamApi, stream: Stream, state: Json, consumer_info: Json, redelivery_count: int
    ) -> BacklogLoss:
        """Return the losses since the checkpoint, and move it. `state` must predate `consumer_info`.

        `redelivery_count` omits those of other processes, which can only make the result too low.
        """
        delivered, previous = consumer_info["delivered"], self._checkpoint
        position = max(previous.position, delivered["stream_seq"], state["first_seq"] - 1)
        first_delivery_count = delivered["consumer_seq"] - previous.delivery_count - redelivery_count
        skipped_count = position - previous.position - max(0, first_delivery_count)
        ready_count, loss = consumer_info["num_pending"], BacklogLoss()
        if skipped_count > 0:
            # The stream, or its origin, may have gained a subject.
            self._is_filtered = self._is_filtered or await self._has_other_subjects(api, stream)
            if self._is_filtered:
                missing_count = (previous.ready_count or 0) - ready_count - first_delivery_count
                loss = await self._attribute_loss(api, stream, state, skipped_count, max(0, missing_count))
            else:
                loss = BacklogLoss(await self._exclude_harmless_gaps(api, stream, skipped_count))
        if self._is_filtered and not ready_count:
            position = max(position, state["last_seq"])
        self._checkpoint = Checkpoint(position, delivered["consumer_seq"], ready_count)
        return loss

    async def _has_other_subjects(self, api: JetStreamApi, stream: Stream) -> bool:
        # A filtered mirror keeps its origin's sequences, and so has gaps.
        is_filtered_mirror = bool(
            stream.config.get("mirror", {}).keys() & {"filter_subject", "subject_transforms"}
        )
        return is_filtered_mirror or not await reads_whole_stream(api, stream, self._subscription)

    async def _exclude_harmless_gaps(self, api: JetStreamApi, stream: Stream, skipped_count: int) -> int:
        """Gaps after the stream's first message are deletions, or may be older than the consumer."""
        position = self._checkpoint.position
        if stream.can_evict_interior and position >= self._initial_last_sequence:
            return skipped_count
        first_sequence: int = (await get_stream_state(api, stream.name)).get("first_seq", 0)
        return max(0, min(skipped_count, first_sequence - 1 - position))

    async def _attribute_loss(
        self, api: JetStreamApi, stream: Stream, state: Json, skipped_count: int, missing_count: int
    ) -> BacklogLoss:
        """The subjects of removed messages are unknown. `missing_count` have left the backlog undelivered."""
        removed_count = min(skipped_count, state["first_seq"] - 1 - self._checkpoint.position)
        # Where acks remove messages, the sequences of other consumers' messages disappear too.
        if stream.deletes_acked or removed_count <= missing_count:
            return BacklogLoss(missing_count)
        matching_count = await count_matching(api, stream.name, self._subscription.subjects)
        # A stream that now has only the subscription's subjects is taken to have had no others.
        if state["messages"] and matching_count > state["last_seq"] - state["first_seq"]:
            return BacklogLoss(removed_count)
        was_idle = self._checkpoint.ready_count == 0 and not matching_count
        return BacklogLoss(missing_count, 0 if was_idle else removed_count - missing_count)
