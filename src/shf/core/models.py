"""The shared data types: a message, the result of sending it, and a dead letter."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar

HeaderPairs = Sequence[tuple[str, str]]

MAX_STORED_RESPONSE_BYTES = 4096
"""The limit on the response body that is stored with a dead letter."""
MAX_HISTORY_ID_LENGTH = 200


@dataclass(frozen=True, slots=True)
class FailureHistory:
    """A message's failures so far, counted as attempts or not. It is stored with a waiting retry."""

    count: int
    first_failed_at: float
    """Unix seconds."""
    last_sent_at: float | None
    """When the last request that may have reached the endpoint started, in Unix seconds."""
    is_poison: bool
    """Whether it failed both before and after the endpoint accepted another message."""
    status: int | None
    reason: str
    """The last failure, such as "status 503". It contains no secret."""


@dataclass(slots=True)
class Rendering:
    """What a subscription's templates made of a message. What they do not set is empty or None."""

    target: str
    """The path and the query."""
    headers: HeaderPairs
    body: bytes | None
    ordering_key: str | None


@dataclass(slots=True, eq=False)
class Message:
    """A message from a broker. Its strings represent bytes that are not UTF-8 as surrogate escapes."""

    subject: str
    payload: bytes
    headers: HeaderPairs
    sequence: str | None
    """Its stream sequence or entry ID, where the broker has one."""
    timestamp: int | None
    """When the broker stored it, in Unix nanoseconds."""
    idempotency_key: str
    """The same across retries, restarts and replays; different for different messages."""
    attempt: int
    """The number that its next request carries: 1 plus the failures that counted as attempts."""
    failures: FailureHistory | None = field(default=None, kw_only=True)
    is_unloaded: bool = field(default=False, kw_only=True)
    """Whether `payload` and `headers` were dropped to save memory, and must be reloaded."""
    rendering: Rendering | None = field(default=None, kw_only=True)
    """Set when it is fetched, if the subscription has templates. It is never stored."""
    history_id: str | None = field(default=None, kw_only=True)
    """The value of `history.id`, set like `rendering`."""
    trace_id: str | None = field(default=None, kw_only=True)
    """That of its last attempt's span."""

    message_count: ClassVar[int] = 1
    """The number of the broker's messages that it represents: more than 1 only for a batch."""

    @property
    def display_id(self) -> str:
        """What identifies it in logs and in `shf retries`."""
        return self.sequence or self.idempotency_key

    def list_members(self) -> Sequence[Message]:
        """Return the broker's messages that it represents: itself, unless it is a batch."""
        return (self,)


class ErrorKind(Enum):
    """Why a message got no usable response.

    `label` is the `status` label of `shf_responses_total`, and must not change. `description` is for people.
    """

    DNS = "name_not_resolved", "name not resolved"
    REFUSED = "connection_refused", "connection refused"
    CONNECT = "connection_failed", "connection failed"
    TLS = "tls_failed", "tls failed"
    NO_FILE_DESCRIPTOR = "no_file_descriptor", "no file descriptor"
    CONNECTION_LOST = "connection_lost", "connection lost"
    TIMEOUT = "timeout", "timeout"
    INVALID_REQUEST = "request_not_sent", "request not sent"
    NO_TOKEN = "no_oauth2_token", "no oauth2 token"
    NOT_JSON = "not_JSON", "not JSON"
    FILTERED = "filtered", "filtered"
    UNHEALTHY_RESPONSE = "unhealthy_response", "unhealthy response"
    PARTIAL_FAILURE = "partial_failure", "some messages failed"
    REPLY_TOO_LARGE = "reply_too_large", "reply too large"
    REPLY_NOT_STORED = "reply_not_stored", "reply not stored"
    DELETED = "request_deleted", "request deleted"
    NOT_DUE = "request_not_due", "request not due"
    REQUEST_INDEX_UNAVAILABLE = "request_index_not_read", "request index not read"

    def __init__(self, label: str, description: str) -> None:
        self.label = label
        self.description = description


@dataclass(slots=True)
class Response:
    """An endpoint's response, with no secret redacted."""

    body: bytes
    """At most one byte more than the caller's limit, which shows that the body is longer."""
    headers: HeaderPairs
    """Only Content-Type and Content-Encoding, and only for a reply."""
    secrets: Sequence[str] = ()
    """The secrets of its request that are not in the config, such as an OAuth2 token."""


@dataclass(slots=True)
class DeliveryResult:
    """The result of one request: a `status`, or else an `error_kind`."""

    status: int | None
    body: bytes = b""
    """The start of the response's body, with secrets redacted. Of a healthy one, only for history."""
    retry_after: str | None = None
    error_kind: ErrorKind | None = None
    detail: str = ""
    response: Response | None = None
    """Set only if the subscription stores or publishes responses, and the body was read without error."""
    needs_token: bool = False
    """Whether the OAuth2 token was missing or rejected. The message is then resent, and no attempt counts."""

    location: str = ""
    """The Location header of an unhealthy 3xx response, as an absolute URL with secrets redacted."""
    member_results: Sequence[DeliveryResult | None] = ()
    """With `PARTIAL_FAILURE`: the failure of each message of the batch, or None if it was delivered."""
    overruled_status: int | None = None
    """The healthy status of a response that failed by its body."""
    duration: float | None = None
    """Seconds. It is measured only for history."""
    not_before: float = 0
    """With `NOT_DUE`: when the message may be sent, in Unix seconds."""

    def __str__(self) -> str:
        if self.error_kind is None:
            return f"status {self.status}" + (f" (Location: {self.location})" if self.location else "")
        return f"{self.error_kind.description}: {self.detail}" if self.detail else self.error_kind.description


type SendMessage = Callable[[Message], Awaitable[DeliveryResult]]


@dataclass(slots=True)
class DeadLetter:
    """A message that is no longer retried, and why. `message.attempt` is the number of its last attempt."""

    message: Message
    dead_lettered_at: int
    """Unix nanoseconds."""
    reason: str
    status: int | None
    response: bytes
    id: str = ""
    """Its ID in the dead-letter store; empty unless it was read from there."""
