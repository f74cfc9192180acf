"""How far to fetch ahead while a circuit breaker is open."""

from shf.delivery.deferred import MAX_DEFERRED_COUNT

INITIAL_STEP = 32


class Lookahead:
    """Reaches twice as far with each probe, up to `MAX_DEFERRED_COUNT` messages in one outage."""

    def __init__(self) -> None:
        self.demand = 0
        """How many more messages to fetch."""
        self._step = 0
        self._budget = MAX_DEFERRED_COUNT

    def reset(self) -> None:
        self.demand = self._step = 0
        self._budget = MAX_DEFERRED_COUNT

    def extend(self, held_count: int) -> None:
        # The budget can be exhausted while `held_count` is low, where large messages had to be evicted.
        budget = max(self._budget, min(INITIAL_STEP, MAX_DEFERRED_COUNT - held_count))
        self._step = min(max(2 * self._step, INITIAL_STEP), budget)
        self._budget = max(0, self._budget - self._step)
        self.demand = min(self.demand + self._step, MAX_DEFERRED_COUNT)

    def record_arrival(self, message_count: int) -> None:
        self.demand = max(0, self.demand - message_count)
