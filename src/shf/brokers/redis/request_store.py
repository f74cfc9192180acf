"""A request queue in Redis. Other groups may read its stream, so a deleted request is marked, not removed."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from itertools import compress

from shf.brokers import record
from shf.brokers.redis.codec import MessageDecoder, StreamKind
from shf.brokers.redis.connection import CommandExecutor
from shf.brokers.redis.connection_manager import ConnectionManager
from shf.brokers.redis.group import ConsumerGroup
from shf.brokers.redis.keys import RequestQueueKeys
from shf.brokers.redis.scripts import ScriptRunner, create_script_runner
from shf.brokers.request_store import QueuedRequestInfo, RequestStore
from shf.config import SubscriptionConfig
from shf.core import encoding
from shf.core.models import Message

RETRY_SCAN_PAGE_SIZE = 32


class RedisRequestStore(RequestStore):
    """A request's ID is its idempotency key, which contains its entry ID and is the same across retries."""

    is_scan_complete = False

    def __init__(self, subscription: SubscriptionConfig, connections: ConnectionManager) -> None:
        assert subscription.requests is not None
        self._subscription = subscription
        self._response_ttl_ms = round((subscription.requests.keep_responses or 0) * 1000)
        self._connections = connections
        self._keys = RequestQueueKeys(subscription)
        self._decoder = MessageDecoder(subscription)

    async def add(self, name: str, payload: bytes) -> bool:
        scripts = await self._create_script_runner()
        scripts.connection.server.check_value_size(payload)
        if not await scripts.run("group_exists"):
            # With `start = new`, a group that is created after the request would skip it.
            await ConsumerGroup(self._subscription, scripts).ensure(None)
        fields = [encoding.encode(self._subscription.body_field), payload]
        # The script builds the request ID from these two parts and the entry ID that XADD assigns.
        id_prefix, *_, checksum = self._decoder.decode_source_entry(b"0-0", fields).idempotency_key.split("-")
        return await scripts.run("request_find_or_add", name, id_prefix, checksum, *fields) is None

    async def find(self, name: str) -> str | None:
        scripts = await self._create_script_runner()
        request_id = await scripts.run("request_find_or_add", encoding.encode(name))
        return request_id.decode() if request_id else None

    async def scan(self) -> AsyncGenerator[list[QueuedRequestInfo]]:
        scripts = await self._create_script_runner()
        for stream_kind in StreamKind:
            after_id, end_id = b"0-0", b""
            while after_id:
                entries, after_id, end_id = await scripts.run(
                    "request_page", int(stream_kind), after_id, end_id
                )
                if stream_kind is StreamKind.REDELIVERY:
                    requests = _decode_records(fields[-1] for _, fields, _ in entries)
                else:
                    requests = [
                        _build_request_info(
                            self._decoder.decode_source_entry(entry_id, fields), is_started=bool(is_pending)
                        )
                        for entry_id, fields, is_pending in entries
                    ]
                yield await self._filter_deleted(requests)
        scan_cursor = b"0"
        while True:
            scan_cursor, fields = await scripts.connection.call(
                "HSCAN", self._keys.retry_records, scan_cursor, "COUNT", RETRY_SCAN_PAGE_SIZE
            )
            yield await self._filter_deleted(_decode_records(fields[1::2]))
            if scan_cursor == b"0":
                return

    async def delete(self, ids: Sequence[str]) -> None:
        scripts = await self._create_script_runner()
        await scripts.run("request_delete", *ids)

    async def check_active(self, messages: Sequence[Message]) -> list[bool]:
        return await self._check_ids_active([message.idempotency_key for message in messages])

    async def mark_completed(self, messages: Sequence[Message]) -> list[None]:
        scripts = await self._create_script_runner()
        await scripts.run("request_complete", *[message.idempotency_key for message in messages])
        return [None] * len(messages)

    async def prune_index(self) -> None:
        scripts = await self._create_script_runner()
        await scripts.run("request_prune")

    async def store_responses(self, responses: Sequence[tuple[str, bytes]]) -> list[None]:
        connection = await self._get_connection()
        await connection.call_all(
            ("SET", self._keys.get_response_key(name), response, "PX", self._response_ttl_ms)
            for name, response in responses
        )
        return [None] * len(responses)

    async def get_response(self, name: str) -> bytes | None:
        connection = await self._get_connection()
        response: bytes | None = await connection.call("GET", self._keys.get_response_key(name))
        return response

    async def _filter_deleted(self, requests: Sequence[QueuedRequestInfo]) -> list[QueuedRequestInfo]:
        """Return the `requests` that are not marked as deleted."""
        return list(compress(requests, await self._check_ids_active([request.id for request in requests])))

    async def _check_ids_active(self, request_ids: Sequence[str]) -> list[bool]:
        if not request_ids:
            return []
        connection = await self._get_connection()
        scores = await connection.call("ZMSCORE", self._keys.deleted_requests, *request_ids)
        return [score is None for score in scores]

    async def _create_script_runner(self) -> ScriptRunner:
        return await create_script_runner(self._connections, self._keys)

    async def _get_connection(self) -> CommandExecutor:
        return await self._connections.get_shared_connection(self._keys.source_stream)


def _decode_records(records: Iterable[bytes]) -> list[QueuedRequestInfo]:
    """Return the requests in the `records` of retries and replays. Skip corrupt records."""
    requests = []
    for raw_record in records:
        with suppress(record.CorruptRecordError):
            requests.append(_build_request_info(record.decode(raw_record, "").message, is_started=True))
    return requests


def _build_request_info(message: Message, *, is_started: bool) -> QueuedRequestInfo:
    return QueuedRequestInfo(message.idempotency_key, message.payload, message.timestamp or 0, is_started)
