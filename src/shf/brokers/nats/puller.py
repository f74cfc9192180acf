"""Sends a consumer's pull requests, one at a time, each limited by message count and by bytes."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from shf.brokers.errors import BrokerError, NonRetryableBrokerError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.client import Listener
from shf.brokers.nats.codec import NANOSECONDS_PER_SECOND, Json, encode_publish, parse_status
from shf.core.concurrency import wait_for_event

MAX_REQUEST_EXPIRY_SECONDS = 30
MAX_BATCH_BYTES = 4 * 2**20
HEARTBEAT_INTERVAL = 4.0
HEARTBEAT_TIMEOUT = 1.5 * HEARTBEAT_INTERVAL
STOP_TIMEOUT = 1.0

_HEARTBEAT_STATUS = "100"
_TOO_LARGE_STATUS = "409 Message Size Exceeds MaxBytes"
_NORMAL_END_STATUSES = ("404", "408", "409 Batch Completed", _TOO_LARGE_STATUS)


class Puller:
    """Calls `on_request_end` whenever a pull request has ended, so that the caller can send the next."""

    def __init__(
        self, api: JetStreamApi, consumer_info: Json, on_message: Listener, on_request_end: Callable[[], None]
    ) -> None:
        self.connection = api.connection
        self._consumer_name = consumer_info["name"]
        consumer_path = f"{consumer_info['stream_name']}.{self._consumer_name}"
        self._pull_subject = api.get_subject(f"CONSUMER.MSG.NEXT.{consumer_path}")
        self._info_subject = api.get_subject(f"CONSUMER.INFO.{consumer_path}")
        self._on_message = on_message
        self._on_request_end = on_request_end
        # A consumer that an operator created may limit its pull requests.
        config = consumer_info["config"]
        self._max_batch_size = config.get("max_batch") or 2**31
        self._has_consumer_byte_limit = bool(config.get("max_bytes"))
        # The default fits any one message, plus the metadata that the server adds to it.
        default_bytes = max(MAX_BATCH_BYTES, self.connection.client.max_payload + 2**16)
        self._max_batch_bytes = config.get("max_bytes") or default_bytes
        # The open request of a frozen process keeps receiving messages, so it must expire within the lease.
        expiry_limits = (
            MAX_REQUEST_EXPIRY_SECONDS * NANOSECONDS_PER_SECOND,
            config.get("ack_wait", 0) // 2,
            config.get("max_expires"),
        )
        self._expiry_ns = min(filter(None, expiry_limits))
        self._estimated_batch_size = self._max_batch_size
        self._request_count = 0
        self._reply_subject = b""
        self._batch_size = self._remaining_count = self._remaining_bytes = 0
        self._last_activity_at = 0.0
        self._has_activity = False
        self._error: BrokerError | None = None
        self._failed = asyncio.Event()
        self._is_stopped = False
        self._inbox = self.connection.create_inbox()
        self._subscription_id = self.connection.subscribe(
            self._inbox + b".*", self._receive, self.set_error, required_subject=self._pull_subject
        )

    def request_batch(self, count: int, *, no_wait: bool = False) -> None:
        """Request up to `count` messages, unless a request is open. With `no_wait`, only available ones."""
        if self._remaining_count > 0 or self._is_stopped:
            return
        self._request_count += 1
        self._reply_subject = b"%b.%d" % (self._inbox, self._request_count)
        batch_size = min(count, self._max_batch_size, self._estimated_batch_size)
        self._batch_size = self._remaining_count = batch_size
        self._remaining_bytes = self._max_batch_bytes
        self._has_activity = True
        heartbeat_ns = min(int(HEARTBEAT_INTERVAL * NANOSECONDS_PER_SECOND), self._expiry_ns // 3)
        timing = (
            {"no_wait": True} if no_wait else {"expires": self._expiry_ns, "idle_heartbeat": heartbeat_ns}
        )
        payload = json.dumps({"batch": batch_size, "max_bytes": self._max_batch_bytes, **timing}).encode()
        self.connection.write(encode_publish(self._pull_subject, self._reply_subject, b"", payload))

    def set_error(self, error: BrokerError) -> None:
        """Make `monitor_health` raise `error`."""
        self._error = error
        self._failed.set()

    async def monitor_health(self) -> None:
        """Raise BrokerError when a pull request fails, or its heartbeats stop."""
        while not await wait_for_event(HEARTBEAT_INTERVAL, self._failed):
            if self._has_activity or self._remaining_count <= 0 or self._is_stopped:
                self._has_activity, self._last_activity_at = False, monotonic()
            elif monotonic() - self._last_activity_at > HEARTBEAT_TIMEOUT:
                raise BrokerError(
                    f"no heartbeat from the consumer {self._consumer_name} in {HEARTBEAT_TIMEOUT:g}s"
                )
        assert self._error is not None
        raise self._error

    async def stop(self) -> None:
        """Cancel the open request, and wait for the messages that the server has already sent."""
        if not self._is_stopped:
            self._is_stopped = True
            self.connection.unsubscribe(self._subscription_id)
            # An info request also makes the consumer drop the pull request. If a 2.9 server detected the
            # missing subscriber during a redelivery instead, it would skip that message and repeat another.
            with suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(STOP_TIMEOUT):
                    await self.connection.request(self._info_subject)

    def close(self) -> None:
        self._is_stopped = True
        self.connection.remove_listener(self._subscription_id)

    def _receive(self, subject: bytes, ack_subject: bytes, header_block: bytes, payload: bytes) -> None:
        self._has_activity = True
        # A status has no reply subject. Headers cannot identify one, because a publisher can set any.
        if not ack_subject:
            if subject == self._reply_subject:
                self._on_status(parse_status(header_block))
            return
        self._on_message(subject, ack_subject, header_block, payload)
        self._remaining_count -= 1
        self._remaining_bytes -= len(subject) + len(ack_subject) + len(header_block) + len(payload)
        # The server sends no status when a request reaches one of its limits exactly.
        if self._remaining_count == 0 or self._remaining_bytes == 0:
            self._end_request()

    def _on_status(self, status: str) -> None:
        if status.startswith(_NORMAL_END_STATUSES):
            if status == _TOO_LARGE_STATUS and self._remaining_count == self._batch_size:
                if self._has_consumer_byte_limit:
                    problem = f"a message exceeds the consumer's max_bytes of {self._max_batch_bytes}"
                    self.set_error(NonRetryableBrokerError(problem))
                    return
                self._max_batch_bytes *= 2
            self._end_request()
        elif not status.startswith(_HEARTBEAT_STATUS):
            self.set_error(BrokerError(f"the server ended the pull request: {status}"))

    def _end_request(self) -> None:
        # A 2.9 server also skips a redelivery that exceeds max_bytes, so the count should end a request.
        if (received_count := self._batch_size - self._remaining_count) > 0:
            mean_bytes = max(1, self._max_batch_bytes - self._remaining_bytes) / received_count
            self._estimated_batch_size = max(1, int(0.8 * self._max_batch_bytes / mean_bytes))
        self._batch_size = self._remaining_count = 0
        self._reply_subject = b""
        self._on_request_end()
