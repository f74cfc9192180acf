"""Asks a subscription's running processes to settle the retries that they hold."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shf.brokers.base import Broker
from shf.brokers.errors import BrokerError
from shf.config import SubscriptionConfig
from shf.core.concurrency import race, wait_for_event
from shf.retries.commands import RetryAction, RetryCommand, RetryResponse, decode_message, encode_message

ECHO_TIMEOUT = 10.0
RESPONSE_TIMEOUT = 2.0
SETTLEMENT_MARGIN = 10.0


class HolderResult(NamedTuple):
    held_ids: set[str]
    settled_ids: set[str]


def get_settlement_timeout(subscription: SubscriptionConfig) -> float:
    """Return how long a process waits to settle a retry, which may be in flight."""
    return subscription.connect_timeout + subscription.timeout + SETTLEMENT_MARGIN


class RetryHolders:
    """Nothing lists the processes, so the first command that they do not fully claim waits for a timeout."""

    def __init__(self, broker: Broker, subscription: SubscriptionConfig) -> None:
        self._broker = broker
        self._subscription = subscription
        self._process_ids: set[str] | None = None

    async def send_command(self, action: RetryAction, ids: Sequence[str]) -> HolderResult:
        """Raises BrokerError."""
        were_processes_known = self._process_ids is not None
        result = await self._exchange_command(action, ids)
        if not were_processes_known and self._process_ids:
            # During that timeout, a process may have fetched one that became due.
            late_result = await self._exchange_command(action, list(set(ids) - result.held_ids))
            result.held_ids.update(late_result.held_ids)
            result.settled_ids.update(late_result.settled_ids)
        return result

    async def _exchange_command(self, action: RetryAction, ids: Sequence[str]) -> HolderResult:
        result = HolderResult(set(), set())
        if self._process_ids == set():
            return result
        command = RetryCommand(secrets.token_hex(8), self._subscription.storage_id, action, list(ids))
        outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        outgoing.put_nowait(encode_message(command))
        responses: dict[str, RetryResponse] = {}
        echoed, responded = asyncio.Event(), asyncio.Event()

        def receive_message(payload: bytes) -> None:
            if (message := decode_message(payload)) is None or message.command_id != command.command_id:
                return
            echoed.set()
            if isinstance(message, RetryResponse):
                responses[message.process_id] = message
                result.held_ids.update(message.held_ids)
                result.settled_ids.update(message.settled_ids or ())
                responded.set()

        async def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
            deadline = asyncio.get_running_loop().time() + timeout
            while not condition():
                responded.clear()
                if not await wait_for_event(deadline - asyncio.get_running_loop().time(), responded):
                    return False
            return True

        def has_all_responses() -> bool:
            has_all_processes = self._process_ids is not None and responses.keys() >= self._process_ids
            return has_all_processes or result.held_ids.issuperset(ids)

        async def collect_responses() -> None:
            if not await wait_for_event(ECHO_TIMEOUT, echoed):
                raise BrokerError(
                    f"the broker did not pass the command to the processes in {ECHO_TIMEOUT:g}s"
                )
            if not await wait_until(has_all_responses, RESPONSE_TIMEOUT):
                self._process_ids = set(responses)
            await wait_until(
                lambda: all(response.settled_ids is not None for response in responses.values()),
                get_settlement_timeout(self._subscription) + RESPONSE_TIMEOUT,
            )

        await race([self._broker.exchange_heartbeats(outgoing, receive_message), collect_responses()])
        return result
