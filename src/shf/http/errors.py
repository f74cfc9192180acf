"""The error for a message from which no request can be built."""


class InvalidRequestError(ValueError):
    """The error message goes into logs and dead letters, so it must not quote a possible credential."""
