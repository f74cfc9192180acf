"""The JSON API's dead-letter routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from shf.admin.api import create_json_response, get_supervisor
from shf.admin.runtime import DaemonRuntime
from shf.admin.selection import (
    MAX_CONCURRENT_SCANS,
    PAGE_SIZE,
    SnapshotStore,
    parse_explicit_filter,
    parse_filter,
    parse_skip,
    validate_parameters,
)
from shf.core.encoding import decode, escape_lines
from shf.core.models import MAX_STORED_RESPONSE_BYTES
from shf.core.selection import MessageSnapshot
from shf.core.units import format_size
from shf.dead_letters.service import MAX_REPLACEMENT_BYTES, Action, DeadLetterService, InvalidPayloadError
from shf.dead_letters.views import DeadLetterView
from shf.request_queue.dead_letters import QueuedRequestRedactor

MAX_DISPLAYED_PAYLOAD_BYTES = 256 * 1024

log = structlog.get_logger()


class DeadLetterApi:
    def __init__(self, runtime: DaemonRuntime) -> None:
        self._runtime = runtime
        self._scan_slots = asyncio.Semaphore(MAX_CONCURRENT_SCANS)
        self._snapshots = SnapshotStore()

    def create_routes(self) -> list[Route]:
        return [
            Route("/api/dead", self._list_dead_letters),
            Route("/api/dead/count", self._count_dead_letters),
            Route("/api/dead/letter", self._get_dead_letter),
            Route("/api/dead/payload", self._download_payload),
            Route("/api/dead/replay-edited", self._replay_with_payload, methods=["POST"]),
            Route("/api/dead/snapshot", self._create_snapshot, methods=["POST"]),
            Route("/api/dead/replay", self._replay_dead_letters, methods=["POST"]),
            Route("/api/dead/delete", self._delete_dead_letters, methods=["POST"]),
        ]

    async def _list_dead_letters(self, request: Request) -> Response:
        skip, message_filter = parse_skip(request), parse_filter(request)
        async with self._open_service(request) as service:
            page = await service.list_page(message_filter, skip, PAGE_SIZE)
        return create_json_response({"letters": page.summaries, "more": page.has_more})

    async def _count_dead_letters(self, request: Request) -> Response:
        message_filter = parse_filter(request)
        async with self._open_service(request) as service:
            result = await service.scan(message_filter)
        return create_json_response({"count": result.count})

    async def _get_dead_letter(self, request: Request) -> Response:
        view = await self._find_dead_letter(request)
        payload = view.get_redacted_content()[1]
        text = decode(payload[:MAX_DISPLAYED_PAYLOAD_BYTES])
        escaped_text = escape_lines(text)
        # A text field would change line breaks and invalid bytes, and a request's credentials are redacted.
        is_plain_text = escape_lines(text.replace("\t", " ")) == text.replace("\t", " ")
        is_whole = len(payload) <= MAX_DISPLAYED_PAYLOAD_BYTES
        return create_json_response(
            view.to_detail_dict(MAX_DISPLAYED_PAYLOAD_BYTES)
            | {
                "payload_text": escaped_text,
                "payload_truncated": not is_whole,
                "response_text": escape_lines(decode(view.response)),
                "response_truncated": len(view.response) >= MAX_STORED_RESPONSE_BYTES,
                "editable": is_plain_text and is_whole and payload == view.unredacted.message.payload,
            }
        )

    async def _download_payload(self, request: Request) -> Response:
        payload = (await self._find_dead_letter(request)).get_redacted_content()[1]
        return Response(
            payload, headers={"Content-Disposition": "attachment"}, media_type="application/octet-stream"
        )

    async def _find_dead_letter(self, request: Request) -> DeadLetterView:
        dead_letter_id = request.query_params.get("id", "")
        async with self._open_service(request) as service:
            view = await service.find_by_id(dead_letter_id)
        if view is None:
            raise HTTPException(404, f"there is no dead letter with id {dead_letter_id!r}")
        return view

    async def _create_snapshot(self, request: Request) -> Response:
        message_filter = parse_explicit_filter(request)
        snapshot = MessageSnapshot()
        async with self._open_service(request) as service:
            result = await service.scan(message_filter, snapshot.update)
        token = self._snapshots.add(request, message_filter, snapshot)
        return create_json_response({"count": result.count, "snapshot": token})

    async def _replay_dead_letters(self, request: Request) -> Response:
        return await self._apply_action(request, "replay", "replayed")

    async def _delete_dead_letters(self, request: Request) -> Response:
        return await self._apply_action(request, "delete", "deleted")

    async def _replay_with_payload(self, request: Request) -> Response:
        validate_parameters(request, {"subscription", "id"})
        if len(request.query_params.getlist("id")) != 1:
            raise HTTPException(400, "specify exactly one id")
        try:
            return await self._apply_action(request, "replay", "replayed", await _read_body(request))
        except InvalidPayloadError as error:
            raise HTTPException(400, str(error)) from None

    async def _apply_action(
        self, request: Request, action: Action, result_field: str, payload: bytes | None = None
    ) -> Response:
        query = request.query_params
        get_supervisor(self._runtime, request)
        message_filter = self._snapshots.take_filter(request)
        async with self._open_service(request) as service:
            result = await service.apply_action(action, message_filter, payload=payload)
        log.info(f"dead letters {result_field}", subscription=query["subscription"], count=result.count)
        if result.corrupt_count:
            raise HTTPException(
                409, f"{result.count:,} replayed, and {result.corrupt_count:,} skipped as unreadable"
            )
        return create_json_response({result_field: result.count})

    @asynccontextmanager
    async def _open_service(self, request: Request) -> AsyncIterator[DeadLetterService]:
        subscription = get_supervisor(self._runtime, request).subscription
        broker = self._runtime.brokers[subscription.broker]
        async with self._scan_slots:
            yield DeadLetterService(broker, subscription, QueuedRequestRedactor())


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REPLACEMENT_BYTES:
            raise HTTPException(413, f"the payload is over {format_size(MAX_REPLACEMENT_BYTES)}")
    return body.take_bytes()
