"""Consumes a subscription's replay stream, and restores each record to its original message."""

from collections.abc import Callable

from structlog.typing import FilteringBoundLogger

from shf.brokers import record
from shf.brokers.buffers import BatchWriter
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.consumer_api import get_consumer_name
from shf.brokers.nats.delivery import Delivery
from shf.brokers.nats.durable_consumer import DurableConsumer
from shf.brokers.nats.internal_streams import StreamKind
from shf.brokers.nats.record_stream import ChunkedRecordStream, parse_chunk_sequences
from shf.brokers.nats.session import ConsumerSession
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel

CORRUPT_RECORD_RETRY_DELAY = 300.0


class ReplayReader:
    def __init__(
        self,
        subscription: SubscriptionConfig,
        on_delivery: Callable[[Delivery], None],
        on_idle: Callable[[], None],
        log: FilteringBoundLogger,
    ) -> None:
        self.stream = ChunkedRecordStream(StreamKind.REPLAYS, subscription)
        consumer = DurableConsumer(
            get_consumer_name(subscription), [self.stream.record_subject], subscription.lease
        )
        self.session = ConsumerSession("replay", consumer, self._receive, on_idle, log)
        self.acked_chunks: BatchWriter[int] = BatchWriter()
        """The sequences of continuation chunks to delete. An ack removes only a record's first chunk."""
        self._on_delivery = on_delivery
        self._on_idle = on_idle
        self._log = log
        self._assembly_queue: BatchWriter[Delivery] = BatchWriter()
        self._unassembled: set[Delivery] = set()

    async def connect(self, api: JetStreamApi, replica_count: int) -> None:
        await self.session.connect(api, await self.stream.ensure(api, replica_count))

    def request_batch(self, count: int) -> None:
        if not self._unassembled:
            self.session.request_batch(count)

    async def run(self, api: JetStreamApi) -> None:
        async def assemble_records(deliveries: list[Delivery]) -> None:
            for delivery in filter(self._unassembled.__contains__, deliveries):
                try:
                    data = await self.stream.assemble_record(api, delivery.payload, delivery.chunk_sequences)
                    self._deliver_original(delivery, data)
                except record.CorruptRecordError as error:
                    self._nak_corrupt_record(delivery, error)
                self._unassembled.remove(delivery)
            self._on_idle()

        async def delete_chunks(sequences: list[int]) -> None:
            # Until its ack is confirmed, a replay can be redelivered and need its chunks.
            await self.session.ack_writer.flush()
            await self.stream.delete_messages(api, sequences)

        await gather_or_cancel(
            [
                self.session.run(api),
                self._assembly_queue.run(assemble_records),
                self.acked_chunks.run(delete_chunks),
            ]
        )

    def _receive(self, delivery: Delivery) -> None:
        try:
            delivery.chunk_sequences = parse_chunk_sequences(delivery.headers)
            if delivery.chunk_sequences:
                self._unassembled.add(delivery)
                self._assembly_queue.put(delivery)
            else:
                self._deliver_original(delivery, delivery.payload)
        except record.CorruptRecordError as error:
            self._nak_corrupt_record(delivery, error)

    def _deliver_original(self, delivery: Delivery, data: bytes) -> None:
        record.restore_original_message(delivery, data)
        self._on_delivery(delivery)

    def _nak_corrupt_record(self, delivery: Delivery, error: record.CorruptRecordError) -> None:
        self._log.error("replay cannot be read", cause=str(error), stream=self.stream.name)
        self.session.nak(delivery, CORRUPT_RECORD_RETRY_DELAY)
