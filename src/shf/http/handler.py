"""The handler of a plain subscription: one request for each message."""

from collections.abc import Awaitable

from shf.core.models import DeliveryResult, ErrorKind, Message
from shf.http.errors import InvalidRequestError
from shf.http.request import BuildRequest, SendRequest


class HttpHandler:
    """Builds the request for a message and sends it."""

    def __init__(self, build_request: BuildRequest, send_request: SendRequest) -> None:
        self._build_request = build_request
        self._send_request = send_request

    def send(self, message: Message) -> Awaitable[DeliveryResult]:
        try:
            request = self._build_request(message)
        except Exception as error:  # No message may crash the worker.
            return create_invalid_request_result(error)
        return self._send_request(request)


async def create_invalid_request_result(error: Exception) -> DeliveryResult:
    """Return the result for a request that could not be built because of `error`."""
    # The message of an unexpected exception could contain a secret.
    detail = (
        str(error)
        if isinstance(error, InvalidRequestError)
        else f"{type(error).__name__} while building the request"
    )
    return DeliveryResult(None, error_kind=ErrorKind.INVALID_REQUEST, detail=detail)
