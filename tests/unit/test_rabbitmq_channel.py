from unittest.mock import AsyncMock, Mock

import pytest
from pamqp.commands import Queue

from shf.brokers.rabbitmq import connection
from shf.core.concurrency import TaskSet


@pytest.mark.parametrize(("seconds", "expected_count"), [(0.01, 0), (0.25, 7)])
async def test_queue_that_is_slowly_reported_as_empty_is_inspected_again(
    monkeypatch, seconds, expected_count
):
    monkeypatch.setattr(connection, "monotonic", iter([0, seconds]).__next__)
    responses = [Queue.DeclareOk("orders", message_count, 0) for message_count in (0, 7)]
    channel = connection.Channel(Mock(queue_declare=AsyncMock(side_effect=responses)), TaskSet(pytest.fail))

    assert await channel.get_ready_count("orders") == expected_count
