"""The errors into which every broker package translates those of its client library."""


class BrokerError(Exception):
    """A broker call failed, or its result is unknown. The message is shown to users, and has no secret."""


class BrokerConnectionError(BrokerError):
    """The connection could not be established, or was lost."""


class NonRetryableBrokerError(BrokerError):
    """A retry cannot succeed until an operator changes the credentials, permissions or settings."""


class MessageTooLargeError(NonRetryableBrokerError):
    """The message exceeds the broker's size limit."""


class ConsumerConflictError(NonRetryableBrokerError):
    """Two subscriptions would take messages from each other."""
