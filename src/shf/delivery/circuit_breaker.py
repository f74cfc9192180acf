"""The circuit breaker: a state machine that limits the requests to one origin. It counts no attempts."""

from collections.abc import Collection
from enum import Enum, auto
from itertools import count

from shf.delivery.classification import FAILURE_THRESHOLD

INITIAL_PROBE_INTERVAL = 0.25
PROBE_INTERVAL_FACTOR = 1.5
MAX_PROBE_INTERVAL = 15.0

INITIAL_WINDOW = 2
SLOW_START_INCREMENT = 0.2
"""Slots gained per success, so that the window grows by a fifth per round trip."""

MAX_STORED_FAILURES = 4096
MAX_OVERLOAD_SCORE = 8


class BreakerState(Enum):
    CLOSED = auto()
    OPEN = auto()
    SLOW_START = auto()


class CircuitBreaker:
    """Requests are numbered by `start_request`, and each ends in exactly one `record_*` call.

    A run of failures is judged in the order in which the requests were sent. In the order of the responses,
    a few bad messages that fail faster than the good ones around them would look like an outage.
    """

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._window = float(concurrency)
        self.in_flight_numbers: set[int] = set()
        self._failed_keys: dict[int, Collection[str]] = {}
        """By request number, since the last success. Empty for a request that gave no signal."""
        self._consecutive_failure_count = 0
        self._overload_score = 0
        """Positive while failures seem to be the endpoint's, and not those of bad messages."""
        self._probe_interval = INITIAL_PROBE_INTERVAL
        self._next_probe_time = 0.0
        self.state = BreakerState.CLOSED
        self.request_count = 0
        self.probe_count = 0
        """The probes since it last opened."""

    @property
    def is_open(self) -> bool:
        return self.state is BreakerState.OPEN

    @property
    def concurrency_limit(self) -> int:
        return int(self._window)

    @property
    def in_flight_count(self) -> int:
        return len(self.in_flight_numbers)

    @property
    def free_slot_count(self) -> int:
        return 0 if self.is_open else max(0, self.concurrency_limit - len(self.in_flight_numbers))

    @property
    def is_at_slow_start_limit(self) -> bool:
        return self.state is BreakerState.SLOW_START and len(self.in_flight_numbers) >= self.concurrency_limit

    def get_probe_delay(self, now: float) -> float:
        """Return the seconds until the next probe is due. A probe that hangs does not delay the next."""
        if not self.probe_count and not self.in_flight_numbers:
            return 0
        return max(0, self._next_probe_time - now)

    def start_request(self) -> int:
        self.request_count = request_number = self.request_count + 1
        self.in_flight_numbers.add(request_number)
        return request_number

    def start_probe(self, now: float) -> int:
        self.probe_count += 1
        self._next_probe_time = now + self._probe_interval
        self._probe_interval = min(MAX_PROBE_INTERVAL, self._probe_interval * PROBE_INTERVAL_FACTOR)
        return self.start_request()

    def start_untracked_request(self) -> int:
        """Number a request that takes no slot of the window, and whose failure does not open the breaker."""
        self.request_count += 1
        return self.request_count

    def expedite_probe(self, probe_time: float) -> None:
        """Make the next probe due by `probe_time`, and do not lengthen the interval for the last one."""
        self._next_probe_time = min(self._next_probe_time, probe_time)
        self._probe_interval = max(INITIAL_PROBE_INTERVAL, self._probe_interval / PROBE_INTERVAL_FACTOR)

    def record_success(self, request_number: int) -> None:
        self.in_flight_numbers.discard(request_number)
        if self._failed_keys:
            self._failed_keys.clear()
            self._consecutive_failure_count = 0
        if self.state is not BreakerState.CLOSED:
            if self.is_open:
                self._close(request_number)
            self._set_window(self._window + SLOW_START_INCREMENT)

    def record_response(self, request_number: int) -> None:
        """Record an unhealthy response that shows neither an outage nor a recovery."""
        self.record_no_signal(request_number)
        if self.is_open and request_number > self.request_count - self.probe_count:
            self._close(request_number)

    def record_no_signal(self, request_number: int) -> None:
        self._store_failure(request_number, ())

    def record_failure(self, request_number: int, keys: Collection[str], now: float) -> None:
        """Open if this completes a run of `FAILURE_THRESHOLD` different message `keys`."""
        if not self._store_failure(request_number, keys):
            return
        self._consecutive_failure_count += 1
        is_slow_start = self.state is BreakerState.SLOW_START
        if self._is_in_failure_run(request_number):
            self.open(now)
        # One failure alone is too often a bad message.
        elif self._consecutive_failure_count == 2 and self._overload_score > 0 and is_slow_start:
            self._set_window(max(INITIAL_WINDOW, self._window / 2))

    def record_retry_result(self, *, is_success: bool) -> None:
        """A retry that succeeds shows that its failure was the endpoint's; a poison message, the opposite."""
        score = self._overload_score + (1 if is_success else -1)
        self._overload_score = max(-MAX_OVERLOAD_SCORE, min(score, MAX_OVERLOAD_SCORE))

    def record_unreachable(self, request_number: int, now: float) -> None:
        self.in_flight_numbers.discard(request_number)
        self.open(now)

    def open(self, now: float) -> None:
        if not self.is_open:
            self.state = BreakerState.OPEN
            self._failed_keys.clear()
            self.probe_count = self._consecutive_failure_count = 0
            self._probe_interval = INITIAL_PROBE_INTERVAL
            self._next_probe_time = now + INITIAL_PROBE_INTERVAL

    def inherit_state(self, previous: CircuitBreaker, now: float) -> None:
        """Continue from the breaker of the worker that this one replaces. The probe schedule restarts."""
        if previous.is_open:
            self.open(now)
        elif previous.state is BreakerState.SLOW_START:
            self._set_window(previous._window)

    def _store_failure(self, request_number: int, keys: Collection[str]) -> bool:
        is_tracked = request_number in self.in_flight_numbers
        self.in_flight_numbers.discard(request_number)
        if not is_tracked or self.is_open:
            return False
        if len(self._failed_keys) >= MAX_STORED_FAILURES:
            self._failed_keys.clear()
        self._failed_keys[request_number] = keys
        return True

    def _is_in_failure_run(self, request_number: int) -> bool:
        run_keys: set[str] = set()
        for step in -1, 1:
            for number in count(request_number, step):
                if (keys := self._failed_keys.get(number)) is None:
                    break
                run_keys.update(keys)
                if len(run_keys) >= FAILURE_THRESHOLD:
                    return True
        return False

    def _close(self, request_number: int) -> None:
        if self.probe_count > 1:
            self._overload_score = MAX_OVERLOAD_SCORE
        # Older requests are probably hanging, and would occupy the whole window until their timeout.
        self.in_flight_numbers = {number for number in self.in_flight_numbers if number > request_number}
        # Newer ones show the endpoint's capacity: a spurious opening costs little, overload halves it.
        self._set_window(max(INITIAL_WINDOW, len(self.in_flight_numbers) / 2))

    def _set_window(self, window: float) -> None:
        self._window = min(window, self._concurrency)
        self.state = BreakerState.CLOSED if window >= self._concurrency else BreakerState.SLOW_START
