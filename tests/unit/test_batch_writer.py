"""When `BatchWriter` sends its items."""

import asyncio

from shf.brokers.buffers import BatchWriter


def test_batch_writer_delays_single_item_after_recent_batch_until_flush():
    async def collect_batches():
        writer, sent_batches = BatchWriter(linger=3600), asyncio.Queue()
        async with asyncio.timeout(30):
            run_task = asyncio.create_task(writer.run(sent_batches.put))
            writer.put("first")
            first_batch = await sent_batches.get()
            for item in "second", "third":
                writer.put(item)
                await asyncio.sleep(0)
            await writer.flush()
        run_task.cancel()
        return first_batch, sent_batches.get_nowait()

    assert asyncio.run(collect_batches()) == (["first"], ["second", "third"])
