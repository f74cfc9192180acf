"""A minimal aio-pika forwarder: consume, post with shf's HTTP client, ack."""

import asyncio
import sys

import aio_pika
import uvloop

from benchmarks.http_sender import create_shf_sender


async def forward_messages(broker_url, queue_name, endpoint, concurrency):
    post = create_shf_sender(endpoint)
    semaphore = asyncio.Semaphore(int(concurrency))

    async def deliver_message(message):
        async with semaphore:
            response = await post(message.body)
        await (message.ack() if response.status < 300 else message.nack())

    async with await aio_pika.connect(broker_url) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=max(256, int(concurrency)))
        queue = await channel.get_queue(queue_name)
        await queue.consume(deliver_message)
        await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(forward_messages(*sys.argv[1:]))
