"""What a worker needs to turn a message into a result. Optional parts are None, and then cost nothing."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shf.brokers.history import HistoryStore
from shf.core.models import DeliveryResult, Message, SendMessage

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import, and with it httpx.
    from shf.http.oauth2 import TokenCache


@dataclass(frozen=True, slots=True)
class Handler:
    send: SendMessage
    """Builds and sends the message's request. Returns every failure as a result, and never raises."""
    render: Callable[[Message], DeliveryResult | None] | None = None
    """Sets its `rendering` and `history_id`, if any, or returns why it is settled without a request."""
    find_rejected: Callable[[Sequence[Message]], Awaitable[dict[Message, DeliveryResult]]] | None = None
    """Returns the fetched messages that are to be settled without a request, and so without a permit."""
    origins: Sequence[str] = ("",)
    """Each origin has its own circuit breaker."""
    get_origin: Callable[[Message], str | None] | None = None
    """Required where there are several `origins`."""
    before_dead_letter: Callable[[Message], Awaitable[None]] | None = None
    maintenance_jobs: Sequence[Callable[[], Coroutine[Any, Any, None]]] = ()
    """Each runs while the consumer is connected."""
    tokens: TokenCache | None = None
    history_store: HistoryStore | None = None
