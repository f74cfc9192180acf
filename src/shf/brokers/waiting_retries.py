"""The part of the broker contract that lists and settles messages while they wait for a retry."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from shf.core.models import DeadLetter, FailureHistory, Message


@dataclass(slots=True, eq=False)
class WaitingRetry:
    id: str
    """The message's `display_id`."""
    subject: str
    attempt: int
    """The number of its next request."""
    failures: FailureHistory | None
    """None only if an earlier release stored it."""
    next_attempt_at: float | None
    """Unix seconds."""
    may_be_held: bool = False
    """Whether a running process may own it, and so must be asked before the cursor changes it."""
    message: Message | None = None
    """After `RetryCursor.load_messages`, None only for a removed message or a deleted request."""

    @classmethod
    def from_message(cls, message: Message, next_attempt_at: float | None, *, may_be_held: bool) -> Self:
        fields = message.display_id, message.subject, message.attempt, message.failures
        return cls(*fields, next_attempt_at, may_be_held, message)


class RetryCursor(Protocol):
    """One pass over a subscription's retries. Its methods take the current page's, and raise BrokerError.

    A message that is retried during the pass can be missed, but the pass always ends.
    """

    def __aiter__(self) -> AsyncIterator[list[WaitingRetry]]: ...

    async def load_messages(self, retries: Sequence[WaitingRetry]) -> None: ...

    async def run(self, retries: Sequence[WaitingRetry]) -> None:
        """End the delay of `retries`. Leave those that are already due, or in flight, as they are."""

    async def dead_letter(self, retry: WaitingRetry, dead_letter: DeadLetter) -> bool:
        """Store `dead_letter` and then settle `retry`. Return False if a process has taken it meanwhile."""
