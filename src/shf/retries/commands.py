"""The messages with which a command asks running processes to settle the retries that they hold.

They travel on the heartbeats' channel, and are not stored.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from shf.core.models import DeadLetter, Message

_PREFIX = b"retries "

type RetryAction = Literal["run", "dead-letter", "wait-and-dead-letter"]
"""`dead-letter` skips a retry that is in flight, and the last waits for it."""


@dataclass(frozen=True)
class RetryCommand:
    command_id: str
    storage_id: str
    action: RetryAction
    ids: list[str]


@dataclass(frozen=True)
class RetryResponse:
    """Each process of the subscription sends one immediately, and one more if that was not final."""

    command_id: str
    process_id: str
    held_ids: list[str]
    settled_ids: list[str] | None
    """None until it is final."""


type Respond = Callable[[list[str], list[str] | None], None]
"""Sends a response with these `held_ids` and `settled_ids`."""
type CommandHandler = Callable[[RetryCommand, Respond], None]


def encode_message(message: RetryCommand | RetryResponse) -> bytes:
    return _PREFIX + json.dumps(asdict(message)).encode()


def decode_message(payload: bytes) -> RetryCommand | RetryResponse | None:
    """Return None for a heartbeat, or anything else."""
    try:
        fields: Any = json.loads(payload.removeprefix(_PREFIX)) if payload.startswith(_PREFIX) else {}
    except ValueError, RecursionError:
        return None
    match fields:
        case {"command_id": str(command_id), "storage_id": str(storage_id), "ids": list(ids)}:
            if fields.get("action") in get_args(RetryAction.__value__):
                return RetryCommand(command_id, storage_id, fields["action"], list(map(str, ids)))
        case {"command_id": str(command_id), "process_id": str(process_id), "held_ids": list(held_ids)}:
            settled_ids = fields.get("settled_ids")
            settled_ids = list(map(str, settled_ids)) if isinstance(settled_ids, list) else None
            return RetryResponse(command_id, process_id, list(map(str, held_ids)), settled_ids)
    return None


def create_manual_dead_letter(message: Message, unix_nanoseconds: int) -> DeadLetter:
    """Return the dead letter of a retry, and set `message.attempt` back to the last attempt that was made."""
    failures = message.failures
    message.attempt = max(1, message.attempt - 1)
    reason = (
        f"dead-lettered by an operator: {failures.reason}" if failures else "dead-lettered by an operator"
    )
    return DeadLetter(message, unix_nanoseconds, reason, failures.status if failures else None, b"")
