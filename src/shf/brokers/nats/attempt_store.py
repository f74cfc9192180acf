"""The stream that stores each unacked message's attempt number. docs/nats.md describes its format."""

import json
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Self

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.nats.api import ApiError, JetStreamApi
from shf.brokers.nats.codec import Json, encode_expected_revision
from shf.brokers.nats.connection import PermissionDeniedError, Request
from shf.brokers.nats.internal_streams import KeyValueStream, StreamKind
from shf.brokers.record import decode_failures, encode_failures
from shf.config import SubscriptionConfig
from shf.core.encoding import encode
from shf.core.models import FailureHistory

FORMAT = 1
MIN_RECORD_TTL = 7 * 24 * 3600
"""Seconds that a record outlives the longest retry delay."""
MAX_REQUEST_ATTEMPTS = 2
ERROR_CACHE_TTL = 30.0

type Responses = list[Json | ApiError]


@dataclass(slots=True, eq=False)
class AttemptRecord:
    key: str
    """ORIGIN.SEQUENCE.TIMESTAMP, where ORIGIN is `live` or `replay`."""
    attempt: int
    failures: FailureHistory | None
    delivery_count: int
    """The server's `num_delivered` when the record was created."""
    subject: str
    sequence: str | None
    next_attempt_at: float
    """Unix seconds."""
    revision: int = 0
    """The sequence of the last known record with this key in the attempts stream, or 0."""

    def encode(self) -> bytes:
        fields = {
            "format": FORMAT,
            "attempt": self.attempt,
            "failures": self.failures and encode_failures(self.failures),
            "deliveries": self.delivery_count,
            "subject": self.subject,
            "sequence": self.sequence,
            "next_attempt_at": self.next_attempt_at,
        }
        return json.dumps(fields).encode()

    @classmethod
    def decode(cls, key: str, data: bytes, revision: int) -> Self | None:
        """Return None if `data` is malformed or in another format: the message is deliverable without it."""
        with suppress(ValueError, KeyError, TypeError, OverflowError):
            fields = json.loads(data)
            if fields["format"] == FORMAT:
                return cls(
                    key,
                    max(1, int(fields["attempt"])),
                    decode_failures(fields["failures"]),
                    int(fields["deliveries"]),
                    str(fields["subject"]),
                    fields["sequence"],
                    float(fields["next_attempt_at"]),
                    revision,
                )
        return None


class _Operation:
    """One kind of request. After a failure, it fails without a round trip for `ERROR_CACHE_TTL` seconds."""

    def __init__(self) -> None:
        self._has_succeeded = False
        self._error_text = ""
        self._retry_at = -math.inf

    async def run[T, R](
        self, send_requests: Callable[[Sequence[T]], Awaitable[list[R]]], items: Sequence[T]
    ) -> list[R]:
        if monotonic() < self._retry_at:
            raise BrokerError(self._error_text)
        for _ in range(MAX_REQUEST_ATTEMPTS):
            try:
                # The server logs each denied request, so the first one is sent alone.
                responses = [] if self._has_succeeded else await send_requests(items[:1])
                self._has_succeeded = True
                return responses + await send_requests(items[len(responses) :])
            except BrokerConnectionError:
                raise
            except BrokerError as error:
                self._has_succeeded, self._error_text = False, str(error)
                if isinstance(error, NonRetryableBrokerError):
                    break
        self._retry_at = monotonic() + ERROR_CACHE_TTL
        raise BrokerError(self._error_text)


class AttemptStore:
    """Each method pipelines its requests and raises BrokerError. The first write creates the stream."""

    def __init__(self, subscription: SubscriptionConfig) -> None:
        max_age = MIN_RECORD_TTL + max([subscription.retry.max, *subscription.retry.schedule])
        self.stream = KeyValueStream(StreamKind.ATTEMPTS, subscription.storage_id, max_age)
        self._reads, self._writes, self._deletes = _Operation(), _Operation(), _Operation()

    async def read(self, api: JetStreamApi, keys: Sequence[str]) -> list[AttemptRecord | None]:
        messages = await self._reads.run(partial(self.stream.get_many, api), keys)
        return [
            AttemptRecord.decode(key, message.data, message.sequence) if message else None
            for key, message in zip(keys, messages, strict=True)
        ]

    async def write(
        self, api: JetStreamApi, records: Sequence[AttemptRecord], replica_count: int
    ) -> dict[AttemptRecord, BrokerError]:
        """Store `records` and set their `revision`. Return those that the server rejected."""
        errors = await self._publish(api, records, replica_count, is_conditional=True)
        conflicts = [record for record, error in errors.items() if error.is_conflict]
        if conflicts:
            replacements = []
            stored_records = await self.read(api, [record.key for record in conflicts])
            for record, stored_record in zip(conflicts, stored_records, strict=True):
                del errors[record]
                # After a lease has expired, another process may have stored a later attempt.
                if stored_record and stored_record.delivery_count > record.delivery_count:
                    record.revision = stored_record.revision
                else:
                    replacements.append(record)
            errors |= await self._publish(api, replacements, replica_count, is_conditional=False)
        return dict(errors)

    async def replace(self, api: JetStreamApi, records: Sequence[AttemptRecord]) -> list[AttemptRecord]:
        """Store and return those of `records` whose stored version still has their `revision`."""
        errors = await self._publish(api, records, 1, is_conditional=True)
        for error in errors.values():
            if not error.is_conflict:
                raise error
        return [record for record in records if record not in errors]

    async def delete(self, api: JetStreamApi, revisions: Sequence[int]) -> None:
        async def send_requests(revisions: Sequence[int]) -> Responses:
            bodies = [{"seq": revision, "no_erase": True} for revision in revisions]
            return await api.call_many(f"STREAM.MSG.DELETE.{self.stream.name}", bodies)

        if revisions:
            await self._deletes.run(send_requests, revisions)

    async def purge_live_records(self, api: JetStreamApi) -> None:
        """Delete the records of the source stream's messages, and keep those of replays."""
        try:
            info = await self.stream.get_info(api)
        except PermissionDeniedError:
            return
        if info is not None and info["state"]["messages"]:
            await api.call(f"STREAM.PURGE.{self.stream.name}", {"filter": self.stream.get_subject("live.>")})

    async def _publish(
        self, api: JetStreamApi, records: Sequence[AttemptRecord], replica_count: int, *, is_conditional: bool
    ) -> dict[AttemptRecord, ApiError]:
        def build_request(record: AttemptRecord) -> Request:
            header_block = encode_expected_revision(record.revision if is_conditional else None)
            return encode(self.stream.get_subject(record.key)), record.encode(), header_block

        async def send_requests(records: Sequence[AttemptRecord]) -> Responses:
            try:
                if not self.stream.is_ready:
                    await self.stream.ensure(api, replica_count)
                return await api.request_many([build_request(record) for record in records])
            except BrokerError:
                self.stream.is_ready = False
                raise

        errors = {}
        for record, response in zip(records, await self._writes.run(send_requests, records), strict=True):
            if isinstance(response, ApiError):
                errors[record] = response
            else:
                record.revision = response.get("seq", 0)
        return errors
