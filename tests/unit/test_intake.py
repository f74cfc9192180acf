"""How many messages a worker fetches when most make no request."""

import asyncio
from unittest.mock import AsyncMock, Mock

from shf.core.clock import SYSTEM_CLOCK
from shf.core.models import DeliveryResult, ErrorKind, Message
from shf.delivery.handler import Handler
from shf.delivery.intake import Intake


def test_delayed_requests_raise_the_fetch_count_until_due_ones_arrive():
    async def find_delayed(messages):
        result = DeliveryResult(None, error_kind=ErrorKind.NOT_DUE)
        return {message: result for message in messages if message.payload == b"delayed"}

    def fetch(payload):
        count = intake.get_fetch_count(1)
        asyncio.run(intake.add([Message("", payload, (), None, None, "", 1) for _ in range(count)]))
        return count

    settler = Mock(wait_for_capacity=AsyncMock())
    intake = Intake(None, Handler(None, find_rejected=find_delayed), settler, SYSTEM_CLOCK, Mock())

    assert [fetch(payload) for payload in [b"delayed"] * 3 + [b"due"] * 2] == [1, 2, 4, 8, 1]
    assert settler.postpone.call_count == 7
