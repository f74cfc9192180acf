"""Mutual exclusion between the browsers of one queue."""

import asyncio
from contextlib import suppress
from time import monotonic

from pamqp.commands import Basic

from shf.brokers.errors import BrokerError
from shf.brokers.rabbitmq.codec import OutgoingMessage
from shf.brokers.rabbitmq.connection import Connection
from shf.brokers.rabbitmq.errors import MessageRejectedError, ResourceLockedError
from shf.brokers.rabbitmq.publisher import Publisher

LOCK_TIMEOUT = 10.0
LOCK_RETRY_DELAY = 1.0
RELEASE_TIMEOUT = 2.0
STALE_PROBE_TIMEOUT = 2.0


class QueueLock:
    """Allows one browser at a time on `queue`, since each would miss the messages that the other holds.

    An exclusive queue excludes other connections, and a local lock other browsers on this connection. The
    exclusive queue of a dead node stays locked until that node returns, so a numbered one then replaces it.
    """

    def __init__(self, queue: str, connection: Connection) -> None:
        self._queue = queue
        self._lock_queue = ""
        self._connection = connection
        self._local_lock = asyncio.Lock()
        self._owner: object | None = None
        self._may_be_declared = False

    async def acquire(self, owner: object, publisher: Publisher) -> None:
        """Raise BrokerError after `LOCK_TIMEOUT` seconds. Call `release` even if this does not return."""
        deadline = monotonic() + LOCK_TIMEOUT
        with suppress(TimeoutError):
            async with asyncio.timeout(LOCK_TIMEOUT):
                await self._local_lock.acquire()
            self._owner = owner
            self._lock_queue, lock_number = f"{self._queue}.lock", 1
            while not await self._try_declare():
                if monotonic() >= deadline:
                    raise TimeoutError
                if await self._is_stale(publisher):
                    lock_number += 1
                    self._lock_queue = f"{self._queue}.lock.{lock_number}"
                else:
                    await asyncio.sleep(LOCK_RETRY_DELAY)
            return
        raise BrokerError(
            f"another command or admin API request is reading {self._queue}, "
            f"and did not finish within {LOCK_TIMEOUT:g}s"
        )

    async def release(self, owner: object) -> None:
        """Release whatever `owner` has acquired. Never raises."""
        if self._owner is not owner:
            return
        try:
            if self._may_be_declared:
                with suppress(BrokerError, TimeoutError):
                    async with (
                        asyncio.timeout(RELEASE_TIMEOUT),
                        self._connection.open_temporary_channel() as channel,
                    ):
                        await channel.call(channel.raw.queue_delete(self._lock_queue))
        finally:
            self._owner, self._may_be_declared = None, False
            self._local_lock.release()

    async def _is_stale(self, publisher: Publisher) -> bool:
        """Return whether the lock queue's node is down. Any request but a publish would be refused."""
        try:
            async with asyncio.timeout(STALE_PROBE_TIMEOUT):
                await publisher.publish(
                    self._lock_queue, [OutgoingMessage(b"", Basic.Properties(expiration="0"))]
                )
        except (BrokerError, TimeoutError) as error:
            return isinstance(error, MessageRejectedError)
        return False

    async def _try_declare(self) -> bool:
        async with self._connection.open_temporary_channel() as channel:
            # Set first: the declaration can succeed although this call is canceled.
            self._may_be_declared = True
            try:
                await channel.call(channel.raw.queue_declare(self._lock_queue, exclusive=True))
            except ResourceLockedError:
                self._may_be_declared = False
        return self._may_be_declared
