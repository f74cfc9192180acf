"""Compresses request bodies."""

import asyncio
from collections.abc import Callable
from functools import partial
lazy from compression import gzip, zstd

from shf.core.models import DeliveryResult
from shf.http.headers import has_header
from shf.http.request import Request, SendRequest

# The fastest level, since all subscriptions share one thread.
GZIP_LEVEL = 1
MIN_THREADED_BYTES = 256 * 1024


def add_compression(send: SendRequest, coding: str) -> SendRequest:
    """Wrap `send` to compress each body that is neither empty nor encoded by its publisher."""
    compress: Callable[[bytes], bytes] = zstd.compress
    if coding == "gzip":
        compress = partial(gzip.compress, compresslevel=GZIP_LEVEL, mtime=0)

    async def send_compressed(request: Request) -> DeliveryResult:
        body = request.body
        if body and not has_header(request.headers, "content-encoding"):
            is_large = len(body) >= MIN_THREADED_BYTES
            request.body = await asyncio.to_thread(compress, body) if is_large else compress(body)
            request.headers.append(("Content-Encoding", coding))
        return await send(request)

    return send_compressed
