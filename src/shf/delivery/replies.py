"""Publishes each healthy response, before its message is acked."""

from functools import partial
from time import monotonic

import structlog

from shf.brokers.base import Broker
from shf.brokers.errors import BrokerError, MessageTooLargeError
from shf.brokers.retry import BROKER_RETRY_TIMEOUT, WARNING_INTERVAL, retry_broker_call
from shf.config import ReplyRoutes, SubscriptionConfig
from shf.core.logging import LogRateLimiter
from shf.core.models import DeliveryResult, ErrorKind, HeaderPairs, Message, SendMessage
from shf.core.units import format_size

TRACE_HEADERS = frozenset({"traceparent", "tracestate", "baggage"})


class ReplyPublisher:
    """A result is healthy only once its reply is stored. The wait for that occupies the request's slot."""

    def __init__(
        self,
        send: SendMessage,
        subscription: SubscriptionConfig,
        broker: Broker,
        routes: ReplyRoutes,
    ) -> None:
        self._send = send
        self._subscription = subscription
        self._broker = broker
        self._destination = get_reply_destination(subscription, routes)
        self._log = structlog.get_logger(subscription=subscription.name)
        self._log_limiter = LogRateLimiter(1, WARNING_INTERVAL)

    async def send(self, message: Message) -> DeliveryResult:
        result = await self._send(message)
        if result.status not in self._subscription.healthy_status:
            result.response = None  # A failure can be kept for a long time.
            return result
        if (response := result.response) is None:
            detail = f"the response body was cut off, after {result}"
            return DeliveryResult(None, error_kind=ErrorKind.CONNECTION_LOST, detail=detail)
        if len(response.body) > (limit := self._subscription.max_reply_bytes):
            detail = f"{result} came with more than max-reply-bytes ({format_size(limit)})"
            return DeliveryResult(None, error_kind=ErrorKind.REPLY_TOO_LARGE, detail=detail)
        headers = [*self._build_headers(message, result), *response.headers]
        publish = partial(self._broker.publish, self._destination, None, headers, [response.body])
        try:
            await retry_broker_call(publish, self._log_retry, BROKER_RETRY_TIMEOUT)
        except MessageTooLargeError as error:
            return DeliveryResult(None, error_kind=ErrorKind.REPLY_TOO_LARGE, detail=str(error))
        except BrokerError as error:
            return DeliveryResult(None, error_kind=ErrorKind.REPLY_NOT_STORED, detail=str(error))
        return result

    def _build_headers(self, message: Message, result: DeliveryResult) -> HeaderPairs:
        headers = [("Idempotency-Key", message.idempotency_key), ("Shf-Status", str(result.status))]
        if self._subscription.broker == "nats":
            # The stream then drops a second copy, as when a confirmation was lost.
            headers.append(("Nats-Msg-Id", f"reply-{message.idempotency_key}"))
        return headers + [(name, value) for name, value in message.headers if name.lower() in TRACE_HEADERS]

    def _log_retry(self, error: BrokerError) -> None:
        if self._log_limiter.try_acquire(None, monotonic()) is not None:
            self._log.warning("reply waits for the broker", cause=str(error))


def get_reply_destination(subscription: SubscriptionConfig, routes: ReplyRoutes) -> SubscriptionConfig:
    """Return a subscription to the replies, since that is how a broker is told where to publish."""
    update: dict[str, object] = dict.fromkeys(["stream", "exchange", "routing_key"])
    update["subjects"] = (subscription.reply_subject,)
    for reader in routes.find_consumers(subscription)[:1]:
        # Replies must go to their reader's stream, and not count as a second consumer of a work queue.
        update |= {key: getattr(reader, key) for key in ("name", "storage_name", "stream", "body_field")}
    return subscription.model_copy(update=update)
