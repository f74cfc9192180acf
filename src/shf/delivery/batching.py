"""The buffer that groups messages into batches, which the dispatcher sends like any message."""

import asyncio
from collections.abc import Callable, Sequence
from typing import override

from shf.config import BatchConfig
from shf.core.models import Message
from shf.delivery.batch import Batch, count_batchable
from shf.delivery.buffer import MessageBuffer

MAX_FETCH_COUNT = 4096
"""Validating more JSON payloads at once would delay the other subscriptions."""


class BatchBuffer(MessageBuffer):
    """`on_ready` is called when `max-wait` has added a partial batch to `ready`."""

    def __init__(self, config: BatchConfig, on_ready: Callable[[], None]) -> None:
        super().__init__()
        self.messages_per_request = config.max_messages
        self._config = config
        self._on_ready = on_ready
        self._accumulated: list[Message] = []
        self._timer: asyncio.TimerHandle | None = None

    @property
    @override
    def pending_count(self) -> int:
        return len(self._accumulated) + sum(batch.message_count for batch in self.ready)

    @override
    def get_fetch_count(self, request_count: int) -> int:
        return min(
            max(0, request_count * self.messages_per_request - len(self._accumulated)), MAX_FETCH_COUNT
        )

    @override
    def add(self, messages: Sequence[Message]) -> None:
        accumulated, config = self._accumulated, self._config
        for message in messages:
            # A poison message would fail its whole batch again, and an unloaded one has no known size.
            if message.is_unloaded or (message.failures is not None and message.failures.is_poison):
                self.ready.append(Batch([message], config))
            else:
                accumulated.append(message)
        while accumulated:
            count = count_batchable(accumulated, config)
            if count == len(accumulated) < config.max_messages:
                self._timer = self._timer or asyncio.get_running_loop().call_later(
                    config.max_wait, self._flush_partial_batch
                )
                break
            self.ready.append(Batch(self._take_accumulated(count), config))

    @override
    def drain(self) -> list[Message]:
        return super().drain() + self._take_accumulated(len(self._accumulated))

    def _flush_partial_batch(self) -> None:
        self.ready.append(Batch(self._take_accumulated(len(self._accumulated)), self._config))
        self._on_ready()

    def _take_accumulated(self, count: int) -> list[Message]:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        messages = self._accumulated[:count]
        del self._accumulated[:count]
        return messages
