"""The broker contract. Workers and commands use a broker only through these protocols."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Protocol, runtime_checkable

from shf.brokers.history import HistoryStore
from shf.brokers.request_store import RequestStore
from shf.brokers.waiting_retries import RetryCursor
from shf.config import ForwarderConfig, SubscriptionConfig
from shf.core.concurrency import AsyncResource
from shf.core.models import DeadLetter, HeaderPairs, Message
from shf.core.states import Blocker

MIN_STORED_RATE_DURATION = 2.0
"""A shorter wait, in seconds, is not written to a `RateStateStore`: a restart takes about as long."""


@dataclass(frozen=True)
class Backlog:
    ready_count: int
    """Messages that have not been delivered to any process yet, including replays."""
    unacked_count: int
    """Messages that a process holds, or that wait for a retry."""

    @property
    def total_count(self) -> int:
        return self.ready_count + self.unacked_count

    def __add__(self, other: Backlog) -> Backlog:
        return Backlog(self.ready_count + other.ready_count, self.unacked_count + other.unacked_count)


@dataclass(frozen=True)
class ConsumerInfo:
    """A subscription's consumer position, as found when connecting or validating."""

    source: str
    """The stream or queue, as the broker's own tools name it."""
    is_new: bool
    backlog: Backlog
    start: str | None = None
    """For a new consumer: a description of its start position, for the log."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class BrokerStats:
    """What status and metrics poll for one subscription."""

    backlog: Backlog
    oldest_timestamp: int | None
    """When the oldest unfinished message was published, in Unix nanoseconds; None if unknown."""
    dead_letter_count: int | None
    """None if the account may not read the dead-letter store."""
    excludes_unacked: bool = False
    """True if `backlog` omits the messages that processes hold, which AMQP cannot count."""
    source: str | None = None
    """The stream or queue, as the broker's own tools name it; None if it does not exist yet."""
    consumer_name: str | None = None
    """The durable consumer, consumer group or queue that has the subscription's backlog."""
    blocker: Blocker | None = None
    """What stops delivery on the broker's side."""


@dataclass(frozen=True)
class Position:
    """A stream sequence or an entry ID, as the user wrote it."""

    text: str


type SeekTarget = Literal["first", "last"] | Position | datetime


@dataclass(frozen=True)
class SeekPlan:
    redelivery_count: int
    """Acked messages that the seek would deliver again."""
    skip_count: int
    """Unacked messages that the seek would skip permanently."""


class Consumer[M: Message](AsyncResource, Protocol):
    """One subscription's new messages, retries and replays, as a single sequence.

    The caller owns a fetched message until it passes it to exactly one of `ack`, `nack`, `requeue` and
    `dead_letter`. Until then the consumer renews its lease and never returns it a second time.

    `aclose` follows the last `run` and `flush`. It settles nothing, and leaves the broker's connections open.
    """

    async def connect(self) -> ConsumerInfo:
        """Connect, and find or create what the subscription needs in the broker. Raises BrokerError."""

    async def run(self) -> None:
        """Prefetch, renew leases and send acks. Ends only with BrokerError; call `connect` again then."""

    async def fetch(self, count: int) -> list[M]:
        """Wait for up to `count` messages; fewer if they are large.

        Returns an empty list after a timeout, so that the caller can recompute `count`. Never raises,
        and loses nothing when cancelled.
        """

    @property
    def prefetched_count(self) -> int:
        """The number of messages that have arrived from the broker and wait for `fetch`."""

    def ack(self, message: M) -> None:
        """Acknowledge `message`. This and `nack` reach the broker soon, or after the next `connect`."""

    def nack(self, message: M, delay: float) -> None:
        """Have the broker redeliver `message` after `delay` seconds, to any process.

        It returns with the `attempt` and `failures` that it has now: the consumer counts nothing.
        """

    def requeue(self, message: M) -> None:
        """Return `message` locally, for the next `fetch` or for `stop_fetching`. Its `attempt` is kept."""

    async def dead_letter(self, message: M, dead_letter: DeadLetter) -> None:
        """Store `dead_letter` and, once that is confirmed, ack `message`.

        After a BrokerError the caller still owns the message, and a second call is safe.
        """

    async def flush(self) -> None:
        """Wait, without a timeout, until the broker has confirmed every ack and nack so far."""

    async def stop_fetching(self) -> None:
        """Stop prefetching permanently, and return all prefetched messages to the broker. Never raises."""

    async def get_backlog(self) -> Backlog:
        """Return what is left for all processes of the subscription. Raises BrokerError."""

    def get_blocker(self) -> Blocker | None:
        """Return what prevents messages from arriving, if the consumer knows of something."""


@runtime_checkable
class SupportsLossDetection(Protocol):
    """A consumer of a broker that can remove a message before it is delivered."""

    @property
    def lost_count(self) -> int:
        """The number of such messages that this consumer has found."""


@runtime_checkable
class SupportsPayloadReload[M: Message](Protocol):
    """A consumer that can read an owned message again, so that a handle can wait in place of its payload.

    An unloaded message keeps its lease and can be requeued, but must not be nacked or dead-lettered.
    """

    def unload_payload(self, message: M) -> bool:
        """Drop the payload and headers of `message` and set `is_unloaded`; False if that is not possible."""

    async def reload_payload(self, message: M) -> bool:
        """Restore an unloaded message. Raises BrokerError, after which the caller still owns it.

        Returns False if the broker no longer has it. The consumer has then logged the loss, and the
        caller no longer owns it.
        """


@runtime_checkable
class SupportsHeldRetries[M: Message](Protocol):
    """A consumer that shows other processes which of its messages wait for a retry in this one."""

    def save_attempt(self, message: M, delay: float = 0) -> None:
        """Store the `attempt` and `failures` of `message`, which waits here for `delay` seconds or more."""

    def list_owned(self) -> list[M]:
        """Return the messages that it has received and that are not settled, prefetched ones too."""


@runtime_checkable
class SupportsLeaderElection[M: Message](Consumer[M], SupportsHeldRetries[M], Protocol):
    """A consumer that one process at a time can use exclusively, as ordering requires.

    Once `recover_pending` has returned, `fetch` returns messages in stream order until `run` ends.
    """

    async def acquire_leadership(self) -> bool:
        """Acquire or renew the leader lease, for `lease` seconds from the call. Raises BrokerError.

        Two consecutive calls both return True only if no other process was leader between them.
        """

    async def release_leadership(self) -> None:
        """Raises BrokerError."""

    async def recover_pending(self) -> list[M]:
        """Ensure that every unacked message is delivered before any newer one. Raises BrokerError.

        Returns the first of them, or all, in stream order.
        """

    def discard_pending(self) -> None:
        """Forget every owned message without notifying the broker: another process is the leader."""


class DeadLetterCursor(Protocol):
    """One pass over a subscription's dead letters, in pages. A store that was never created is empty.

    Its methods raise BrokerError. An unreadable record is returned as a `CorruptDeadLetter`.
    """

    @property
    def is_ordered(self) -> bool:
        """Whether every cursor returns the oldest first. Otherwise the order can differ between cursors."""

    def __aiter__(self) -> AsyncIterator[list[DeadLetter]]:
        """Return each dead letter that existed when the iteration started, once."""

    async def replay(self, dead_letters: Sequence[DeadLetter]) -> None:
        """Queue `dead_letters` of the current page again, and delete each once that is confirmed."""

    async def delete(self, dead_letters: Sequence[DeadLetter]) -> None:
        """Delete `dead_letters` of the current page."""


def needs_rate_state(subscription: SubscriptionConfig) -> bool:
    """Return whether its rate limit is slow enough to be stored."""
    rate = subscription.rate_limit
    return rate is not None and subscription.burst * rate.period / rate.count > MIN_STORED_RATE_DURATION


class RateStateStore(Protocol):
    """One small value for each subscription, which outlives its processes. Raises BrokerError."""

    async def load(self) -> bytes | None:
        """Return the value that any process saved last, or None. Creates nothing in the broker."""

    async def save(self, value: bytes) -> None:
        """Replace the value, and return once the broker has confirmed that."""


class Broker(AsyncResource, Protocol):
    """Connects on first use, and again after a lost connection. Its coroutines raise BrokerError.

    What only some brokers can do is in the `Supports*` protocols, which callers test with `isinstance`.
    """

    def reconfigure(self, config: ForwarderConfig) -> None:
        """Adopt the subscriptions of `config`, and its credentials for later connections."""

    def create_consumer(self, subscription: SubscriptionConfig) -> Consumer[Any]:
        """Return a consumer that owns nothing until its first `connect`."""

    def create_rate_state_store(self, subscription: SubscriptionConfig) -> RateStateStore: ...

    def open_dead_letters(
        self, subscription: SubscriptionConfig, ids: Sequence[str] = ()
    ) -> AbstractAsyncContextManager[DeadLetterCursor]:
        """Open a cursor over the dead letters with `ids`, or over all.

        Leaving the context releases its locks, channels and consumers, also before the last page and
        after an exception or a cancellation.
        """

    def open_retries(self, subscription: SubscriptionConfig) -> AbstractAsyncContextManager[RetryCursor]:
        """Open a cursor over the messages that wait for a retry. Leaving the context releases everything."""

    async def validate(self, subscription: SubscriptionConfig) -> ConsumerInfo:
        """Return what `Consumer.connect` would find, or raise what it would raise. Changes nothing."""

    async def get_stats(self, subscription: SubscriptionConfig) -> BrokerStats:
        """Cheap enough to poll: it changes nothing, and repeats none of the checks of `validate`."""

    async def publish(
        self,
        subscription: SubscriptionConfig,
        subject: str | None,
        headers: HeaderPairs,
        payloads: Sequence[bytes],
    ) -> None:
        """Publish `payloads` in order, to `subject` or else to the subscription's own subject.

        Creates a missing stream or queue as the daemon would, and returns once all are stored.
        """

    async def exchange_heartbeats(
        self, outgoing: asyncio.Queue[bytes], on_heartbeat: Callable[[bytes], None]
    ) -> None:
        """Subscribe, and then broadcast each item of `outgoing`, unstored, to every process, this one too.

        Ends only with BrokerError: a NonRetryableBrokerError if permissions forbid it.
        """


@runtime_checkable
class SupportsSeek(Protocol):
    """A broker whose consumer positions can be moved."""

    async def seek(
        self, subscription: SubscriptionConfig, target: SeekTarget, approve: Callable[[SeekPlan], None]
    ) -> None:
        """Make `target` the next message; "last" skips the backlog. `approve` raises to cancel the seek.

        Raises NonRetryableBrokerError while a daemon is connected, and if the seek would destroy messages.
        """


@runtime_checkable
class SupportsRequestQueue(Protocol):
    """A broker that can look up and delete a message by name."""

    def create_request_store(self, subscription: SubscriptionConfig) -> RequestStore: ...


@runtime_checkable
class SupportsHistory(Protocol):
    """A broker that can read one part of a log without the rest."""

    def create_history_store(self, subscription: SubscriptionConfig) -> HistoryStore: ...


@runtime_checkable
class SupportsConsumerListing(Protocol):
    """A broker whose consumers outlive their processes."""

    async def list_orphaned_consumers(self) -> list[str]:
        """Describe each consumer that shf created and that no subscription of the config uses."""
