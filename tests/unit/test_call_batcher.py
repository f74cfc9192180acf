import asyncio

from shf.brokers.call_batcher import CallBatcher
from shf.brokers.errors import BrokerError


class Doubler:
    """Doubles numbers after a delay. It rejects a negative one, and fails a whole batch with a 0."""

    def __init__(self):
        self.batches = []
        self.call = CallBatcher(self._execute).call

    async def _execute(self, numbers):
        self.batches.append(numbers)
        await asyncio.sleep(1)
        if 0 in numbers:
            raise BrokerError("zero")
        return [BrokerError("negative") if number < 0 else 2 * number for number in numbers]


async def collect_outcomes(calls):
    return [
        type(outcome).__name__ if isinstance(outcome, BaseException) else outcome
        for outcome in await asyncio.gather(*calls, return_exceptions=True)
    ]


async def test_concurrent_calls_share_a_batch_and_get_their_own_outcomes():
    doubler = Doubler()

    assert await collect_outcomes(map(doubler.call, [1, -1, 3])) == [2, "BrokerError", 6]
    assert await collect_outcomes(map(doubler.call, [1, 0])) == ["BrokerError"] * 2
    assert doubler.batches == [[1, -1, 3], [1, 0]]


async def test_call_never_joins_a_batch_that_has_started():
    doubler = Doubler()
    first_call = asyncio.create_task(doubler.call(1))
    await asyncio.sleep(0.5)

    assert await collect_outcomes([first_call, doubler.call(2)]) == [2, 4]
    assert doubler.batches == [[1], [2]]


async def test_cancelled_call_leaves_no_other_waiting():
    for delay in 0, 0.5:
        for cancelled_index, expected_outcomes in enumerate(
            [["CancelledError", "BrokerError"], [2, "CancelledError"]]
        ):
            doubler = Doubler()
            calls = [asyncio.create_task(doubler.call(number)) for number in (1, 2)]
            await asyncio.sleep(delay)
            calls[cancelled_index].cancel()

            assert await collect_outcomes(calls) == expected_outcomes
            assert await doubler.call(3) == 6
