"""The pending deliveries of one durable consumer, from their arrival until their ack or nak."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from time import monotonic

from structlog.typing import FilteringBoundLogger

from shf.brokers.buffers import ACK_LINGER, BatchWriter
from shf.brokers.errors import BrokerConnectionError, BrokerError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import (
    NANOSECONDS_PER_SECOND,
    Json,
    encode_ack_commands,
    parse_ack_subject,
    parse_headers,
    parse_timestamp,
)
from shf.brokers.nats.connection import Connection
from shf.brokers.nats.delivery import Delivery, Origin, get_id_prefix
from shf.brokers.nats.durable_consumer import DurableConsumer, EnsureResult, get_last_unrecorded_sequence
from shf.brokers.nats.puller import Puller
from shf.brokers.nats.stream import Stream
from shf.core.concurrency import gather_or_cancel, wait_for_event
from shf.core.models import HeaderPairs

RENEWALS_PER_LEASE = 3
RENEWAL_BATCH_SIZE = 2000
INFO_POLL_INTERVAL = 2.0
ACKED_ID_CACHE_SIZE = 4000
MAX_TRACKED_REDELIVERIES = 10_000
SCHEDULE_NAK_DELAY = 3600.0
REDELIVERY_TIMEOUT = 5.0
REDELIVERY_POLL_INTERVAL = 0.05

_ACK, _NAK, _IN_PROGRESS = b"", b"-NAK", b"+WPI"

type _AckCommand = tuple[bytes, bytes]
"""An ack subject and a body."""


class ConsumerSession:
    """Also filters out the redeliveries that follow an expired lease or a lost ack."""

    def __init__(
        self,
        origin: Origin,
        consumer: DurableConsumer,
        on_delivery: Callable[[Delivery], None],
        on_idle: Callable[[], None],
        log: FilteringBoundLogger,
    ) -> None:
        self.origin = origin
        self.consumer = consumer
        self.ack_writer: BatchWriter[_AckCommand] = BatchWriter(ACK_LINGER)
        self.is_at_ack_pending_limit = False
        self.stream = Stream("", {})
        self.created_at = 0
        """When the server-side consumer was created, in Unix nanoseconds."""
        self.last_unrecorded_sequence = math.inf
        self._on_delivery = on_delivery
        self._on_idle = on_idle
        self._log = log
        self._info: Json = {}
        self._id_prefix = ""
        self._puller: Puller | None = None
        self._is_fetching = True
        self._pending: dict[str, Delivery] = {}
        self._acked_ids: set[str] = set()
        self._previous_acked_ids: set[str] = set()
        self.has_pending = asyncio.Event()
        self._acked_ids_full = asyncio.Event()
        self._lease_expires_at = 0.0
        self._last_consumer_sequence = "0"
        self._gap_detection_floor: int | None = None
        self._stream_generation = 0
        self._redeliveries: deque[int] = deque(maxlen=MAX_TRACKED_REDELIVERIES)
        self._has_schedules = False
        self._redelivery_waiters: dict[str, asyncio.Future[tuple[HeaderPairs, bytes]]] = {}

    @property
    def lease(self) -> float:
        """The server-side consumer's lease in seconds, which another process or an operator may have set."""
        config = self._info["config"]
        return float(min([config["ack_wait"], *config.get("backoff", ())])) / NANOSECONDS_PER_SECOND

    @property
    def is_exclusive(self) -> bool:
        """Whether it has recovered every unacked message, as a leader does."""
        return self._gap_detection_floor is not None

    async def connect(self, api: JetStreamApi, stream: Stream) -> EnsureResult:
        is_same_stream = self.consumer.is_same_stream(stream)
        result = await self.consumer.ensure(api, stream)
        if not is_same_stream or (result.start_description and not stream.created):
            # A recreated stream reuses sequences, so an old ack would settle another message.
            self._pending.clear()
            self.ack_writer.discard()
            self._stream_generation += 1
        self.stream = stream
        # Older servers store the header like any other.
        self._has_schedules = api.connection.client.server_version >= (2, 12)
        self.last_unrecorded_sequence = get_last_unrecorded_sequence(result.info)
        self.created_at = parse_timestamp(result.info["created"])
        self._info = result.info
        self._last_consumer_sequence, self._gap_detection_floor = "0", None
        self._redeliveries.clear()
        self._check_ack_pending_limit()
        self._id_prefix = get_id_prefix(stream.name, self.consumer.name)
        return result

    async def run(self, api: JetStreamApi) -> None:
        """Receive messages, send acks and renew leases. Ends only with BrokerError."""
        puller = self._puller = Puller(api, self._info, self._receive, self._on_idle)
        try:
            self._on_idle()
            await gather_or_cancel(
                [
                    puller.monitor_health(),
                    self.ack_writer.run(partial(_send_confirmed, api.connection)),
                    self._run_renewal_loop(api.connection),
                    self._poll_consumer_info(api),
                ]
            )
        finally:
            self._puller = None
            puller.close()

    def request_batch(self, count: int) -> None:
        if self._puller is not None and self._is_fetching:
            self._puller.request_batch(count)

    async def stop_fetching(self) -> None:
        self._is_fetching = False
        if self._puller is not None:
            await self._puller.stop()

    def ack(self, delivery: Delivery) -> None:
        if self._pending.pop(delivery.delivery_id, None) is not None:
            self.ack_writer.put((delivery.ack_subject, _ACK))
            self._acked_ids.add(delivery.delivery_id)
            if len(self._acked_ids) == ACKED_ID_CACHE_SIZE:
                self._acked_ids_full.set()

    def nak(self, delivery: Delivery, delay: float) -> None:
        if (send_nak := self.prepare_nak(delivery, delay)) is not None:
            send_nak()

    def prepare_nak(self, delivery: Delivery, delay: float) -> Callable[[], None] | None:
        """Stop renewing `delivery`, and return the function that sends its nak; None if it is not pending."""
        # A renewal after the nak would replace the delay with the lease.
        if self._pending.pop(delivery.delivery_id, None) is None:
            return None
        body = _encode_nak(delay)
        delivery_id, ack_subject = delivery.delivery_id, delivery.ack_subject
        generation = self._stream_generation

        def send_nak() -> None:
            if generation == self._stream_generation and delivery_id not in self._pending:
                self.ack_writer.put((ack_subject, body))

        return send_nak

    def is_pending(self, delivery: Delivery) -> bool:
        return self._pending.get(delivery.delivery_id) is delivery

    async def request_redelivery(self, delivery: Delivery) -> tuple[HeaderPairs, bytes] | None:
        """Nak `delivery` but keep it pending, and return the headers and payload that the server resends.

        Returns None after `REDELIVERY_TIMEOUT` seconds: the server skips a message that was removed.
        """
        puller, deadline = self._puller, monotonic() + REDELIVERY_TIMEOUT
        waiter = self._redelivery_waiters[delivery.delivery_id] = asyncio.get_running_loop().create_future()
        try:
            if puller is not None:
                await puller.connection.request(delivery.ack_subject, _NAK)
            while not waiter.done():
                if puller is None or puller is not self._puller or not self._is_fetching:
                    raise BrokerConnectionError(f"the consumer {self.consumer.name} is not fetching")
                if monotonic() > deadline:
                    # A timeout shows a removal only if the server is responsive.
                    await puller.connection.request(delivery.ack_subject, _IN_PROGRESS)
                    break
                puller.request_batch(len(self._redelivery_waiters))
                await asyncio.wait([waiter], timeout=REDELIVERY_POLL_INTERVAL)
            return waiter.result() if waiter.done() else None
        finally:
            self._redelivery_waiters.pop(delivery.delivery_id, None)

    def revalidate_lease(self, delivery: Delivery) -> bool:
        """Return whether its lease outlasted a reconnect. If not, discard it: the server redelivers it."""
        if monotonic() < self._lease_expires_at:
            return delivery.delivery_id in self._pending
        self._pending.pop(delivery.delivery_id, None)
        return False

    def discard_pending(self) -> None:
        self._pending.clear()

    def list_pending(self) -> list[Delivery]:
        return list(self._pending.values())

    def list_pending_sequences(self) -> set[int]:
        return {delivery.stream_sequence for delivery in self._pending.values()}

    def take_redelivery_count(self, consumer_sequence: int) -> int:
        """Return the number of redeliveries received since the last call, up to `consumer_sequence`."""
        count = 0
        while self._redeliveries and self._redeliveries[0] <= consumer_sequence:
            self._redeliveries.popleft()
            count += 1
        return count

    def count_missing(self, info: Json) -> int:
        """Return how many of the unacked messages in the consumer's `info` are not pending here."""
        ack_floor, last_sequence = info["ack_floor"]["stream_seq"], info["delivered"]["stream_seq"]
        local_count = sum(
            ack_floor < delivery.stream_sequence <= last_sequence for delivery in self._pending.values()
        )
        return int(info["num_ack_pending"]) - local_count

    def enable_gap_detection(self, info: Json) -> None:
        """Make `run` fail at a gap in the consumer sequences that follow the last one in `info`."""
        self._gap_detection_floor = info["delivered"]["consumer_seq"]

    def _detect_gap(self, consumer_sequence: int) -> bool:
        assert self._gap_detection_floor is not None
        assert self._puller is not None
        expected_sequence = max(self._gap_detection_floor, int(self._last_consumer_sequence)) + 1
        if consumer_sequence <= expected_sequence:
            return False
        details = f"expected {expected_sequence}, received {consumer_sequence}"
        self._puller.set_error(BrokerError(f"gap in consumer sequence of {self.consumer.name}: {details}"))
        return True

    def _receive(self, subject: bytes, ack_subject: bytes, header_block: bytes, payload: bytes) -> None:
        delivery_count, sequence, consumer_sequence, timestamp = parse_ack_subject(ack_subject)
        if self._gap_detection_floor is not None and self._detect_gap(int(consumer_sequence)):
            return
        self._last_consumer_sequence = consumer_sequence
        if delivery_count != "1":
            self._redeliveries.append(int(consumer_sequence))
        if header_block and self._skip_control_message(ack_subject, header_block, payload):
            return
        delivery_id = f"{self._id_prefix}-{sequence}-{timestamp}"
        if delivery_id in self._pending:
            # A 2.9 server can repeat a message as a first delivery, which would hide its attempt record.
            if delivery_count != "1":
                self._pending[delivery_id].ack_subject = ack_subject
            if (waiter := self._redelivery_waiters.pop(delivery_id, None)) is not None:
                waiter.set_result((parse_headers(header_block), payload))
        elif delivery_id in self._acked_ids or delivery_id in self._previous_acked_ids:
            self.ack_writer.put((ack_subject, _ACK))
        else:
            delivery = Delivery(
                subject.decode("utf-8", "surrogateescape"),
                payload,
                parse_headers(header_block) if header_block else (),
                sequence,
                int(timestamp),
                delivery_id,  # idempotency_key
                int(delivery_count),  # attempt, until AttemptTracker corrects it
                self,
                delivery_id,
                ack_subject,
            )
            if not self._pending:
                self.has_pending.set()
            self._pending[delivery_id] = delivery
            self._on_delivery(delivery)

    def _skip_control_message(self, ack_subject: bytes, header_block: bytes, payload: bytes) -> bool:
        """Settle a delete marker, or a schedule, whose message the server publishes when it is due."""
        is_schedule = self._has_schedules and b"\r\nNats-Schedule:" in header_block
        if is_schedule and self.stream.deletes_acked:
            # An ack would delete the schedule.
            self.ack_writer.put((ack_subject, _encode_nak(SCHEDULE_NAK_DELAY)))
        elif is_schedule or (not payload and b"\r\nNats-Marker-Reason:" in header_block):
            self.ack_writer.put((ack_subject, _ACK))
        else:
            return False
        return True

    async def _run_renewal_loop(self, connection: Connection) -> None:
        while True:
            if not self._pending:
                self.has_pending.clear()
                await self.has_pending.wait()
                started_at = monotonic()
            else:
                started_at = monotonic()
                await self._renew_leases(connection)
            lease = self.lease
            self._lease_expires_at = started_at + lease
            await asyncio.sleep(started_at + lease / RENEWALS_PER_LEASE - monotonic())

    async def _renew_leases(self, connection: Connection) -> None:
        """Wait for the server after each full batch, so that acks do not queue behind 100,000 renewals."""
        for batch in batched(list(self._pending.values()), RENEWAL_BATCH_SIZE, strict=False):
            commands = [
                (delivery.ack_subject, _IN_PROGRESS)
                for delivery in batch
                if delivery.delivery_id in self._pending
            ]
            if commands and len(batch) == RENEWAL_BATCH_SIZE:
                await _send_confirmed(connection, commands)
            else:
                connection.write(encode_ack_commands(commands))

    async def _poll_consumer_info(self, api: JetStreamApi) -> None:
        """Track the ack floor, where a deleted consumer is recreated. The ID cache covers later acks."""
        while True:
            await self.has_pending.wait()
            await wait_for_event(INFO_POLL_INTERVAL, self._acked_ids_full)
            self._acked_ids_full.clear()
            self._info = await self.consumer.refresh_info(api)
            if self._acked_ids:
                self._previous_acked_ids, self._acked_ids = self._acked_ids, set()
            self._check_ack_pending_limit()

    def _check_ack_pending_limit(self) -> None:
        limit = self._info["config"].get("max_ack_pending", -1)
        is_at_limit = 0 < limit <= self._info["num_ack_pending"] and self._info["num_pending"] > 0
        if is_at_limit and not self.is_at_ack_pending_limit:
            effect = "the broker sends no new message until some of them are acked"
            self._log.error("too many messages wait for a retry", limit=limit, effect=effect)
        self.is_at_ack_pending_limit = is_at_limit


def _encode_nak(delay: float) -> bytes:
    return b'%b {"delay":%d}' % (_NAK, delay * NANOSECONDS_PER_SECOND) if delay else _NAK


async def _send_confirmed(connection: Connection, commands: Sequence[_AckCommand]) -> None:
    # The server processes them in order, so the response to the last confirms them all.
    connection.write(encode_ack_commands(commands[:-1]))
    await connection.request(*commands[-1])
