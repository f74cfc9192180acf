"""Writes the log from a thread, so that a stalled or failing stderr cannot block or crash the event loop.

O_NONBLOCK is not an alternative: it has no effect on files, and it changes the descriptor for every process
that shares it.
"""

import io
import os
import select
import threading
from collections import deque
from collections.abc import Buffer, Callable
from time import monotonic

MAX_BUFFER_BYTES = 2 * 2**20
# A full buffer blocks the caller until BACKPRESSURE_BYTES are written. A reader that needs more than
# BACKPRESSURE_TIMEOUT seconds for them counts as stalled, and lines are dropped until the buffer is empty.
BACKPRESSURE_BYTES = 128 * 1024
BACKPRESSURE_TIMEOUT = 0.25
DRAIN_STALL_TIMEOUT = 1.0
DRAIN_TIMEOUT = 5.0
RETRY_INTERVAL = 1.0


class LogWriter(io.RawIOBase):
    """A bounded FIFO in front of `descriptor`. `format_drop_notice(count)` returns the line for a gap."""

    def __init__(self, descriptor: int, format_drop_notice: Callable[[int], bytes]) -> None:
        self._descriptor = descriptor
        self._format_drop_notice = format_drop_notice
        self._condition = threading.Condition()
        self._lines: deque[bytes] = deque()
        self._buffered_bytes = 0
        self._is_writing = False
        self._ends_mid_line = False
        # Counts of dropped lines: those after the buffered lines, and those before them that await a notice.
        self._overflow_count = 0
        self._unreported_count = 0
        self.dropped_line_count = 0
        threading.Thread(target=self._run_write_loop, name="log writer", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Buffer, /) -> int:
        line = bytes(data)
        with self._condition:
            if self._overflow_count or not self._wait_for_capacity():
                line_count = line.count(b"\n")
                self._overflow_count += line_count
                self.dropped_line_count += line_count
            elif line:
                self._lines.append(line)
                self._buffered_bytes += len(line)
            self._condition.notify_all()
        return len(line)

    def drain(self) -> bool:
        """Wait while the buffer is being written. Return whether the descriptor is keeping up."""
        deadline = monotonic() + DRAIN_TIMEOUT
        with self._condition:
            while self._lines or self._overflow_count or self._is_writing:
                timeout = min(DRAIN_STALL_TIMEOUT, deadline - monotonic())
                if timeout <= 0 or not self._condition.wait(timeout):
                    return False
            return not self._unreported_count

    def _wait_for_capacity(self) -> bool:
        return self._buffered_bytes < MAX_BUFFER_BYTES or self._condition.wait_for(
            lambda: self._buffered_bytes <= MAX_BUFFER_BYTES - BACKPRESSURE_BYTES, BACKPRESSURE_TIMEOUT
        )

    def _run_write_loop(self) -> None:
        while True:
            with self._condition:
                timeout = RETRY_INTERVAL if self._unreported_count else None
                self._condition.wait_for(lambda: self._lines or self._overflow_count, timeout)
                if not (chunk := self._pop_chunk()):
                    self._unreported_count += self._overflow_count
                    self._overflow_count = 0
                self._is_writing = True
            if self._unreported_count and not self._write(self._format_drop_notice(self._unreported_count)):
                self._unreported_count = 0
            unwritten = chunk if self._unreported_count else self._write(chunk)
            with self._condition:
                line_count = unwritten.count(b"\n")
                self._unreported_count += line_count
                self.dropped_line_count += line_count
                self._buffered_bytes -= len(chunk)
                self._is_writing = False
                self._condition.notify_all()

    def _pop_chunk(self) -> bytes:
        # A pipe takes up to PIPE_BUF bytes atomically, so other writers cannot split a line.
        chunk = b""
        while self._lines and (not chunk or len(chunk) + len(self._lines[0]) <= select.PIPE_BUF):
            chunk += self._lines.popleft()
        return chunk

    def _write(self, data: bytes) -> bytes:
        """Return the suffix of `data` that an error left unwritten."""
        if self._ends_mid_line and self._unreported_count:
            data = b"\n" + data  # Terminates the line that a full disk truncated.
        while data:
            try:
                byte_count = os.write(self._descriptor, data)
            except BlockingIOError:  # Another process set O_NONBLOCK.
                select.select([], [self._descriptor], [])
            except OSError:
                break
            else:
                self._ends_mid_line = not data.endswith(b"\n", 0, byte_count)
                data = data[byte_count:]
        return data
