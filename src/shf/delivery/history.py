"""Turns the results of a worker's requests into history records."""

from collections.abc import Sequence
from time import monotonic

from shf.core.models import DeliveryResult, Message, SendMessage
from shf.history.format import Outcome
from shf.history.writer import HistoryWriter

_NO_RESULT = DeliveryResult(None)


class HistoryRecorder(HistoryWriter):
    def record(self, message: Message, outcome: Outcome, result: DeliveryResult, reason: str = "") -> None:
        """Add a record for `message`, or for each member of that batch."""
        for member in message.list_members():
            self.add(member, outcome, result, reason)

    def record_filtered(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self.add(message, "filtered", _NO_RESULT)


def measure_duration(send: SendMessage) -> SendMessage:
    async def send_and_measure(message: Message) -> DeliveryResult:
        started_at = monotonic()
        result = await send(message)
        result.duration = monotonic() - started_at
        for member_result in filter(None, result.member_results):
            member_result.duration = result.duration
        return result

    return send_and_measure
