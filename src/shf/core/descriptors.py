"""Detects file descriptor exhaustion, for errors that do not report it as their cause."""

import errno
import os
from contextlib import ExitStack

# A failed lookup closes the descriptors that it opened, so one free descriptor does not rule out exhaustion.
PROBE_DESCRIPTOR_COUNT = 4
EXHAUSTION_ERRNOS = errno.EMFILE, errno.ENFILE


def probe_exhaustion() -> int | None:
    """Return EMFILE or ENFILE if opening a few files fails with it now."""
    try:
        with ExitStack() as stack:
            for _ in range(PROBE_DESCRIPTOR_COUNT):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno in EXHAUSTION_ERRNOS:
            return error.errno
    return None
