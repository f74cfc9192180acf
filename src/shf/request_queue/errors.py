"""The errors of the request queue's client."""


class RequestQueueError(Exception):
    """The base class of the client's errors."""


class UnsupportedSubscriptionError(RequestQueueError):
    """The subscription's config is missing, or does not allow the operation."""


class DuplicateNameError(RequestQueueError):
    """A request with the same name is still queued."""


class UnreadableResponseError(RequestQueueError):
    """The stored response is malformed, or has another format version."""
