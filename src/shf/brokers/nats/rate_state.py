"""A subscription's rate state: the only message of a stream that the first `save` creates."""

from shf.brokers.base import RateStateStore
from shf.brokers.nats.api import ApiProvider
from shf.brokers.nats.internal_streams import SingleValueStream, StreamKind
from shf.brokers.nats.streams import StreamManager
from shf.config import SubscriptionConfig


class NatsRateStateStore(RateStateStore):
    def __init__(
        self, subscription: SubscriptionConfig, get_api: ApiProvider, streams: StreamManager
    ) -> None:
        self._subscription = subscription
        self._get_api = get_api
        self._streams = streams
        self._stream = SingleValueStream(StreamKind.RATE_STATE, subscription.storage_id)

    async def load(self) -> bytes | None:
        message = await self._stream.get(await self._get_api())
        return None if message is None else message.data

    async def save(self, value: bytes) -> None:
        api = await self._get_api()
        if await self._stream.get_info(api) is None:
            await self._stream.create(api, await self._streams.get_replica_count(api, self._subscription))
        await self._stream.put(api, value)
