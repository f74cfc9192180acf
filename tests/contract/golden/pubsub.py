"""A raw publish/subscribe client on each broker, for heartbeats and the NATS presence subject."""

import asyncio
import contextlib
import json
import threading
import time

import aiormq
import nats
import redis.asyncio

from tests.harness import wait_until

HEARTBEAT_TOPICS = {"nats": "_SHF.heartbeats._", "redis": "shf:heartbeats:0", "rabbitmq": "shf.heartbeats"}
# Half the released interval, so that a stall of the test process is not taken for a dead replica.
REPUBLISH_INTERVAL = 0.25


class Subscriber:
    """Subscribes to `topic`, by default the heartbeat topic, on a background thread while inside `with`."""

    def __init__(self, broker, topic=None):
        self.messages = []  # (time.monotonic() on arrival, body)
        self._open_topic = _TOPIC_OPENERS[broker.name]
        self._url = broker.build_config()[broker.name]["url"]
        self._topic = topic or HEARTBEAT_TOPICS[broker.name]
        self._outgoing_body = None
        self._subscribed = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run_publish_loop()), daemon=True)

    def __enter__(self):
        self._thread.start()
        wait_until(self._subscribed.is_set, f"the subscription to {self._topic}")
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join()

    def start_publishing(self, body):
        """Publish the string `body` every REPUBLISH_INTERVAL seconds."""
        self._outgoing_body = body

    def get_heartbeats(self, *, is_response):
        """Return (arrival time, body) of other replicas' heartbeats whose `answer` field is `is_response`."""
        return [
            (arrival_time, body)
            for arrival_time, body in list(self.messages)
            if body != self._outgoing_body and json.loads(body)["answer"] is is_response
        ]

    def _record_message(self, body):
        self.messages.append((time.monotonic(), body.decode()))

    async def _run_publish_loop(self):
        async with self._open_topic(self._url, self._topic, self._record_message) as publish:
            self._subscribed.set()
            while not await asyncio.to_thread(self._closed.wait, REPUBLISH_INTERVAL):
                if self._outgoing_body:
                    await publish(self._outgoing_body.encode())


@contextlib.asynccontextmanager
async def _open_nats_subject(url, subject, on_message):
    async def handle_message(message):
        on_message(message.data)

    async with await nats.connect(url) as connection:
        await connection.subscribe(subject, cb=handle_message)
        await connection.flush()
        yield lambda body: connection.publish(subject, body)


@contextlib.asynccontextmanager
async def _open_redis_channel(url, channel, on_message):
    async def run_receive_loop(subscription):
        async for message in subscription.listen():
            on_message(message["data"])

    async with redis.asyncio.from_url(url, protocol=2) as client, client.pubsub() as subscription:
        await subscription.subscribe(channel)
        await subscription.get_message(timeout=None)  # the confirmation
        async with asyncio.TaskGroup() as task_group:
            receiver = task_group.create_task(run_receive_loop(subscription))
            yield lambda body: client.publish(channel, body)
            receiver.cancel()


@contextlib.asynccontextmanager
async def _open_rabbitmq_exchange(url, exchange, on_message):
    url = url[0] if isinstance(url, list) else url  # any node of a cluster

    async def handle_message(message):
        on_message(message.body)

    async with aiormq.connect(url) as connection:
        channel = await connection.channel()
        # As the released version declares it: RabbitMQ rejects a later declaration that differs.
        await channel.exchange_declare(exchange, exchange_type="fanout", durable=True)
        queue = (await channel.queue_declare(exclusive=True)).queue
        await channel.queue_bind(queue, exchange)
        await channel.basic_consume(queue, handle_message, no_ack=True)
        yield lambda body: channel.basic_publish(body, exchange=exchange)


_TOPIC_OPENERS = {
    "nats": _open_nats_subject,
    "redis": _open_redis_channel,
    "rabbitmq": _open_rabbitmq_exchange,
}
