"""A whole supervised worker between an in-memory broker and an in-memory endpoint, in virtual time."""

import asyncio
import random
from dataclasses import dataclass

from shf.config import SubscriptionConfig
from shf.core.models import DeliveryResult, ErrorKind
from shf.daemon.supervisor import Supervisor
from shf.delivery.batch import find_invalid_json
from shf.delivery.events import BrokerLogger, ConnectionLogger
from shf.delivery.handler import Handler
from shf.delivery.rate_limiter import RateLimiter
from shf.delivery.worker import Worker
from tests.harness.memory_consumer import MemoryBroker

FAILURE_LATENCY = 0.002


@dataclass(slots=True)
class RecordedRequest:
    keys: list[str]
    attempt: int
    sent_at: float
    response: int | ErrorKind
    ended_at: float | None = None


class SingleReplica:
    """The `Replica` of a worker that has no peers."""

    async def run(self, is_connected, on_command):
        await asyncio.Future()

    async def wait_until_active(self):
        pass

    def announce_retry_after(self, deadline, origin=""):
        pass

    def get_blocker(self):
        return None


class MemorySystem:
    """`respond` maps a message to a status, ErrorKind or DeliveryResult; a batch gets its first failure."""

    def __init__(
        self, respond=lambda _: 200, *, latency=0.01, can_reload=True, origins=("",), seed=0, **settings
    ):
        self.respond = respond
        self.latency = latency
        self.broker = MemoryBroker(can_reload=can_reload)
        self.requests = []
        self.completed_requests = []
        self.delivery_times = {}
        self.peak_concurrency = 0
        self._in_flight_count = 0
        self._origins = origins
        self._rng = random.Random(seed)
        self._loop = asyncio.get_running_loop()
        defaults = {"subject": "orders", "endpoint": "http://127.0.0.1:1/", "rate_limit": None}
        self.subscription = SubscriptionConfig(**defaults | settings)
        self.supervisor = Supervisor(self.subscription, self._create_worker, has_metrics=False)

    async def __aenter__(self):
        self._task = asyncio.create_task(self.supervisor.run())
        return self

    async def __aexit__(self, *_):
        self.supervisor.stop(60)
        await self._task
        assert not self.broker.consumer.owned, "the worker stopped without returning these messages"

    @property
    def now(self):
        return self._loop.time()

    @property
    def status(self):
        return self.supervisor.get_status()

    def publish(self, payloads, subject="orders"):
        """Return the keys of the new messages."""
        return [self.broker.publish(payload, subject) for payload in payloads]

    def restart(self):
        self.supervisor.restart(self.subscription, self.supervisor.create_worker(self.subscription))

    async def wait_until(self, condition, timeout):
        deadline, interval = self.now + timeout, 0.01
        while not condition():
            assert self.now < deadline, (
                f"timeout after {timeout}s and {len(self.requests)} requests: {self.status}"
            )
            await asyncio.sleep(min(interval, deadline - self.now + 1e-6))
            interval *= 1.3

    async def wait_for_delivery(self, keys, timeout):
        await self.wait_until(lambda: all(key in self.delivery_times for key in keys), timeout)

    async def wait_until_finished(self, timeout):
        await self.wait_until(lambda: not self.broker.unfinished_count, timeout)

    def _create_worker(self, subscription, stats):
        handler = Handler(
            self._send,
            find_rejected=find_invalid_json if subscription.batch else None,
            origins=self._origins,
            get_origin=lambda message: message.subject,
        )
        return Worker(
            subscription,
            self.broker.create_consumer(),
            handler,
            RateLimiter(subscription.rate_limit, subscription.burst),
            SingleReplica(),
            stats,
            ConnectionLogger(subscription, BrokerLogger("memory")),
            self._loop.clock,
            self._rng,
        )

    async def _send(self, message):
        members = message.list_members()
        assert all(
            member.payload == self.broker.published[member.idempotency_key].payload for member in members
        )
        response = next((response for response in map(self.respond, members) if response != 200), 200)
        request = RecordedRequest(
            [member.idempotency_key for member in members], message.attempt, self.now, response
        )
        self.requests.append(request)
        self._in_flight_count += 1
        self.peak_concurrency = max(self.peak_concurrency, self._in_flight_count)
        if response is ErrorKind.TIMEOUT:
            await asyncio.sleep(self.subscription.timeout)
        else:
            await asyncio.sleep(
                (self.latency if response == 200 else FAILURE_LATENCY) * self._rng.uniform(0.5, 1.5)
            )
        self._in_flight_count -= 1
        request.ended_at = self.now
        self.completed_requests.append(request)
        if response == 200:
            assert self.delivery_times.keys().isdisjoint(request.keys), "a delivered message was sent again"
            self.delivery_times |= dict.fromkeys(request.keys, self.now)
        if isinstance(response, ErrorKind):
            return DeliveryResult(None, error_kind=response)
        return DeliveryResult(response) if isinstance(response, int) else response
