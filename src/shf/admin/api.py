"""The JSON API's status and pause routes, and the helpers that all API routes share.

Every parameter is in the query string, because a subscription name can contain any character.
"""

import asyncio
import json
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any

import structlog
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from shf.admin.runtime import DaemonRuntime, SubscriptionRuntime
from shf.admin.stats_cache import BrokerStatsCache
from shf.admin.status import RuntimeStatus, build_status_row, get_runtime_status
from shf.config import ConfigError
from shf.core.timestamps import format_timestamp

STATUS_BATCH_SIZE = 50
"""How many statuses are built before the event loop may run deliveries again."""

log = structlog.get_logger()


def create_json_response(content: Any, status_code: int = 200) -> Response:
    """Encode `content` as ASCII: unlike UTF-8, it can represent the surrogate escapes in a subject."""
    return Response(json.dumps(content), status_code, media_type="application/json")


def get_supervisor(runtime: DaemonRuntime, request: Request) -> SubscriptionRuntime:
    """Return the supervisor that the `subscription` parameter names, or raise a 404 error."""
    name = request.query_params.get("subscription", "")
    supervisor = runtime.supervisors.get(name)
    if supervisor is None or supervisor.is_stopping:
        raise HTTPException(404, f"this daemon runs no subscription named {name!r}")
    return supervisor


class SubscriptionApi:
    def __init__(self, runtime: DaemonRuntime, stats_cache: BrokerStatsCache) -> None:
        self._runtime = runtime
        self._stats_cache = stats_cache

    def create_routes(self) -> list[Route]:
        return [
            Route("/api/status", self._get_status),
            Route("/api/activity", self._get_activity),
            Route("/api/failures", self._list_failures),
            Route("/api/pause", self._pause_subscription, methods=["POST"]),
            Route("/api/resume", self._resume_subscription, methods=["POST"]),
        ]

    async def _get_status(self, _request: Request) -> Response:
        broker_stats = await self._stats_cache.get_stats()
        rows = [
            build_status_row(name, broker_stats.get(name), runtime_status)
            async for name, runtime_status in self._iterate_runtime_statuses()
        ]
        return create_json_response(rows)

    async def _get_activity(self, _request: Request) -> Response:
        return create_json_response({name: status async for name, status in self._iterate_runtime_statuses()})

    async def _iterate_runtime_statuses(self) -> AsyncGenerator[tuple[str, RuntimeStatus]]:
        for row_number, (name, supervisor) in enumerate(list(self._runtime.supervisors.items()), start=1):
            yield name, get_runtime_status(supervisor)
            if row_number % STATUS_BATCH_SIZE == 0:
                await asyncio.sleep(0)

    async def _list_failures(self, request: Request) -> Response:
        metrics = get_supervisor(self._runtime, request).stats.metrics
        assert metrics is not None
        return create_json_response(
            [
                asdict(failure) | {"time": format_timestamp(failure.time)}
                for failure in reversed(metrics.recent_failures)
            ]
        )

    async def _pause_subscription(self, request: Request) -> Response:
        return _set_paused(get_supervisor(self._runtime, request), is_paused=True)

    async def _resume_subscription(self, request: Request) -> Response:
        supervisor = get_supervisor(self._runtime, request)
        if supervisor.subscription.paused:
            raise HTTPException(409, "the config has paused = true: remove that setting and reload")
        return _set_paused(supervisor, is_paused=False)


def _set_paused(supervisor: SubscriptionRuntime, *, is_paused: bool) -> Response:
    try:
        supervisor.set_paused(is_paused)
    except (OSError, ConfigError) as error:
        raise HTTPException(409, f"the subscription cannot restart: {error}") from None
    log.info("paused" if is_paused else "resumed", subscription=supervisor.subscription.name)
    return create_json_response(get_runtime_status(supervisor))
