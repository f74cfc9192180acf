"""Translates the server's error responses."""

import re

from redis import exceptions

from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.config import Address

CLUSTER_HINT = "the server is a node of a Redis Cluster: set redis.cluster = true"

_MIGRATION_ERROR = "the stream's cluster slot is being migrated"
_PERMISSION_ERROR_MARKERS = ("ACL failure", "The user executing the script")
_HINTS_BY_ERROR_PREFIX = {
    "Error compiling script": "shf needs Redis 7 or later",
    "WRONGTYPE": "the subject's key, or one of shf's keys for it, has the wrong type",
}


class UnknownScriptError(BrokerError):
    """The script is not in the server's script cache."""


class SlotMovedError(NonRetryableBrokerError):
    """MOVED: the command did not run, because another node owns its slot."""

    def __init__(self, message: str, owner: Address) -> None:
        super().__init__(message)
        self.owner = owner


class SlotUnavailableError(BrokerError):
    """ASK, TRYAGAIN or CLUSTERDOWN: the command did not run, and can succeed later."""

    def __init__(self, message: str, importing_node: Address | None = None) -> None:
        super().__init__(message)
        self.importing_node = importing_node


def format_redis_error(error: exceptions.RedisError) -> str:
    """Return the server's message without the quoted arguments, which can be a password or a payload."""
    return re.split(r", with args| script: [0-9a-f]{40}", str(error))[0]


def translate_response_error(error: exceptions.ResponseError, server: Address) -> BrokerError:
    text = format_redis_error(error)
    match error:
        case exceptions.NoScriptError():
            return UnknownScriptError(text)
        case exceptions.MovedError():
            return SlotMovedError(f"{CLUSTER_HINT} (MOVED {text})", _get_redirect_address(error, server))
        case exceptions.AskError():
            return SlotUnavailableError(_MIGRATION_ERROR, _get_redirect_address(error, server))
        case exceptions.TryAgainError():
            return SlotUnavailableError(_MIGRATION_ERROR)
        case exceptions.ClusterDownError():
            return SlotUnavailableError(f"CLUSTERDOWN {text}")
    if isinstance(error, exceptions.NoPermissionError) or any(
        marker in text for marker in _PERMISSION_ERROR_MARKERS
    ):
        return NonRetryableBrokerError(f"Redis denied a permission: {text}")
    for prefix, hint in _HINTS_BY_ERROR_PREFIX.items():
        if text.startswith(prefix):
            return NonRetryableBrokerError(f"{hint} ({text})")
    return BrokerError(f"Redis returned an error: {text}")


def _get_redirect_address(error: exceptions.AskError, server: Address) -> Address:
    # The host is empty with `cluster-preferred-endpoint-type unknown-endpoint`.
    return Address(error.host or server.host, error.port)
