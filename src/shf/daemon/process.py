"""Tunes the process for throughput, and runs the event loop."""

import asyncio
import gc
import resource
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop

from shf.brokers.buffers import MAX_PREFETCH_BYTES


def run[T](main: Coroutine[Any, Any, T]) -> T:
    """Run `main` like `asyncio.run`, after tuning the collector, the allocator and the file limit."""
    gc.freeze()
    raise_file_limit()
    _raise_malloc_thresholds()
    return uvloop.run(_run_with_exit_handlers(main))


async def _run_with_exit_handlers[T](main: Coroutine[Any, Any, T]) -> T:
    """Exit on a signal until the daemon installs its handlers. SystemExit also stops an embedded server."""
    for stop_signal in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(stop_signal, sys.exit)
    return await main


def _raise_malloc_thresholds() -> None:
    """Stop glibc from returning each large payload's pages to the kernel, only to fault in new ones.

    Freeing a block raises the mmap threshold to its size, and the trim threshold to twice that: mallopt(3).
    """
    bytes(MAX_PREFETCH_BYTES)


def raise_file_limit() -> None:
    """Raise the soft RLIMIT_NOFILE, usually 1,024, to the hard limit: a request in flight needs a socket."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
