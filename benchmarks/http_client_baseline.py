"""Posts 512 bytes at concurrency 64 with no broker, and prints requests/s. Arguments: CLIENT URL SECONDS"""

import asyncio
import sys
import time

import httpx

from benchmarks.http_sender import create_shf_sender
from shf.daemon import process

BODY = bytes(512)
# The same number and size of headers as in a delivery.
HEADERS = {
    "stan-subject": "orders-0a1b2c3d",
    "stan-sequence": "123456",
    "stan-seq": "123456",
    "stan-timestamp": "1800000000000000000",
    "idempotency-key": "0a1b2c3d4e5f-123456-1800000000000000000",
    "shf-attempt": "1",
}


def create_httpx_sender(url, headers):
    client = httpx.AsyncClient(trust_env=False, limits=httpx.Limits(max_keepalive_connections=64), timeout=30)
    return lambda body: client.post(url, content=body, headers=headers)


async def main(client_name, url, seconds):
    post = {"httpx": create_httpx_sender, "shf": create_shf_sender}[client_name](url, list(HEADERS.items()))
    start_time = time.monotonic()

    async def run_request_loop():
        count = 0
        while time.monotonic() - start_time < float(seconds):
            await post(BODY)
            count += 1
        return count

    counts = await asyncio.gather(*(run_request_loop() for _ in range(64)))
    print(sum(counts) / (time.monotonic() - start_time))


if __name__ == "__main__":
    process.run(main(*sys.argv[1:]))
