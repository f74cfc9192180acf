"""Traces which subscriptions consume the replies of another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import takewhile

from shf.config.schema.subscription import SubscriptionConfig
from shf.core.subjects import WILDCARDS, subjects_overlap


class ReplyRoutes:
    """An index of subscriptions by subject, so that a look-up does not depend on their number."""

    def __init__(self, subscriptions: Sequence[SubscriptionConfig]) -> None:
        self._subscriptions = subscriptions
        self._subjects_by_prefix: dict[tuple[str, ...], list[tuple[int, str]]] = defaultdict(list)
        """A subscription's index and subject, by its broker and the tokens before the first wildcard."""
        for index, subscription in enumerate(subscriptions):
            for subject in subscription.subjects:
                tokens = _split_subject(subscription, subject)
                prefix = subscription.broker, *takewhile(lambda token: token not in WILDCARDS, tokens)
                self._subjects_by_prefix[prefix].append((index, subject))

    def find_consumers(self, subscription: SubscriptionConfig) -> list[SubscriptionConfig]:
        """Return the subscriptions whose subject matches the `reply-subject` of `subscription`."""
        return [self._subscriptions[index] for index in self._find_consumer_indexes(subscription)]

    def find_cycles(self) -> Iterator[tuple[int, list[SubscriptionConfig]]]:
        """Yield the index of each subscription on a reply cycle, and the others on its shortest cycle."""
        successors = _remove_acyclic_nodes(
            dict(enumerate(map(self._find_consumer_indexes, self._subscriptions)))
        )
        for start in successors:
            if (path := _find_shortest_cycle(successors, start)) is not None:
                yield start, [self._subscriptions[index] for index in path]

    def _find_consumer_indexes(self, subscription: SubscriptionConfig) -> list[int]:
        if (reply_subject := subscription.reply_subject) is None:
            return []
        tokens = _split_subject(subscription, reply_subject)
        indexes = {
            index
            for length in range(len(tokens) + 1)
            for index, subject in self._subjects_by_prefix.get((subscription.broker, *tokens[:length]), ())
            if subject == reply_subject
            or (subscription.broker == "nats" and subjects_overlap(subject, reply_subject))
        }
        return sorted(indexes)


def _split_subject(subscription: SubscriptionConfig, subject: str) -> list[str]:
    return subject.split(".") if subscription.broker == "nats" else [subject]


def _remove_acyclic_nodes(successors: dict[int, list[int]]) -> dict[int, list[int]]:
    """Return the part of the graph from which a cycle is reachable."""
    sorter = TopologicalSorter(successors)
    with suppress(CycleError):
        sorter.prepare()
    while acyclic_nodes := sorter.get_ready():
        sorter.done(*acyclic_nodes)
        for node in acyclic_nodes:
            del successors[node]
    return successors


def _find_shortest_cycle(successors: dict[int, list[int]], start: int) -> list[int] | None:
    """Return the nodes after `start` on it, or None if there is no cycle through `start`."""
    parents, queue = {start: start}, [start]
    for node in queue:
        if start in successors[node]:
            path = []
            while node != start:
                path.append(node)
                node = parents[node]
            return path[::-1]
        unvisited = [child for child in successors[node] if child in successors and child not in parents]
        parents |= dict.fromkeys(unvisited, node)
        queue += unvisited
    return None
