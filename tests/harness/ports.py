"""Loopback ports that stay reserved while their server is stopped."""

import collections
import random
import socket

HOST = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection takes the port of a stopped server.
_PORT_RANGE = range(12000, 25000)
_MAX_ATTEMPTS = 100
_MAX_RESERVATION_COUNT = 256
_reservations = collections.deque()
_random = random.SystemRandom()  # parallel workers may use the same global seed


def get_free_port():
    """Return a free TCP port. The UDP port of the same number stays bound, so that parallel runs skip it."""
    for port in _random.sample(_PORT_RANGE, _MAX_ATTEMPTS):
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        if len(_reservations) > _MAX_RESERVATION_COUNT:
            _reservations.popleft().close()
        return port
    raise RuntimeError(f"no free port on {HOST} in {_PORT_RANGE} after {_MAX_ATTEMPTS} attempts")
