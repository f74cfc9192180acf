"""Drops the payloads of messages that must wait long, and reads them from the broker again."""

from collections.abc import Callable
from typing import Any

from shf.brokers.base import SupportsPayloadReload
from shf.core.concurrency import gather_or_cancel
from shf.core.models import Message
from shf.delivery.batch import Batch

MAX_LOADED_BYTES = 16 * 2**20
"""For the messages that wait behind their ordering key, and again for those behind a circuit breaker."""


class LoadedMessages:
    """The waiting messages that still have their payloads, oldest first, and their total size."""

    def __init__(self) -> None:
        self._sizes: dict[Message, int] = {}
        self.byte_count = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def get_oldest(self) -> Message:
        return next(iter(self._sizes))

    def add(self, message: Message) -> None:
        if not (message.is_unloaded or message in self._sizes):
            size = self._sizes[message] = len(message.payload) + sum(
                [len(value) for _, value in message.headers]
            )
            self.byte_count += size

    def discard(self, message: Message) -> None:
        self.byte_count -= self._sizes.pop(message, 0)

    def clear(self) -> None:
        self._sizes.clear()
        self.byte_count = 0


class PayloadLoader:
    """Applies `SupportsPayloadReload` to messages and batches, where `consumer` implements it."""

    def __init__(self, consumer: object, render: Callable[[Message], object] | None = None) -> None:
        self._render = render
        self._consumer: SupportsPayloadReload[Any] | None = (
            consumer if isinstance(consumer, SupportsPayloadReload) else None
        )

    def unload(self, message: Message) -> bool:
        """Return False, with `message` unchanged, if it could not be reloaded."""
        if self._consumer is None:
            return False
        if not isinstance(message, Batch):
            return self._unload_member(message)
        if not self._unload_member(message.members[0]):
            return False
        for member in message.members[1:]:
            self._unload_member(member)
        message.set_members(message.members)
        return True

    async def reload(self, message: Message) -> bool:
        """Return False if the broker no longer has `message`. Raises BrokerError."""
        if not isinstance(message, Batch):
            return await self._reload_member(message)
        await gather_or_cancel(map(self._reload_member, message.members))
        if members := [member for member in message.members if not member.is_unloaded]:
            message.set_members(members)
        return bool(members)

    async def _reload_member(self, message: Message) -> bool:
        assert self._consumer is not None
        if not message.is_unloaded:
            return True
        if not await self._consumer.reload_payload(message):
            return False
        # It was rendered when it was fetched, so this cannot fail.
        if self._render is not None and (failure := self._render(message)) is not None:
            raise RuntimeError(f"a reloaded message renders differently: {failure}")
        return True

    def _unload_member(self, message: Message) -> bool:
        assert self._consumer is not None
        if not self._consumer.unload_payload(message):
            return False
        message.rendering = None
        return True
