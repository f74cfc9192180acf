"""A subscription's history: a stream with one subject for each bucket."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import override

from shf.brokers.errors import BrokerError
from shf.brokers.history import HistoryStore
from shf.brokers.nats.api import ApiError, ApiProvider, JetStreamApi
from shf.brokers.nats.codec import NANOSECONDS_PER_SECOND, Json
from shf.brokers.nats.ephemeral_consumer import read_pages
from shf.brokers.nats.internal_streams import InternalStream, StreamKind
from shf.brokers.nats.streams import StreamManager
from shf.config import SubscriptionConfig
from shf.core.encoding import encode
from shf.core.timestamps import format_timestamp


class HistoryStream(InternalStream):
    def __init__(self, subscription: SubscriptionConfig) -> None:
        super().__init__(StreamKind.HISTORY, subscription.storage_id)
        assert subscription.history is not None
        self._max_bytes = subscription.history.max_bytes
        self._limits = {
            "max_age": round(subscription.history.keep * NANOSECONDS_PER_SECOND),
            "max_bytes": self._max_bytes,
        }

    @property
    @override
    def sample_subjects(self) -> list[str]:
        return [self.get_subject("records.0")]

    def get_subject(self, bucket: str) -> str:
        return f"{self._base_subject}.{bucket}"

    async def ensure(self, api: JetStreamApi, replica_count: int) -> None:
        # The server rejects a duplicate_window that is longer than max_age.
        overrides = self._limits | {"discard": "old", "duplicate_window": NANOSECONDS_PER_SECOND}
        if (info := await self.get_info(api)) is None:
            await self._create(api, self.get_subject(">"), replica_count, self._max_bytes, overrides)
        elif not self._limits.items() <= info["config"].items():
            await self.update_config(api, info["config"] | overrides)


class NatsHistoryStore(HistoryStore):
    def __init__(
        self, subscription: SubscriptionConfig, get_api: ApiProvider, streams: StreamManager
    ) -> None:
        self._subscription = subscription
        self._get_api = get_api
        self._streams = streams
        self._stream = HistoryStream(subscription)
        self._is_ready = False

    async def append(self, blocks: Sequence[tuple[str, bytes]]) -> None:
        api = await self._get_api()
        try:
            if not self._is_ready:
                await self._stream.ensure(api, await self._streams.get_replica_count(api, self._subscription))
                self._is_ready = True
            requests = [(encode(self._stream.get_subject(bucket)), block, b"") for bucket, block in blocks]
            for response in await api.request_many(requests):
                if isinstance(response, ApiError):
                    raise response
        except BrokerError:
            self._is_ready = False
            raise

    def read_bucket(self, bucket: str) -> AsyncGenerator[list[bytes]]:
        return self._read({"filter_subject": self._stream.get_subject(bucket)})

    def scan(self, kind: str, since: int) -> AsyncGenerator[list[bytes]]:
        start = {"deliver_policy": "by_start_time", "opt_start_time": format_timestamp(since)}
        return self._read({"filter_subject": self._stream.get_subject(f"{kind}.*")} | start)

    async def _read(self, config: Json) -> AsyncGenerator[list[bytes]]:
        if (info := await self._stream.get_info(await self._get_api())) is None:
            return
        last_sequence = info["state"]["last_seq"]
        async with aclosing(read_pages(self._get_api, self._stream.name, config, last_sequence)) as pages:
            async for page in pages:
                yield [message.data for message in page]
