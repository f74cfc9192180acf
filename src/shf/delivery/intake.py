"""Passes fetched messages to the scheduler, except those that make no request."""

from collections.abc import Callable, Sequence

from shf.config import SubscriptionConfig
from shf.core.clock import Clock
from shf.core.models import DeliveryResult, ErrorKind, Message
from shf.delivery.classification import Failure, FailureContext, classify_result
from shf.delivery.handler import Handler
from shf.delivery.settlement import Settler

# If the filter suddenly accepts all of a raised fetch count, they wait in this process.
MAX_FETCH_FACTOR = 256
MAX_RAISED_FETCH_COUNT = 2048


class Intake:
    """`accept` receives the messages that are to be sent."""

    def __init__(
        self,
        subscription: SubscriptionConfig,
        handler: Handler,
        settler: Settler,
        clock: Clock,
        accept: Callable[[Sequence[Message]], None],
    ) -> None:
        self._subscription = subscription
        self._render = handler.render
        self._find_rejected = handler.find_rejected
        self._settler = settler
        self._clock = clock
        self._accept = accept
        self._fetch_factor = 1

    def get_fetch_count(self, count: int) -> int:
        """Return how many messages to fetch, so that about `count` make a request."""
        return max(count, min(count * self._fetch_factor, MAX_RAISED_FETCH_COUNT))

    async def add(self, messages: list[Message]) -> None:
        if self._render is None and self._find_rejected is None:
            self._accept(messages)
            return
        rejected: dict[Message, DeliveryResult] = {}
        fetched_count = len(messages)
        unsettled = messages = self._render_messages(messages, rejected)
        try:
            if self._find_rejected is not None:
                # An unloaded message was checked when it was first fetched.
                rejected |= await self._find_rejected(
                    [message for message in messages if not (message.is_unloaded or message in rejected)]
                )
            unsettled = list(reversed(rejected))
            if fetched_count:
                accepted_count = len(messages) - len(rejected)
                factor = fetched_count // accepted_count if accepted_count else 2 * self._fetch_factor
                self._fetch_factor = min(factor, MAX_FETCH_FACTOR)
            self._accept(
                [message for message in messages if message not in rejected] if rejected else messages
            )
            while unsettled:
                await self._settler.wait_for_capacity()
                message = unsettled.pop()
                self._settle_unsent(message, rejected[message])
        finally:
            self._settler.requeue(unsettled)

    def _render_messages(
        self, messages: list[Message], failures: dict[Message, DeliveryResult]
    ) -> list[Message]:
        """Ack the messages that the filter drops, return the others, and add to `failures`."""
        if (render := self._render) is None or not messages:
            return messages
        remaining, filtered = [], []
        for message in messages:
            result = None if message.is_unloaded or message.rendering else render(message)
            if result is not None and result.error_kind is ErrorKind.FILTERED:
                filtered.append(message)
                continue
            remaining.append(message)
            if result is not None:
                failures[message] = result
        self._settler.ack_filtered(filtered)
        return remaining

    def _settle_unsent(self, message: Message, result: DeliveryResult) -> None:
        if result.error_kind is ErrorKind.NOT_DUE:
            self._settler.postpone(message, result.not_before)
            return
        now = self._clock.unix_time()
        context = FailureContext(now, sent_at=now)
        classification = classify_result(self._subscription, message, result, context)
        self._settler.settle(Failure(message, result, context, classification))
