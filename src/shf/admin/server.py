"""Serves the health checks, the metrics, the API and the web page on the daemon's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib.resources import files

import structlog
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from shf.admin import ListenError
from shf.admin.api import SubscriptionApi, create_json_response
from shf.admin.auth import AuthMiddleware
from shf.admin.dead_letter_api import DeadLetterApi
from shf.admin.history_api import create_history_route
from shf.admin.metrics import render_metrics
from shf.admin.retry_api import RetryApi
from shf.admin.runtime import DaemonRuntime
from shf.admin.stats_cache import BrokerStatsCache
from shf.brokers.errors import BrokerError
from shf.brokers.reconnect import format_connect_error
from shf.config import Address

METRICS_MEDIA_TYPE = "text/plain; version=0.0.4"
SCRIPT_NAMES = "common", "dead-letters", "history", "message-list", "page", "retries"
STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in SCRIPT_NAMES},
}
SHUTDOWN_TIMEOUT = 1

log = structlog.get_logger()


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers, because the daemon handles the signals."""
        yield


class _FiniteStreamingResponse(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Ignore a disconnect. Listening for one imports anyio's backend: 1.5 MB, and a file descriptor."""
        await self.stream_response(send)


@asynccontextmanager
async def run_admin_server(address: Address, daemon: DaemonRuntime) -> AsyncIterator[None]:
    """Serve on `address` for the duration of the block. Raises ListenError."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise ListenError(
            f"admin.listen: cannot listen on {address}: {format_connect_error(error)}"
        ) from None
    stats_cache = BrokerStatsCache(daemon)
    config = uvicorn.Config(
        AuthMiddleware(_create_application(daemon, stats_cache), lambda: daemon.config.admin),
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
    )
    server = _Server(config)
    async with asyncio.TaskGroup() as task_group:
        task_group.create_task(server.serve([listener]), name="admin: server")
        cache_task = task_group.create_task(stats_cache.run(), name="admin: stats cache")
        log.info("admin listening", url=address.url)
        yield
        server.should_exit = True
        cache_task.cancel()


def _create_application(daemon: DaemonRuntime, stats_cache: BrokerStatsCache) -> Starlette:
    async def check_liveness(_request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def check_readiness(_request: Request) -> Response:
        if disconnected_count := sum(not supervisor.is_ready for supervisor in daemon.supervisors.values()):
            text = f"subscriptions not connected to their broker: {disconnected_count}\n"
            return PlainTextResponse(text, 503)
        return PlainTextResponse("ok\n")

    async def get_metrics(_request: Request) -> Response:
        chunks = render_metrics(
            daemon.supervisors, await stats_cache.get_stats(), has_reload_failed=daemon.has_reload_failed
        )
        return _FiniteStreamingResponse(chunks, media_type=METRICS_MEDIA_TYPE)

    routes = [
        Route("/healthz", check_liveness),
        Route("/readyz", check_readiness),
        Route("/metrics", get_metrics),
        *SubscriptionApi(daemon, stats_cache).create_routes(),
        *DeadLetterApi(daemon).create_routes(),
        *RetryApi(daemon).create_routes(),
        create_history_route(daemon),
        *(_create_static_route(path, name, media_type) for path, (name, media_type) in STATIC_FILES.items()),
    ]
    return Starlette(
        routes=routes, exception_handlers=dict.fromkeys([HTTPException, BrokerError, 500], _handle_error)
    )


def _create_static_route(path: str, name: str, media_type: str) -> Route:
    content = files("shf.admin").joinpath("static", name).read_bytes()

    async def get_file(_request: Request) -> Response:
        return Response(content, media_type=media_type)

    return Route(path, get_file)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return create_json_response({"error": error.detail}, error.status_code)
    if isinstance(error, BrokerError):
        return create_json_response({"error": str(error)}, 503)
    log.error("admin request failed", path=request.scope["path"], exc_info=error)
    return create_json_response({"error": "internal error: see the daemon's log"}, 500)
