"""The JSON API's routes for the messages that wait for a retry."""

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
)
from shf.core.selection import MessageSnapshot
from shf.request_queue.dead_letters import QueuedRequestRedactor
from shf.retries.service import RetryService

log = structlog.get_logger()


class RetryApi:
    def __init__(self, runtime: DaemonRuntime) -> None:
        self._runtime = runtime
        self._scan_slots = asyncio.Semaphore(MAX_CONCURRENT_SCANS)
        self._snapshots = SnapshotStore()

    def create_routes(self) -> list[Route]:
        return [
            Route("/api/retries", self._list_retries),
            Route("/api/retries/count", self._count_retries),
            Route("/api/retries/snapshot", self._create_snapshot, methods=["POST"]),
            Route("/api/retries/run", self._run_retries, methods=["POST"]),
            Route("/api/retries/dead-letter", self._dead_letter_retries, methods=["POST"]),
        ]

    async def _list_retries(self, request: Request) -> Response:
        async with self._open_service(request) as service:
            page = await service.list_page(parse_filter(request), parse_skip(request), PAGE_SIZE)
        return create_json_response({"retries": page.summaries, "more": page.has_more})

    async def _count_retries(self, request: Request) -> Response:
        async with self._open_service(request) as service:
            return create_json_response({"count": (await service.scan(parse_filter(request))).count})

    async def _create_snapshot(self, request: Request) -> Response:
        message_filter, snapshot = parse_explicit_filter(request), MessageSnapshot()
        async with self._open_service(request) as service:
            result = await service.scan(message_filter, snapshot.update)
        token = self._snapshots.add(request, message_filter, snapshot)
        return create_json_response({"count": result.count, "snapshot": token})

    async def _run_retries(self, request: Request) -> Response:
        async with self._open_service(request) as service:
            result = await service.run(self._snapshots.take_filter(request))
        log.info("retries run", subscription=request.query_params["subscription"], count=result.count)
        return create_json_response({"run": result.count})

    async def _dead_letter_retries(self, request: Request) -> Response:
        async with self._open_service(request) as service:
            result = await service.dead_letter(self._snapshots.take_filter(request))
        log.info(
            "retries dead-lettered", subscription=request.query_params["subscription"], count=result.count
        )
        if result.unsettled_ids:
            raise HTTPException(409, f"{result.count:,} dead-lettered; {result.describe_problem()}")
        return create_json_response({"dead_lettered": result.count})

    @asynccontextmanager
    async def _open_service(self, request: Request) -> AsyncIterator[RetryService]:
        subscription = get_supervisor(self._runtime, request).subscription
        async with self._scan_slots:
            yield RetryService(
                self._runtime.brokers[subscription.broker], subscription, QueuedRequestRedactor()
            )
