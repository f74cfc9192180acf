"""Counts the messages that a stream's limits removed while they waited for a retry.

Such a message leaves its attempt record behind, since only an ack deletes one.
"""

import time
from collections.abc import Container
from itertools import batched

from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.attempt_store import AttemptRecord
from shf.brokers.nats.attempts import PIPELINE_DEPTH
from shf.brokers.nats.internal_streams import KeyValueStream, StreamKind
from shf.brokers.nats.stream_queries import count_by_subject
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel


class EvictedRetryCounter:
    def __init__(self, subscription: SubscriptionConfig) -> None:
        self._records = KeyValueStream(StreamKind.ATTEMPTS, subscription.storage_id)
        self._candidates: set[str] = set()
        # After its due time another process can have the message, unless one leader has them all.
        request_timeout = subscription.connect_timeout + subscription.timeout
        self._max_in_flight_time = 0 if subscription.ordering else subscription.lease + request_timeout
        self.record_count = 0
        """The number of records at the last `count`."""

    async def count(
        self, api: JetStreamApi, stream_name: str, first_sequence: int, ack_floor: int, owned: Container[int]
    ) -> int:
        """Delete the records of finished messages, and return how many of those were removed unacked.

        A record must be found by two calls, because its deletion follows the ack. `owned` has the sequences
        that this process may still deliver.
        """
        try:
            subjects = await count_by_subject(api, self._records.name, self._records.get_subject("live.>"))
        except ApiError as error:
            if not error.is_not_found:
                raise
            subjects = {}
        self.record_count = len(subjects)
        finished_sequences = {
            subject: sequence
            for subject in subjects
            if (sequence := int(subject.split(".")[-2])) <= max(ack_floor, first_sequence - 1)
            and sequence not in owned
        }
        confirmed, self._candidates = self._candidates & finished_sequences.keys(), set(finished_sequences)

        async def claim_loss(subject: str) -> bool:
            sequence = finished_sequences[subject]
            # A message that is still stored was acked by a process that then crashed.
            is_removed = sequence < first_sequence or not await api.get_message(stream_name, sequence)
            return await self._delete_record(api, subject) and is_removed

        lost_count = 0
        for batch in batched(confirmed, PIPELINE_DEPTH, strict=False):
            lost_count += sum(await gather_or_cancel(map(claim_loss, batch)))
        return lost_count

    async def _delete_record(self, api: JetStreamApi, subject: str) -> bool:
        """Return False if another process may have the message, or was first and so counts the loss."""
        if (record := await api.get_last_message(self._records.name, subject)) is None:
            return False
        fields = AttemptRecord.decode(subject, record.data, record.sequence)
        if fields is None or 0 <= time.time() - fields.next_attempt_at < self._max_in_flight_time:
            return False
        try:
            await api.delete_message(self._records.name, record.sequence)
        except ApiError:
            return False
        return True
