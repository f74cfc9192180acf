"""Reports that the event loop is responsive, to systemd or to a container's health check."""

import asyncio
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_PING_INTERVAL = 5.0
PINGS_PER_TIMEOUT = 3


def notify_systemd(state: str) -> None:
    """Send `state` with the sd_notify protocol, if $NOTIFY_SOCKET is set."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError):
            address = f"\0{address[1:]}" if address.startswith("@") else address
            _get_notify_socket().sendto(state.encode(), address)


@cache
def _get_notify_socket() -> socket.socket:
    """Return a socket that stays open: systemd would kill a daemon with no descriptor left for a ping."""
    notify_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    notify_socket.setblocking(False)
    return notify_socket


async def run_watchdog() -> None:
    """Ping systemd's watchdog and touch $SHF_ALIVE_FILE until cancelled. Return if neither is configured."""
    watchdog_timeout = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6
    liveness_file = os.environ.get("SHF_ALIVE_FILE")
    interval = min(MAX_PING_INTERVAL, watchdog_timeout / PINGS_PER_TIMEOUT or MAX_PING_INTERVAL)
    while watchdog_timeout or liveness_file:
        if watchdog_timeout:
            notify_systemd("WATCHDOG=1")
        if liveness_file:
            with suppress(OSError):  # The failing health check reports it.
                Path(liveness_file).touch()  # noqa: ASYNC240 (a thread would cost more than the call)
        await asyncio.sleep(interval)
