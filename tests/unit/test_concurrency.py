import asyncio
from itertools import islice

import pytest

from shf.core.backoff import exponential_delays
from shf.core.concurrency import gather_or_cancel, wait_for_event


def test_gather_or_cancel_preserves_cancellation_when_child_fails_simultaneously():
    async def fail_and_cancel(parent):
        parent.cancel()
        raise ConnectionError

    async def run_parent():
        await gather_or_cancel([fail_and_cancel(asyncio.current_task()), asyncio.Event().wait()])

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run_parent())


def test_gather_or_cancel_cancels_siblings_and_not_the_caller():
    async def raise_error():
        raise ConnectionError

    async def run_parent():
        with pytest.raises(ConnectionError):
            await gather_or_cancel([asyncio.Event().wait(), raise_error()])
        return (
            len(asyncio.all_tasks()),
            asyncio.current_task().cancelling(),
            await wait_for_event(0, asyncio.Event()),
        )

    assert asyncio.run(run_parent()) == (1, 0, False)


def test_exponential_delays_double_up_to_max_delay():
    assert list(islice(exponential_delays(0.5, 3), 5)) == [0.5, 1, 2, 3, 3]
