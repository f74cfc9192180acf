"""A broker in memory. Its consumers fail on any violation of the ownership rules in `Consumer`."""

import asyncio
from collections import deque
from dataclasses import replace

from shf.brokers.base import Backlog, ConsumerInfo
from shf.brokers.errors import BrokerConnectionError
from shf.core.concurrency import AsyncResource
from shf.core.models import Message

FETCH_LATENCY = 0.001
MAX_FETCH_BYTES = 4 * 2**20


class MemoryBroker:
    def __init__(self, *, can_reload=True):
        self.can_reload = can_reload
        self.published = {}
        """The original messages, by key."""
        self.queue = deque()
        self.acked_keys = set()
        self.dead_letters = []
        self.consumer = None
        self.changed = asyncio.Event()

    @property
    def unfinished_count(self):
        return len(self.published) - len(self.acked_keys)

    def publish(self, payload, subject="orders"):
        sequence = str(len(self.published) + 1)
        timestamp = int(asyncio.get_running_loop().clock.unix_time() * 1e9)
        message = self.published[sequence] = Message(subject, payload, (), sequence, timestamp, sequence, 1)
        self.queue.append(replace(message))
        self.changed.set()
        return sequence

    def redeliver(self, messages):
        """Redeliveries go before new messages, as on JetStream."""
        self.queue.extendleft(
            replace(
                self.published[message.idempotency_key], attempt=message.attempt, failures=message.failures
            )
            for message in sorted(messages, key=lambda message: -int(message.sequence))
        )
        self.changed.set()

    def create_consumer(self):
        return MemoryConsumer(self)


class MemoryConsumer(AsyncResource):
    def __init__(self, broker):
        self.owned = {}
        self.has_leader_lease = True
        self.peak_loaded_bytes = 0
        self._broker = broker
        self._loaded_bytes = 0
        self._prefetched = deque()
        self._is_fetching = True
        self._failure = None

    def fail(self, error=None):
        """Make `run` raise `error`, or lose the connection."""
        if self._failure is not None and not self._failure.done():
            self._failure.set_exception(error or BrokerConnectionError("the connection was lost"))

    async def connect(self):
        self._broker.consumer = self
        return ConsumerInfo("memory", False, await self.get_backlog())

    async def run(self):
        self._failure = asyncio.get_running_loop().create_future()
        await self._failure

    async def fetch(self, count):
        broker, messages, size = self._broker, [], 0
        await asyncio.sleep(FETCH_LATENCY)
        while not (self._prefetched or (broker.queue and self._is_fetching)):
            broker.changed.clear()
            await broker.changed.wait()
        while (
            (queue := self._prefetched or broker.queue) and len(messages) < count and size < MAX_FETCH_BYTES
        ):
            message = queue.popleft()
            self.owned[message.idempotency_key] = message
            messages.append(message)
            size += len(message.payload)
        self._add_loaded_bytes(size)
        return messages

    @property
    def prefetched_count(self):
        return len(self._prefetched)

    def ack(self, message):
        assert not message.is_unloaded
        self._release(message)
        self._broker.acked_keys.add(message.idempotency_key)

    def nack(self, message, delay):
        assert not message.is_unloaded
        self._release(message)
        asyncio.get_running_loop().call_later(delay, self._broker.redeliver, [replace(message)])

    def requeue(self, message):
        self._release(message)
        self._prefetched.append(message)
        self._broker.changed.set()

    async def dead_letter(self, message, dead_letter):
        await asyncio.sleep(FETCH_LATENCY)
        self._broker.dead_letters.append(dead_letter)
        self.ack(message)

    async def aclose(self):
        pass

    async def flush(self):
        pass

    async def stop_fetching(self):
        self._is_fetching = False
        self._broker.redeliver(self._prefetched)
        self._prefetched.clear()

    async def get_backlog(self):
        return Backlog(len(self._broker.queue), self._broker.unfinished_count - len(self._broker.queue))

    def get_blocker(self):
        return None

    def unload_payload(self, message):
        if self._broker.can_reload:
            self._add_loaded_bytes(-len(message.payload))
            message.payload, message.is_unloaded = b"", True
        return self._broker.can_reload

    async def reload_payload(self, message):
        await asyncio.sleep(FETCH_LATENCY)
        message.payload, message.is_unloaded = self._broker.published[message.idempotency_key].payload, False
        self._add_loaded_bytes(len(message.payload))
        return True

    async def acquire_leadership(self):
        return self.has_leader_lease

    async def release_leadership(self):
        pass

    async def recover_pending(self):
        self._broker.queue = deque(sorted(self._broker.queue, key=lambda message: int(message.sequence)))
        return []

    def discard_pending(self):
        self._broker.redeliver(self.owned.values())
        self.owned.clear()

    def save_attempt(self, message, delay=0):
        assert self.owned[message.idempotency_key] is message

    def list_owned(self):
        return list(self.owned.values())

    def _release(self, message):
        assert self.owned.pop(message.idempotency_key) is message
        self._add_loaded_bytes(-len(message.payload))

    def _add_loaded_bytes(self, size):
        self._loaded_bytes += size
        self.peak_loaded_bytes = max(self.peak_loaded_bytes, self._loaded_bytes)
