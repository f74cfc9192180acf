"""The JetStream request API.

Requests and responses are plain JSON, because an update replaces a whole config, and must preserve the
fields that a newer server has added.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from shf.brokers.errors import (
    BrokerError,
    ConsumerConflictError,
    MessageTooLargeError,
    NonRetryableBrokerError,
)
from shf.brokers.nats.codec import Json, StoredMessage, decode_stored_message
from shf.brokers.nats.connection import Connection, NoRespondersError, PermissionDeniedError, Request
from shf.core.encoding import decode, encode

LOCAL_API_PREFIX = "$JS.API"
_DOMAIN_PREFIX_PATTERN = re.compile(r"\$JS\.([^.]+)\.API")

ACK_PENDING_OVER_LIMIT_CODE = 10121
INACTIVE_THRESHOLD_OVER_LIMIT_CODE = 10153
MAX_BYTES_REQUIRED_CODE = 10113
# A full stream has no code of its own: it shares one with I/O errors.
STREAM_FULL_TEXT = "maximum bytes exceeded"

# Consumer, message and stream.
_NOT_FOUND_CODES = {10014, 10037, 10059}
# Two codes for a wrong last sequence, and one for a Nats-Msg-Id whose first publish is still in progress.
_CONFLICT_CODES = {10071, 10164, 10158}
_STORE_FULL_CODES = {10002, 10023}
# A stream's max_msg_size, and the 64 KiB limit of a header block.
_TOO_LARGE_CODES = {10054, 10097}
_WORK_QUEUE_OVERLAP_CODES = {10099, 10100}
# Account limits, and configs that the server always rejects.
_NON_RETRYABLE_CODES = {10026, 10027, 10039, 10047, 10052, 10074, 10093, 10101, 10113, 10120, 10122}

type ApiProvider = Callable[[], Awaitable[JetStreamApi]]
"""Returns the API of an open connection, and reconnects if necessary."""


class ApiError(BrokerError):
    """The server rejected the request with the JetStream error `code`."""

    code = 0

    @property
    def is_not_found(self) -> bool:
        return self.code in _NOT_FOUND_CODES

    @property
    def is_conflict(self) -> bool:
        """Whether a concurrent writer changed the expected revision, or is publishing the same message ID."""
        return self.code in _CONFLICT_CODES

    @property
    def is_store_full(self) -> bool:
        """Whether a publish exceeds the account's or the server's storage limit, or the stream's size."""
        return self.code in _STORE_FULL_CODES or STREAM_FULL_TEXT in str(self)


class _NonRetryableApiError(ApiError, NonRetryableBrokerError):
    pass


class _TooLargeApiError(ApiError, MessageTooLargeError):
    pass


class JetStreamApi:
    def __init__(self, connection: Connection, domain: str | None, prefix: str = LOCAL_API_PREFIX) -> None:
        self.connection = connection
        self._prefix = f"$JS.{domain}.API" if domain else prefix
        domain_match = _DOMAIN_PREFIX_PATTERN.fullmatch(self._prefix)
        self._domain = domain_match[1] if domain_match else None
        self._written_streams: set[str] = set()

    @property
    def is_local(self) -> bool:
        """Whether this is the JetStream of the connection's own account and domain."""
        return self._prefix == LOCAL_API_PREFIX

    @property
    def is_imported(self) -> bool:
        """Whether this is the JetStream of another account."""
        return not (self.is_local or self._domain)

    @property
    def scope(self) -> str:
        """A subject token that separates the core NATS traffic of processes that use different JetStreams."""
        return self._prefix.replace(".", "/") if self.is_imported else self._domain or "_"

    def get_subject(self, operation: str) -> bytes:
        return encode(f"{self._prefix}.{operation}")

    async def call(self, operation: str, body: Json | None = None) -> Json:
        payload = json.dumps(body).encode() if body else b""
        try:
            return _parse_response(await self.connection.request(self.get_subject(operation), payload))
        except NoRespondersError:
            if self.is_local:
                question = "is it enabled on this server"
            elif self._domain:
                question = f"is it enabled in the domain {self._domain}"
            else:
                question = f"does this account import {self._prefix}.{operation} (see nats.api-prefix)"
            raise BrokerError(f"JetStream does not respond: {question}?") from None

    async def call_if_exists(self, operation: str, body: Json | None = None) -> Json | None:
        """Like `call`, but return None if the stream, consumer or message does not exist."""
        try:
            return await self.call(operation, body)
        except ApiError as error:
            if error.is_not_found:
                return None
            raise

    async def call_many(self, operation: str, bodies: Sequence[Json]) -> list[Json | ApiError]:
        subject = self.get_subject(operation)
        return await self.request_many([(subject, json.dumps(body).encode(), b"") for body in bodies])

    async def request_many(self, requests: Sequence[Request]) -> list[Json | ApiError]:
        """Pipeline `requests`, and return each one's response or the error that the server reported."""
        responses: list[Json | ApiError] = []
        for data in await self.connection.request_many(requests) if requests else ():
            try:
                responses.append(_parse_response(data))
            except ApiError as error:
                responses.append(error.with_traceback(None))
        return responses

    async def list_all(self, operation: str, field: str) -> list[Any]:
        """Return the items in `field` of every page of a paged `operation`."""
        items: list[Any] = []
        while True:
            page = await self.call(operation, {"offset": len(items)})
            if page.get("missing"):
                raise BrokerError(f"part of the cluster did not respond to {operation}")
            items += page.get(field) or []
            if not page.get(field) or len(items) >= page["total"]:
                return items

    async def get_stream_info(self, stream_name: str) -> Json | None:
        return await self.call_if_exists(f"STREAM.INFO.{stream_name}")

    async def get_consumer_info(self, stream_name: str, consumer_name: str) -> Json | None:
        return await self.call_if_exists(f"CONSUMER.INFO.{stream_name}.{consumer_name}")

    async def get_message(self, stream_name: str, sequence: int) -> StoredMessage | None:
        return await self._query_message(stream_name, {"seq": sequence})

    async def get_next_message(self, stream_name: str, subject: str, sequence: int) -> StoredMessage | None:
        """Return the first message that matches `subject` at or after `sequence`."""
        return await self._query_message(stream_name, {"seq": sequence, "next_by_subj": subject})

    async def get_last_message(self, stream_name: str, subject: str) -> StoredMessage | None:
        return await self._query_message(stream_name, {"last_by_subj": subject})

    async def get_last_messages(
        self, stream_name: str, subjects: Sequence[str]
    ) -> list[StoredMessage | None]:
        """Like `get_last_message` for each of `subjects`, pipelined."""
        return await self._query_messages(stream_name, [{"last_by_subj": subject} for subject in subjects])

    async def get_next_messages(
        self, stream_name: str, subject: str, sequences: Iterable[int]
    ) -> list[StoredMessage | None]:
        """Like `get_next_message` for each of `sequences`, pipelined."""
        queries = [{"seq": sequence, "next_by_subj": subject} for sequence in sequences]
        return await self._query_messages(stream_name, queries)

    async def delete_message(self, stream_name: str, sequence: int) -> None:
        # Without no_erase, the server overwrites the message on disk before it responds.
        await self.call(f"STREAM.MSG.DELETE.{stream_name}", {"seq": sequence, "no_erase": True})

    async def publish(self, subject: str, payload: bytes, header_block: bytes = b"") -> Json:
        """Publish to a stream, and return its publish ack."""
        publish_ack = _parse_response(await self.connection.request(encode(subject), payload, header_block))
        if not publish_ack.get("seq"):
            raise _create_unconfirmed_error(subject)
        return publish_ack

    async def publish_many(self, messages: Sequence[Request]) -> list[BrokerError | None]:
        """Pipeline `messages`, and return each one's error. One that is too large fails no other."""
        errors = [
            self.connection.find_size_error(len(payload) + len(header_block))
            for _, payload, header_block in messages
        ]
        indexes = [index for index, error in enumerate(errors) if error is None]
        responses = await self.request_many([messages[index] for index in indexes])
        for index, response in zip(indexes, responses, strict=True):
            if isinstance(response, ApiError):
                errors[index] = response
            elif not response.get("seq"):
                errors[index] = _create_unconfirmed_error(decode(messages[index][0]))
        return errors

    async def try_publish(self, subject: str, payload: bytes, header_block: bytes) -> Json | None:
        """Like `publish`, but return None after a conflict over the revision or ID in `header_block`."""
        try:
            return await self.publish(subject, payload, header_block)
        except ApiError as error:
            if error.is_conflict:
                return None
            raise

    async def _is_stream_written(self, stream_name: str) -> bool:
        """Whether it has ever had a message. Check this before STREAM.MSG.GET.

        That request crashes a 2.9 server if it arrives while the stream is being created.
        """
        if stream_name not in self._written_streams:
            with suppress(PermissionDeniedError):  # Reading messages is a separate permission.
                info = await self.get_stream_info(stream_name)
                if info is None or not info["state"]["last_seq"]:
                    return False
            self._written_streams.add(stream_name)
        return True

    async def _query_message(self, stream_name: str, query: Json) -> StoredMessage | None:
        if not await self._is_stream_written(stream_name):
            return None
        response = await self.call_if_exists(f"STREAM.MSG.GET.{stream_name}", query)
        return None if response is None else decode_stored_message(response)

    async def _query_messages(self, stream_name: str, queries: Sequence[Json]) -> list[StoredMessage | None]:
        if not queries or not await self._is_stream_written(stream_name):
            return [None] * len(queries)
        messages: list[StoredMessage | None] = []
        for response in await self.call_many(f"STREAM.MSG.GET.{stream_name}", queries):
            if isinstance(response, ApiError) and not response.is_not_found:
                raise response
            messages.append(None if isinstance(response, ApiError) else decode_stored_message(response))
        return messages


def _create_unconfirmed_error(subject: str) -> BrokerError:
    return BrokerError(f"no stream confirmed the message to {subject}")


def _parse_response(data: bytes) -> Json:
    """Raise the error that `data` reports, if any."""
    try:
        response: Json = from_json(data)
        error_fields = response.get("error")
    except ValueError, AttributeError:
        raise BrokerError("a response is not a JSON object: its sender is not JetStream") from None
    if not error_fields:
        return response
    code = error_fields.get("err_code", 0)
    if code in _WORK_QUEUE_OVERLAP_CODES:
        raise ConsumerConflictError("another consumer of the work-queue stream already reads this subject")
    error_type: type[ApiError] = ApiError
    if code in _TOO_LARGE_CODES:
        error_type = _TooLargeApiError
    elif code in _NON_RETRYABLE_CODES:
        error_type = _NonRetryableApiError
    error = error_type(f"JetStream: {error_fields.get('description')}")
    error.code = code
    raise error
