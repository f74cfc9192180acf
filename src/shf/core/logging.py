"""Configures structlog, and rate-limits repeated log lines."""

import atexit
import io
import logging
import os
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from shf.core.encoding import escape_unprintable
from shf.core.log_writer import LogWriter

_writer: LogWriter | None = None


def configure_logging(level: str, log_format: str) -> None:
    """Set up structlog, and route `sys.stderr` through a LogWriter for the rest of the process."""
    global _writer
    # sys.stderr is None if descriptor 2 was closed at start-up; a socket may get that number later.
    descriptor = sys.stderr.fileno() if sys.stderr else os.open(os.devnull, os.O_WRONLY)
    is_terminal = os.isatty(descriptor)
    processors: list[Processor] = [structlog.processors.add_log_level, _sanitize_fields]
    if log_format == "json" or (log_format == "auto" and not is_terminal):
        processors += [
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    else:
        processors += [
            structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S", utc=False),
            # The default formatter prints local variables, which contain payloads and secrets.
            structlog.dev.ConsoleRenderer(
                colors=is_terminal,
                sort_keys=False,
                pad_event_to=20,
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ]
    _writer = LogWriter(descriptor, partial(_format_drop_notice, processors))
    # asyncio's logger, warnings, tracebacks and click all write to sys.stderr.
    encoding = sys.stderr.encoding if sys.stderr else "utf-8"
    sys.stderr = io.TextIOWrapper(_writer, encoding, "backslashreplace", line_buffering=True)
    atexit.register(_restore_stderr)
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    silence_libraries()


def flush_logs() -> bool:
    """Write the buffered lines. Return False if stderr stalls or fails. Call this before `os._exit`."""
    return _writer is None or _writer.drain()


def get_dropped_line_count() -> int:
    return _writer.dropped_line_count if _writer else 0


def _restore_stderr() -> None:
    # The writer thread does not run during interpreter finalization, which can still print warnings.
    if flush_logs():
        sys.stderr = sys.__stderr__


def _format_drop_notice(processors: list[Processor], count: int) -> bytes:
    # Not the configured logger: it would filter by level, and append to the buffer instead of at the gap.
    logger = structlog.BoundLogger(structlog.ReturnLogger(), processors, {})
    return f"{logger.warning('log lines dropped', count=count)}\n".encode()


def silence_libraries() -> None:
    """Discard client libraries' logs, which contain URLs and frames. shf logs their exceptions itself."""
    logging.getLogger().addHandler(logging.NullHandler())
    handler = logging.StreamHandler()
    # aiofastnet raises a close during a TLS handshake, and also logs it, with a class as its exception.
    handler.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], type)))
    logging.getLogger("asyncio").addHandler(handler)


def _sanitize_fields(_logger: WrappedLogger, _level: str, event: EventDict) -> EventDict:
    return {
        key: escape_unprintable(value) if isinstance(value, str) else value
        for key, value in event.items()
        if value is not None
    }


@dataclass(slots=True)
class _TokenBucket:
    token_count: float
    refilled_at: float
    suppressed_count: int = 0


class LogRateLimiter:
    """A token bucket for each key: allows `burst` log lines, and then one every `interval` seconds."""

    def __init__(self, burst: int, interval: float) -> None:
        self._burst = burst
        self._interval = interval
        self._buckets: dict[Hashable, _TokenBucket] = {}

    def try_acquire(self, key: Hashable, now: float) -> int | None:
        """Return None to suppress this line, or else the number suppressed since the last one for `key`."""
        bucket = self._buckets.setdefault(key, _TokenBucket(self._burst, now))
        refill_count = (now - bucket.refilled_at) / self._interval
        bucket.token_count = min(self._burst, bucket.token_count + refill_count)
        bucket.refilled_at = now
        if bucket.token_count < 1:
            bucket.suppressed_count += 1
            return None
        bucket.token_count -= 1
        suppressed_count, bucket.suppressed_count = bucket.suppressed_count, 0
        return suppressed_count
