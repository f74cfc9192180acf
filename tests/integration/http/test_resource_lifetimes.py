"""`TokenCache` ends its task in `aclose`."""

import asyncio
from time import monotonic

import pytest

from shf.core.redaction import SecretRedactor
from shf.http.oauth2 import INITIAL_RETRY_DELAY, TokenCache


def create_token_cache(fetch_token, endpoint):
    return TokenCache(fetch_token, endpoint.url, SecretRedactor([]))


@pytest.mark.parametrize("is_fetch_started", [False, True])
def test_closed_token_cache_has_no_task_and_starts_no_fetch(endpoint, is_fetch_started):
    async def run_test():
        async with create_token_cache(asyncio.Event().wait, endpoint) as token_cache:
            token_cache.poll_token(monotonic())
            token_cache.poll_token(monotonic())
            if is_fetch_started:
                await asyncio.sleep(0)
            assert len(asyncio.all_tasks()) == 2

        assert token_cache.poll_token(monotonic()) > 0
        assert asyncio.all_tasks() == {asyncio.current_task()}
        await token_cache.aclose()

    asyncio.run(run_test())


def test_unexpected_fetch_error_backs_off_and_omits_its_message(endpoint):
    async def fetch_token():
        raise KeyError("s3cret")

    async def run_test():
        async with create_token_cache(fetch_token, endpoint) as token_cache:
            started_at = monotonic()
            token_cache.poll_token(started_at)
            await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})

            assert token_cache.last_error == "unexpected KeyError in the token request"
            assert token_cache.poll_token(started_at) >= INITIAL_RETRY_DELAY
            assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run_test())
