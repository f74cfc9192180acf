"""Carries out `shf retries` commands for the retries that wait in this process."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shf.brokers.base import Consumer, SupportsHeldRetries
from shf.brokers.errors import BrokerError
from shf.config import SubscriptionConfig
from shf.core.clock import Clock
from shf.core.concurrency import TaskSet, gather_or_cancel
from shf.core.models import Message
from shf.delivery.buffer import MessageBuffer
from shf.delivery.origin import Origin
from shf.delivery.payloads import PayloadLoader
from shf.delivery.scheduler import Scheduler
from shf.delivery.settlement import Settler
from shf.retries.commands import Respond, RetryCommand
from shf.retries.holders import get_settlement_timeout

POLL_INTERVAL = 0.02


class HeldRetries:
    """A retry waits here behind an open circuit breaker, or as the head of its ordering key."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        consumer: Consumer[Any],
        buffer: MessageBuffer,
        origins: Sequence[Origin],
        scheduler: Scheduler,
        settler: Settler,
        payloads: PayloadLoader,
        tasks: TaskSet,
        clock: Clock,
        on_change: Callable[[], None],
    ) -> None:
        self._timeout = get_settlement_timeout(subscription)
        self._list_owned = consumer.list_owned if isinstance(consumer, SupportsHeldRetries) else list
        self._buffer = buffer
        self._origins = origins
        self._scheduler = scheduler
        self._settler = settler
        self._payloads = payloads
        self._tasks = tasks
        self._clock = clock
        self._on_change = on_change

    def handle_command(self, command: RetryCommand, respond: Respond) -> None:
        ids = frozenset(command.ids)
        messages = {message for message in self._list_owned() if message.display_id in ids} if ids else set()
        held_ids = [message.display_id for message in messages]
        if command.action == "run":
            self._buffer.ready += self._buffer.take_delayed(messages)
            for origin in self._origins:
                origin.breaker.expedite_probe(self._clock.monotonic())
            self._on_change()
            respond(held_ids, held_ids)
        else:
            respond(held_ids, None)
            timeout = 0 if command.action == "dead-letter" else self._timeout
            self._tasks.spawn(self._dead_letter(messages, timeout, partial(respond, held_ids)))

    async def _dead_letter(
        self, messages: set[Message], timeout: float, on_finished: Callable[[list[str]], None]
    ) -> None:
        """Wait up to `timeout` for those in flight. They then wait here again, or are no longer owned."""
        settled_ids, deadline = [], self._clock.monotonic() + timeout
        while messages and self._scheduler.is_enabled:
            taken = self._take_waiting(messages)
            for ids in await gather_or_cancel(self._dead_letter_members(item, messages) for item in taken):
                settled_ids += ids
            self._on_change()
            messages = messages.intersection(self._list_owned())
            if not messages or self._clock.monotonic() >= deadline:
                break
            await asyncio.sleep(POLL_INTERVAL)
        on_finished(settled_ids)

    def _take_waiting(self, messages: set[Message]) -> list[Message]:
        """Remove and return the messages and batches that are not in flight and include one of `messages`."""

        def is_selected(item: Message) -> bool:
            return item.failures is not None and not messages.isdisjoint(item.list_members())

        ready = self._buffer.ready
        taken = list(filter(is_selected, ready))
        for item in taken:
            ready.remove(item)
        taken += self._buffer.take_delayed(messages)
        return taken + [*origin.deferred.take_failed(is_selected) for origin in self._origins]

    async def _dead_letter_members(self, item: Message, messages: set[Message]) -> list[str]:
        """Return the IDs of the members that became dead letters."""
        try:
            if item.is_unloaded and not await self._payloads.reload(item):
                self._buffer.complete(item)
                return []
        except BaseException as error:
            self._scheduler.restore_unsent(item)
            if isinstance(error, BrokerError):
                return []
            raise
        selected = [member for member in item.list_members() if member in messages]
        self._settler.requeue(member for member in item.list_members() if member not in messages)
        results = await gather_or_cancel(map(self._settler.dead_letter_manually, selected))
        return [member.display_id for member, is_stored in zip(selected, results, strict=True) if is_stored]
