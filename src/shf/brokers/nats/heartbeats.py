"""Broadcasts heartbeats between processes over core NATS, which stores nothing."""

import asyncio
from collections.abc import Callable

from shf.brokers.errors import MessageTooLargeError
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import encode_publish
from shf.core.concurrency import gather_or_cancel
from shf.core.encoding import encode


def get_heartbeat_subject(api: JetStreamApi) -> str:
    return f"_SHF.heartbeats.{api.scope}"


async def exchange_heartbeats(
    api: JetStreamApi, outgoing: asyncio.Queue[bytes], on_heartbeat: Callable[[bytes], None]
) -> None:
    connection = api.connection
    subject = encode(get_heartbeat_subject(api))

    def on_message(_subject: bytes, _reply_subject: bytes, _header_block: bytes, payload: bytes) -> None:
        on_heartbeat(payload)

    async def run_send_loop() -> None:
        while True:
            payload = await outgoing.get()
            # The server would close the connection, which all subscriptions share.
            if len(payload) > (limit := connection.client.max_payload):
                raise MessageTooLargeError(
                    f"a heartbeat of {len(payload)} bytes exceeds the server's max_payload of {limit}"
                )
            connection.write(encode_publish(subject, b"", b"", payload))

    await gather_or_cancel([connection.run_subscription(subject, on_message), run_send_loop()])
