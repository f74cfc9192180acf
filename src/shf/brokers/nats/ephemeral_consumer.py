"""A temporary consumer, for reading or counting messages without acks."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

from shf.brokers.errors import BrokerError
from shf.brokers.nats.api import ApiProvider
from shf.brokers.nats.codec import (
    NANOSECONDS_PER_SECOND,
    Json,
    StoredMessage,
    parse_ack_subject,
    parse_headers,
)
from shf.brokers.nats.connection import RequestTimeoutError
from shf.brokers.nats.consumer_api import put_consumer
from shf.brokers.nats.puller import Puller
from shf.core.concurrency import race
from shf.core.encoding import decode

# The consumer must outlast an open pager. The server deletes it after this, if the command was killed.
INACTIVE_THRESHOLD_SECONDS = 3600
# A cluster assigns the consumer to a random node, which may be down.
MAX_CREATE_ATTEMPTS = 8
MAX_DELETE_ATTEMPTS = 4
DELETE_RETRY_DELAY = 0.05
PAGE_SIZE = 500


async def read_pages(
    get_api: ApiProvider, stream_name: str, config: Json, last_sequence: int
) -> AsyncGenerator[list[StoredMessage]]:
    """Yield what a consumer with `config` receives, up to the page that reaches `last_sequence`."""
    api = await get_api()
    page: list[StoredMessage] = []
    request_ended = asyncio.Event()

    def on_message(subject: bytes, ack_subject: bytes, header_block: bytes, data: bytes) -> None:
        _, sequence, _, timestamp = parse_ack_subject(ack_subject)
        headers = parse_headers(header_block) if header_block else ()
        page.append(StoredMessage(int(sequence), int(timestamp), decode(subject), headers, data))

    async with open_ephemeral_consumer(get_api, stream_name, config) as consumer_info:
        with closing(Puller(api, consumer_info, on_message, request_ended.set)) as puller:
            while not page or page[-1].sequence < last_sequence:
                page.clear()
                request_ended.clear()
                puller.request_batch(PAGE_SIZE, no_wait=True)
                await race([request_ended.wait(), puller.monitor_health()])
                if not page:
                    return
                yield page.copy()


@asynccontextmanager
async def open_ephemeral_consumer(
    get_api: ApiProvider, stream_name: str, config: Json
) -> AsyncIterator[Json]:
    """Yield the new consumer's info, and delete it on any exit, over a new connection if necessary."""
    inactive_threshold = INACTIVE_THRESHOLD_SECONDS * NANOSECONDS_PER_SECOND
    config = config | {"ack_policy": "none", "inactive_threshold": inactive_threshold, "mem_storage": True}
    api = await get_api()
    delete_attempt_count = 1
    # The creation is inside the `try`, because a cancelled request still takes effect.
    try:
        for remaining_attempts in reversed(range(MAX_CREATE_ATTEMPTS)):
            name = f"shf_reader_{secrets.token_hex(8)}"
            try:
                info = await put_consumer(api, stream_name, name, config | {"name": name})
                break
            except RequestTimeoutError:
                if not remaining_attempts:
                    raise
            except asyncio.CancelledError:
                # The server handles API requests concurrently, so the deletion can overtake the creation.
                delete_attempt_count = MAX_DELETE_ATTEMPTS
                raise
        yield info
    finally:
        with suppress(BrokerError):
            for attempt_index in range(delete_attempt_count):
                await asyncio.sleep(attempt_index * DELETE_RETRY_DELAY)
                if await (await get_api()).call_if_exists(f"CONSUMER.DELETE.{stream_name}.{name}"):
                    break
