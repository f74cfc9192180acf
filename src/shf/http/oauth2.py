"""Caches and refreshes an OAuth2 token, and adds it to requests."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from http import HTTPStatus
from time import monotonic

import structlog

from shf.config import redact_url
from shf.core.backoff import exponential_delays
from shf.core.concurrency import AsyncResource, TaskSet, wait_for_event
from shf.core.descriptors import probe_exhaustion
from shf.core.encoding import decode, encode
from shf.core.logging import LogRateLimiter
from shf.core.lru_cache import LruCache
from shf.core.models import DeliveryResult, ErrorKind
from shf.core.redaction import SecretRedactor
from shf.http.descriptors import format_exhaustion
from shf.http.request import Request, SendRequest
from shf.http.token_request import TokenError

REFRESH_LIFETIME_FRACTION = 0.75
"""The remainder of a token's lifetime is the time for retries if the token server fails."""
EXPIRY_LIFETIME_FRACTION = 0.95
MIN_TOKEN_LIFETIME = 0.5
"""Seconds from its arrival, so that a token is tried even if its fetch took its whole lifetime."""
TOKEN_POLL_INTERVAL = 0.02
INITIAL_RETRY_DELAY = 0.5
MAX_RETRY_DELAY = 15.0
ERROR_LOG_INTERVAL = 60.0
MIN_REFRESH_INTERVAL = 1.0
"""Seconds between fetches that 401s cause, for tokens that the endpoint has accepted."""
SLOW_REFRESH_INTERVAL = 10.0
"""Applies instead if a new token is unlikely to help, as when the endpoint rejects every token."""
REFRESH_WAIT_TIMEOUT = 3.0
"""Seconds for which a rejected request holds its concurrency slot to wait for the next token."""
REFRESH_POLL_INTERVAL = 0.1
MAX_REDACTED_TOKENS = 4


@dataclass(slots=True)
class Token:
    access_token: str = field(repr=False)
    requested_at: float
    refresh_at: float
    expires_at: float
    accepted_at: float | None = None
    """When the latest request that the endpoint accepted with this token started."""
    is_rejected: bool = False
    """Whether a 401 has scheduled its replacement. It stays in use until then."""
    replaced: asyncio.Event = field(default_factory=asyncio.Event)

    def is_accepted_since(self, timestamp: float) -> bool:
        return self.accepted_at is not None and self.accepted_at >= timestamp


class _RejectionAction(Enum):
    """The action that a message's latest 401 causes."""

    RESEND_WITH_CURRENT_TOKEN = auto()
    """The current token is older than the 401, so the same revocation may have covered it."""
    RESEND_WITH_NEW_TOKEN = auto()
    FAIL = auto()
    """A new token was rejected too, so the message is the cause."""


class TokenCache(AsyncResource):
    """Holds the current token and refreshes it in the background, with at most one fetch in progress."""

    def __init__(
        self,
        fetch_token: Callable[[], Awaitable[tuple[str, float]]],
        token_url: str,
        redactor: SecretRedactor,
    ) -> None:
        self._fetch_token = fetch_token
        self._redactor = redactor
        self._token: Token | None = None
        self._fetch_tasks = TaskSet(on_error=self._record_fetch_failure)
        self._is_closed = False
        self._retry_delays = exponential_delays(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY)
        self._next_fetch_time = -math.inf
        self._next_slow_refresh_time = -math.inf
        self._recent_tokens: deque[str] = deque(maxlen=MAX_REDACTED_TOKENS)
        self._log = structlog.get_logger(token_url=redact_url(token_url))
        self._log_limiter = LogRateLimiter(1, ERROR_LOG_INTERVAL)
        self.last_error = ""
        """The redacted error of the last fetch; empty if it succeeded."""

    def poll_token(self, now: float) -> float:
        """Start a fetch if one is due. Return 0 if a token is valid, else the seconds to the next poll."""
        if self._token is not None and now < self._token.refresh_at:
            return 0
        if now >= self._next_fetch_time and not self._fetch_tasks and not self._is_closed:
            self._fetch_tasks.spawn(self._refresh_token(), name="oauth2 token")
        return 0 if self.get_valid_token() else max(TOKEN_POLL_INTERVAL, self._next_fetch_time - now)

    async def aclose(self) -> None:
        """Cancel the fetch in progress, and start no other."""
        self._is_closed = True
        await self._fetch_tasks.cancel()

    def get_valid_token(self) -> Token | None:
        token = self._token
        return token if token is not None and monotonic() < token.expires_at else None

    def add_bearer_token(self, send: SendRequest) -> SendRequest:
        """Wrap `send` to add the token. Call `poll_token` before a request and after `needs_token`.

        Only a request that received a 401 waits here, for at most REFRESH_WAIT_TIMEOUT seconds.
        """
        # By idempotency key. Bounded, as a message may never return to this process.
        last_actions: LruCache[_RejectionAction] = LruCache()

        async def send_with_token(request: Request) -> DeliveryResult:
            if (token := self.get_valid_token()) is None:
                return DeliveryResult(None, error_kind=ErrorKind.NO_TOKEN, needs_token=True)
            last_action = last_actions.pop(request.message.idempotency_key, None)
            headers = [*request.headers, ("Authorization", f"Bearer {token.access_token}")]
            started_at = monotonic()
            result = await send(
                replace(request, headers=headers, secrets=(*request.secrets, *self._recent_tokens))
            )
            if result.status == HTTPStatus.UNAUTHORIZED:
                if action := await self._handle_rejection(token, last_action):
                    result.needs_token = action is not _RejectionAction.FAIL
                    last_actions.put(request.message.idempotency_key, action)
            # A 5xx may come from a gateway that never checked the token.
            elif result.status is not None and result.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                token.accepted_at = max(started_at, token.accepted_at or started_at)
            return result

        return send_with_token

    async def _handle_rejection(
        self, token: Token, last_action: _RejectionAction | None
    ) -> _RejectionAction | None:
        """Return the action for a 401 to `token`, or None to fail without having tried another token."""
        now = monotonic()
        if last_action is _RejectionAction.RESEND_WITH_NEW_TOKEN:
            return _RejectionAction.FAIL
        if last_action is _RejectionAction.FAIL:
            # With no other traffic, only this message can reveal a revocation.
            if token is self._token and not token.is_accepted_since(now - SLOW_REFRESH_INTERVAL):
                self._schedule_refresh(token, now, is_slow=True)
            return _RejectionAction.FAIL
        if token is not self._token:
            if last_action is None and self._token is not None:
                return _RejectionAction.RESEND_WITH_CURRENT_TOKEN
            return _RejectionAction.RESEND_WITH_NEW_TOKEN
        self._schedule_refresh(token, now, is_slow=token.accepted_at is None)
        if not token.is_rejected:
            return None
        await self._wait_for_replacement(token, now + REFRESH_WAIT_TIMEOUT)
        if token is self._token:
            if token.is_accepted_since(now):
                return None  # The token server is failing, but other messages still need this token.
            self._replace_token(None)
        return _RejectionAction.RESEND_WITH_NEW_TOKEN

    def _schedule_refresh(self, token: Token, now: float, *, is_slow: bool) -> None:
        if token.is_rejected or (is_slow and now < self._next_slow_refresh_time):
            return
        if is_slow:
            self._next_slow_refresh_time = now + SLOW_REFRESH_INTERVAL
        token.is_rejected = True
        token.refresh_at = min(token.refresh_at, token.requested_at + MIN_REFRESH_INTERVAL)
        self.poll_token(now)

    async def _wait_for_replacement(self, token: Token, deadline: float) -> None:
        while token is self._token and (now := monotonic()) < deadline:
            self.poll_token(now)  # With every slot waiting here, nothing else would start the fetch.
            await wait_for_event(REFRESH_POLL_INTERVAL, token.replaced)

    def _replace_token(self, token: Token | None) -> None:
        if self._token is not None:
            self._token.replaced.set()
        self._token = token

    async def _refresh_token(self) -> None:
        requested_at = monotonic()
        access_token, lifetime = await self._fetch_token()
        if self.last_error:
            self._log.info("oauth2 token fetched")
        self.last_error = ""
        self._retry_delays = exponential_delays(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY)
        expires_at = max(requested_at + lifetime * EXPIRY_LIFETIME_FRACTION, monotonic() + MIN_TOKEN_LIFETIME)
        refresh_at = requested_at + lifetime * REFRESH_LIFETIME_FRACTION
        self._replace_token(Token(access_token, requested_at, refresh_at, expires_at))
        self._recent_tokens.append(access_token)

    def _record_fetch_failure(self, error: BaseException) -> None:
        """Log `error` and back off, so that `poll_token` does not fetch in a tight loop."""
        if not isinstance(error, TokenError):  # Its message could contain a secret.
            error = TokenError(f"unexpected {type(error).__name__} in the token request")
        self.last_error = decode(self._redactor.redact(encode(str(error))))
        if error_number := probe_exhaustion():  # httpx does not pass the errno on.
            self.last_error += f"; {format_exhaustion(error_number)}"
        self._next_fetch_time = monotonic() + next(self._retry_delays)
        if self._log_limiter.try_acquire(None, monotonic()) is not None:
            effect = "the old token is used until it expires" if self.get_valid_token() else "nothing is sent"
            self._log.error("oauth2 token not fetched", cause=self.last_error, effect=effect)
