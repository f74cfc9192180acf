"""Polling helpers. Timeouts are long, because only a failing test reaches them."""

import inspect
import time

DEFAULT_TIMEOUT = 30


def wait_until(condition, description=None, *, timeout=DEFAULT_TIMEOUT, state=None):
    """Return the first truthy value of `condition()`. After `timeout` seconds, fail and report `state()`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    interval = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            details = f"; last state: {state()}" if state else ""
            raise AssertionError(
                f"timeout after {timeout} s waiting for {description or _get_source(condition)}{details}"
            )
        time.sleep(interval)
        interval = min(interval * 1.5, 0.05)
    return value


def holds_for_duration(condition, seconds):
    """Return whether `condition()` stays true for `seconds`. Use it to assert that nothing happens."""
    deadline = time.monotonic() + seconds
    while condition():
        if time.monotonic() > deadline:
            return True
        time.sleep(0.05)
    return False


def _get_source(function):
    try:
        return f"`{inspect.getsource(function).strip()}`"
    except OSError, TypeError:
        return repr(function)
