"""A worker's view of the other processes that run its subscription."""

from collections.abc import Callable
from typing import Protocol

from shf.core.states import Blocker
from shf.retries.commands import CommandHandler


class Replica(Protocol):
    async def run(self, is_connected: Callable[[], bool], on_command: CommandHandler) -> None:
        """Run until cancelled. Return only if this process was active and must now enter standby."""

    async def wait_until_active(self) -> None:
        """The worker neither fetches nor campaigns for leadership before this returns."""

    def announce_retry_after(self, deadline: float, origin: str = "") -> None:
        """Have the other processes wait until the monotonic time `deadline`.

        `origin` is one of `requests.origins`, or "" for the whole subscription.
        """

    def get_blocker(self) -> Blocker | None: ...
