"""Forwards messages from a broker to HTTP endpoints. As a library, it is a client for a request queue."""

lazy from shf.brokers.errors import BrokerError
lazy from shf.config import ConfigError
lazy from shf.http.errors import InvalidRequestError
lazy from shf.request_queue.blocking_client import RequestQueue
lazy from shf.request_queue.client import AsyncRequestQueue
lazy from shf.request_queue.errors import (
    DuplicateNameError,
    RequestQueueError,
    UnreadableResponseError,
    UnsupportedSubscriptionError,
)
lazy from shf.request_queue.listings import DeadRequest, PendingRequest
lazy from shf.request_queue.responses import StoredResponse

__version__ = "0.2.0"

__all__ = [
    "AsyncRequestQueue",
    "BrokerError",
    "ConfigError",
    "DeadRequest",
    "DuplicateNameError",
    "InvalidRequestError",
    "PendingRequest",
    "RequestQueue",
    "RequestQueueError",
    "StoredResponse",
    "UnreadableResponseError",
    "UnsupportedSubscriptionError",
]
