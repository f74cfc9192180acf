"""Holds fetched messages until the dispatcher takes them. Ordering and batching are subclasses."""

from collections import deque
from collections.abc import Sequence, Set

from shf.core.models import Message
from shf.core.states import Blocker


class MessageBuffer:
    """First in, first out."""

    messages_per_request = 1

    def __init__(self) -> None:
        self.ready: deque[Message] = deque()
        """What the dispatcher may send now. It pops from the left."""

    @property
    def pending_count(self) -> int:
        return len(self.ready)

    def get_fetch_count(self, request_count: int) -> int:
        """Return how many messages to fetch, to have `request_count` more items in `ready`."""
        return request_count

    def add(self, messages: Sequence[Message]) -> None:
        self.ready += messages

    def is_current(self, message: Message) -> bool:
        """Return whether a message that was taken from `ready` may still be sent again by this process."""
        return True

    def complete(self, message: Message) -> None:
        """Record that a message that was taken from `ready` needs no further request."""

    def retry(self, message: Message, delay: float) -> bool:
        """Take `message` back for `delay` seconds, or return False if the broker is to keep it."""
        return False

    def take_delayed(self, messages: Set[Message]) -> list[Message]:
        """Remove and return those of `messages` that wait here since `retry`. They stay current."""
        return []

    def drain(self) -> list[Message]:
        """Remove and return all that it holds."""
        messages = list(self.ready)
        self.ready.clear()
        return messages

    def get_blocker(self) -> Blocker | None:
        return None
