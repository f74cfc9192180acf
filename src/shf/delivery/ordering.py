"""The buffer for ordering: a FIFO queue per key, of which only the head is ready."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Sequence, Set
from typing import override

from shf.brokers.buffers import MAX_PREFETCH_BYTES
from shf.config import OrderingConfig
from shf.core.models import Message
from shf.core.states import Blocker, WorkerState
from shf.delivery.buffer import MessageBuffer
from shf.delivery.events import DeliveryLogger
from shf.delivery.payloads import MAX_LOADED_BYTES, LoadedMessages, PayloadLoader

FETCH_COUNT = 256
MAX_BUFFERED_COUNT = 10_000
MAX_HANDLE_COUNT = 100_000
"""The limit while a key is blocked: the other keys' messages are somewhere behind that key's."""
MAX_DISPLAYED_KEYS = 10
MAX_DISPLAYED_LENGTH = 60

type OrderingKey = str | None


def create_key_function(ordering: OrderingConfig) -> Callable[[Message], OrderingKey]:
    header = ordering.argument.lower()
    match ordering.kind:
        case "header":
            return lambda message: next(
                (value for name, value in message.headers if name.lower() == header), None
            )
        case "json":
            return lambda message: message.rendering.ordering_key if message.rendering else None
        case "subject":
            return lambda message: message.subject
    return lambda _message: None


class KeyedBuffer(MessageBuffer):
    """A retry waits here, under its lease, because the broker would deliver later messages first.

    `save_attempt` stores a retry's attempt number, and `on_ready` is called when its delay has passed.
    """

    def __init__(
        self,
        ordering: OrderingConfig,
        payloads: PayloadLoader,
        logger: DeliveryLogger,
        save_attempt: Callable[[Message, float], None],
        on_ready: Callable[[], None],
    ) -> None:
        super().__init__()
        self._get_key = create_key_function(ordering)
        self._is_strict = ordering.kind == "strict"
        self._payloads = payloads
        self._logger = logger
        self._save_attempt = save_attempt
        self._on_ready = on_ready
        self._head_keys: dict[Message, OrderingKey] = {}
        self._queues: dict[OrderingKey, deque[Message]] = {}
        """The messages behind each head."""
        self._queued_count = 0
        self._retry_timers: dict[Message, asyncio.TimerHandle] = {}
        self._loaded = LoadedMessages()
        self._can_unload = True
        self._is_full_logged = False

    @property
    @override
    def pending_count(self) -> int:
        return len(self.ready) + self._queued_count

    @override
    def get_fetch_count(self, request_count: int) -> int:
        if not request_count:
            return 0
        if self._has_capacity():
            self._is_full_logged = False
            return FETCH_COUNT
        if not self._is_strict and not self._is_full_logged and (heads := self._get_blocked_heads()):
            self._is_full_logged = True
            head = max(heads, key=self._get_queue_depth)
            self._logger.log_ordering_buffer_full(head, self._get_queue_depth(head))
        return 0

    @override
    def add(self, messages: Sequence[Message]) -> None:
        for message in messages:
            key = self._get_key(message)
            self._loaded.add(message)
            if (queue := self._queues.get(key)) is None:
                self._queues[key] = deque()
                self._promote_to_head(message, key)
            else:
                queue.append(message)
                self._queued_count += 1
                # One fetch beyond the limit is normal, and reloading it would only cost round trips.
                if self._loaded.byte_count > MAX_LOADED_BYTES + MAX_PREFETCH_BYTES:
                    self._unload_payload(message)

    @override
    def is_current(self, message: Message) -> bool:
        return message in self._head_keys

    @override
    def complete(self, message: Message) -> None:
        if message not in self._head_keys:
            return
        key = self._head_keys.pop(message)
        self._loaded.discard(message)
        if queue := self._queues[key]:
            self._queued_count -= 1
            self._promote_to_head(queue.popleft(), key)
        else:
            del self._queues[key]

    @override
    def retry(self, message: Message, delay: float) -> bool:
        if message in self._head_keys:
            self._save_attempt(message, delay)
            self._retry_timers[message] = asyncio.get_running_loop().call_later(
                delay, self._resume_head, message
            )
            self._loaded.add(message)
            if self._loaded.byte_count > MAX_LOADED_BYTES:
                self._unload_payload(message)
        return True

    @override
    def take_delayed(self, messages: Set[Message]) -> list[Message]:
        delayed = [message for message in messages if message in self._retry_timers]
        for message in delayed:
            self._retry_timers.pop(message).cancel()
        return delayed

    @override
    def drain(self) -> list[Message]:
        """The heads that are in flight stay current."""
        messages = [*super().drain(), *self._retry_timers]
        for timer in self._retry_timers.values():
            timer.cancel()
        self._retry_timers.clear()
        for queue in self._queues.values():
            messages += queue
            queue.clear()
        self._queued_count = 0
        return messages

    def clear(self) -> None:
        """Forget every message, also those in flight: another process is the leader."""
        self.drain()
        self._head_keys.clear()
        self._queues.clear()
        self._loaded.clear()

    @override
    def get_blocker(self) -> Blocker | None:
        heads = self._get_blocked_heads()
        # A single failure among keys that are moving is an ordinary retry.
        is_persistent = any(head.failures and head.failures.count > 1 for head in heads)
        if not heads or not (is_persistent or len(heads) == len(self._head_keys) or not self._has_capacity()):
            return None
        displayed_heads = heapq.nlargest(MAX_DISPLAYED_KEYS, heads, key=self._get_queue_depth)
        parts = [self._describe_head(head) for head in displayed_heads]
        if len(heads) > MAX_DISPLAYED_KEYS:
            parts.append(f"and {len(heads) - MAX_DISPLAYED_KEYS:,} more keys")
        if not (self._is_strict or self._has_capacity()):
            parts.append("the ordering buffer is full, so other keys wait too")
        return Blocker(WorkerState.BLOCKED, "; ".join(parts))

    def _has_capacity(self) -> bool:
        count = len(self._head_keys) + self._queued_count + FETCH_COUNT
        max_count = 2 * FETCH_COUNT if self._is_strict else MAX_BUFFERED_COUNT
        if count <= max_count and self._loaded.byte_count < MAX_LOADED_BYTES:
            return True
        can_keep_handles = self._can_unload and not self._is_strict and count <= MAX_HANDLE_COUNT
        return can_keep_handles and any(head.failures for head in self._head_keys)

    def _get_blocked_heads(self) -> list[Message]:
        return [head for head in self._head_keys if head.failures]

    def _get_queue_depth(self, head: Message) -> int:
        return len(self._queues[self._head_keys[head]])

    def _describe_head(self, head: Message) -> str:
        assert head.failures is not None
        key = self._head_keys[head]
        prefix = "" if key is None else f"key {key[:MAX_DISPLAYED_LENGTH]}: "
        return (
            f"{prefix}message {head.sequence} waits for attempt {head.attempt} after "
            f"{head.failures.reason[:MAX_DISPLAYED_LENGTH]}, with {self._get_queue_depth(head):,} behind it"
        )

    def _promote_to_head(self, message: Message, key: OrderingKey) -> None:
        self._head_keys[message] = key
        self.ready.append(message)

    def _resume_head(self, message: Message) -> None:
        del self._retry_timers[message]
        self.ready.append(message)
        self._on_ready()

    def _unload_payload(self, message: Message) -> None:
        self._can_unload = self._payloads.unload(message)
        if self._can_unload:
            self._loaded.discard(message)
