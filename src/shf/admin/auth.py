"""Access control for the admin server."""

import base64
import hmac
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shf.config import AdminConfig
from shf.core.network import is_loopback

PUBLIC_PATHS = frozenset({"/healthz", "/readyz", "/metrics"})
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class AuthMiddleware:
    """Checks the token, and blocks browser attacks: cross-site requests and, on loopback, DNS rebinding."""

    def __init__(self, app: ASGIApp, get_config: Callable[[], AdminConfig | None]) -> None:
        self._app = app
        self._get_config = get_config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        config = self._get_config()
        assert config is not None
        error_response = _check_access(config, scope["path"], Headers(scope=scope))
        await (error_response or self._app)(scope, receive, send_with_security_headers)


def _check_access(config: AdminConfig, path: str, headers: Headers) -> Response | None:
    """Return the error response if the request is denied, or None if it is allowed."""
    is_loopback_listener = is_loopback(config.listen.host)
    host, origin = headers.get("host", ""), headers.get("origin")
    if is_loopback_listener and not _is_loopback_host_header(host):
        return JSONResponse({"error": "the Host header must name localhost or a loopback address"}, 403)
    if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
        return JSONResponse({"error": "cross-origin request denied: the Origin header must match Host"}, 403)
    if path in PUBLIC_PATHS:
        return None
    if config.token is None:
        error = "on a non-loopback address, only health checks and metrics are served without admin.token"
        return None if is_loopback_listener else JSONResponse({"error": error}, 403)
    if hmac.compare_digest(_extract_token(headers), config.token.get_secret_value().encode()):
        return None
    # A challenge would make the page's request wait for a login prompt, and look like a frozen daemon.
    is_script = "x-requested-with" in headers
    challenge = {"WWW-Authenticate": 'Basic realm="shf: any user name, and admin.token as the password"'}
    return JSONResponse({"error": "admin.token is missing or wrong"}, 401, None if is_script else challenge)


def _is_loopback_host_header(host: str) -> bool:
    """Return whether `host` is loopback, on any port: a tunnel's port differs from the server's."""
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    return False


def _extract_token(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode() if scheme.lower() == "bearer" else b""
