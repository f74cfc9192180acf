"""The messages that wait for one origin's circuit breaker, and the search for a good one among them."""

import random
from collections import deque
from collections.abc import Callable

from shf.core.lru_cache import LruCache
from shf.core.models import Message
from shf.delivery.batch import Batch
from shf.delivery.classification import is_suspect
from shf.delivery.payloads import MAX_LOADED_BYTES, LoadedMessages, PayloadLoader

MAX_DEFERRED_COUNT = 12_000
"""Enough to get past a run of 10,000 bad messages."""
MAX_RETRY_COUNT = 10_000
PROBES_PER_FAILED_MESSAGE = 4


class DeferredMessages:
    """A long run of bad messages looks like an outage, so a probe is the newest message, far ahead.

    If it succeeds, the messages that it skipped are suspect: the run ends somewhere among them. They are
    sent newest first, and in order again as soon as the oldest of them succeeds too.

    Beyond `MAX_LOADED_BYTES` only handles are kept. What cannot be kept goes to `evict`.
    """

    def __init__(self, payloads: PayloadLoader, evict: Callable[[Message], None], rng: random.Random) -> None:
        self._payloads = payloads
        self._evict = evict
        self._rng = rng
        self._queued: deque[Message] = deque()
        """Unsent, and not skipped."""
        self._skipped: list[Message] = []
        """Unsent, and older than a probe."""
        self._failed: deque[Message] = deque()
        self._skipped_indexes: dict[Message, int] = {}
        """For those in flight: from which index on `_skipped` is no longer suspect if they succeed."""
        self._overflowed_keys: LruCache[None] = LruCache()
        """Evicted at `MAX_DEFERRED_COUNT`. When they return, they must not displace newer messages."""
        self._loaded = LoadedMessages()
        self._can_unload = True
        self.pending_count = 0

    @property
    def queued_count(self) -> int:
        return len(self._queued)

    @property
    def has_skipped(self) -> bool:
        return bool(self._skipped)

    @property
    def has_suspect_next(self) -> bool:
        """Whether `take_next` would return a message that may hang or is likely to fail."""
        return bool(self._skipped or (self._failed and is_suspect(self._failed[0])))

    @property
    def has_retry_next(self) -> bool:
        """Whether `take_next` would return an ordinary retry."""
        return bool(self._failed) and not self.has_suspect_next

    @property
    def is_full_of_retries(self) -> bool:
        """Whether fetching past more retries would only evict them again."""
        if not self._failed:
            return False
        share = len(self._failed) / (len(self._failed) + len(self._skipped) + len(self._queued))
        is_memory_full = not self._can_unload and share * self._loaded.byte_count >= MAX_LOADED_BYTES / 2
        return is_memory_full or share * self.pending_count >= MAX_RETRY_COUNT

    def get_oldest(self) -> Message:
        """Return the oldest of the messages at the front of each queue."""
        fronts = [queue[0] for queue in (self._failed, self._skipped, self._queued) if queue]
        return min(fronts, key=lambda message: message.timestamp or 0)

    def add(self, message: Message) -> bool:
        """Return whether `message` is new: it has neither failed nor overflowed before."""
        has_overflowed = message.idempotency_key in self._overflowed_keys
        if has_overflowed and self.pending_count >= MAX_DEFERRED_COUNT and not message.is_unloaded:
            self._evict(message)
            return False
        is_new = message.failures is None and not has_overflowed
        (self._queued if is_new else self._failed).append(message)
        self._record_added(message)
        # The newest message keeps its payload, as it is the next probe.
        while len(self._loaded) > 1 and (
            self._loaded.byte_count > MAX_LOADED_BYTES or self.pending_count > MAX_DEFERRED_COUNT
        ):
            self._release_oldest_payload()
        return is_new

    def take_queued(self) -> Message:
        return self._record_removed(self._queued.popleft())

    def take_next(self) -> Message:
        return self._record_removed(self._skipped.pop() if self._skipped else self._failed.popleft())

    def take_oldest_skipped(self) -> Message:
        return self._take_skipped(0)

    def take_oldest(self) -> Message:
        message = self.get_oldest()
        if self._failed and self._failed[0] is message:
            return self._record_removed(self._failed.popleft())
        return self._take_skipped(0) if self._skipped and self._skipped[0] is message else self.take_queued()

    def take_probe(self, probe_number: int, *, split_batch: bool) -> Message:
        """Return the newest message if any has arrived since the last probe, else mostly a random one.

        With `split_batch`, a probe is one message, since every batch may contain a bad one.
        """
        if self._queued:
            self._skipped += self._queued
            self._queued.clear()
            index = len(self._skipped) - 1
        elif self._skipped and (not self._failed or probe_number % PROBES_PER_FAILED_MESSAGE):
            index = self._rng.randrange(len(self._skipped))
        else:
            probe = self._record_removed(self._failed.popleft())
            if split_batch and isinstance(probe, Batch) and probe.message_count > 1:
                remainder, probe = probe, probe.pop_member()
                self.add(remainder)
            return probe
        probe = self._record_removed(self._skipped.pop(index))
        if split_batch and isinstance(probe, Batch) and probe.message_count > 1:
            remainder, probe = probe, probe.pop_member()
            self._skipped.insert(index, remainder)
            self._record_added(remainder)
        self._skipped_indexes[probe] = index
        return probe

    def take_failed(self, predicate: Callable[[Message], bool]) -> list[Message]:
        taken = dict.fromkeys(filter(predicate, self._failed))
        self._failed = deque(message for message in self._failed if message not in taken)
        return list(map(self._record_removed, taken))

    def record_result(self, message: Message, *, is_success: bool) -> None:
        index = self._skipped_indexes.pop(message, None)
        if is_success and index is not None:
            self._queued.extendleft(reversed(self._skipped[index:]))
            del self._skipped[index:]

    def drain(self) -> list[Message]:
        messages = [*self._failed, *self._skipped, *self._queued]
        for container in self._failed, self._skipped, self._queued, self._loaded:
            container.clear()
        self.pending_count = 0
        return messages

    def _take_skipped(self, index: int) -> Message:
        message = self._record_removed(self._skipped.pop(index))
        self._skipped_indexes[message] = index
        return message

    def _record_added(self, message: Message) -> None:
        self.pending_count += message.message_count
        self._loaded.add(message)

    def _record_removed(self, message: Message) -> Message:
        self.pending_count -= message.message_count
        self._loaded.discard(message)
        return message

    def _release_oldest_payload(self) -> None:
        """Unload or evict the oldest message that has its payload, without which it could not be nacked."""
        message = self._loaded.get_oldest()
        if self.pending_count > MAX_DEFERRED_COUNT:
            self._overflowed_keys.put(message.idempotency_key, None)
        elif self._payloads.unload(message):
            self._loaded.discard(message)
            return
        else:
            self._can_unload = False
        for container in self._failed, self._queued, self._skipped:
            if message in container:
                container.remove(message)
                break
        self._evict(self._record_removed(message))
