"""Translates aiormq's exceptions into those of the broker contract."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiormq import exceptions as amqp

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.reconnect import translate_connect_error
from shf.core.concurrency import preserve_cancellation


class NotFoundError(BrokerError):
    """The queue or exchange does not exist, or a message was unroutable."""


class ConfirmTimeoutError(BrokerError):
    """The queue exists, but neither confirmed nor rejected a message in time."""


class MessageRejectedError(BrokerError):
    """The queue is full, or its node is down."""


class PreconditionFailedError(BrokerError):
    """RabbitMQ rejected an argument of the request."""


class ResourceLockedError(BrokerError):
    """The queue is exclusive to another connection."""


class ChannelClosedError(BrokerError):
    """shf itself closed the channel."""

    def __init__(self, message: str = "the channel was closed") -> None:
        super().__init__(message)


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        with preserve_cancellation():
            yield
    except (amqp.AMQPError, OSError, RuntimeError, EOFError) as error:
        raise translate_error(error) from None
    except asyncio.CancelledError as error:
        # aiormq also cancels the pending calls of a connection whose heartbeat has timed out.
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        raise translate_error(error) from None


def translate_error(error: BaseException | None) -> BrokerError:
    match error:
        case amqp.PublishError():
            return NotFoundError("RabbitMQ returned the message as unroutable: no queue matches it")
        case amqp.DeliveryError():
            return MessageRejectedError("RabbitMQ rejected the message; its queue may be full")
        case amqp.ChannelNotFoundEntity():
            return NotFoundError(_format_reply_text(error))
        case amqp.ChannelLockedResource():
            return ResourceLockedError(_format_reply_text(error))
        case amqp.ChannelPreconditionFailed():
            return PreconditionFailedError(_format_reply_text(error))
        case amqp.ChannelAccessRefused():
            return NonRetryableBrokerError(_format_reply_text(error))
        case amqp.AMQPChannelError() if error.args and error.args[-1]:
            return BrokerError(_format_reply_text(error))
        case TimeoutError():
            return BrokerError("a request to RabbitMQ timed out")
    return BrokerConnectionError("the connection to RabbitMQ was lost")


def translate_handshake_error(error: BaseException, address: str, vhost: str) -> BrokerError:
    """Translate an error of the TCP, TLS or AMQP handshake with `address`."""
    server = f"RabbitMQ at {address}"
    if isinstance(error, amqp.ProbableAuthenticationError | amqp.AuthenticationError):
        return NonRetryableBrokerError(f"{server} refused the user and password")
    if "NOT_ALLOWED" in repr(error.args):
        return NonRetryableBrokerError(
            f"{server} refused the vhost {vhost}: it does not exist, or the user has no permissions on it"
        )
    cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
    return translate_connect_error(server, cause, "rabbitmq.tls")


def _format_reply_text(error: BaseException) -> str:
    return f"RabbitMQ: {error.args[-1]}"
