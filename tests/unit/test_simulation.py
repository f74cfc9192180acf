"""Random mixes of outages, poison messages, traffic, ordering and batches, checked against the promises."""

import asyncio
import itertools
import random
from collections import Counter, defaultdict

import pytest

from shf.core.models import ErrorKind
from tests.harness.memory_system import MemorySystem
from tests.harness.virtual_time import run_in_virtual_time

SHARD_COUNT = 8
SEEDS_PER_SHARD = 250

NOT_SENT = {ErrorKind.REFUSED, ErrorKind.DNS}
NOT_PROCESSED = {429, 502, 503}
OTHER_OUTAGE_RESPONSES = {ErrorKind.TIMEOUT, ErrorKind.CONNECTION_LOST, 504, 500, 401}
OUTAGE_RESPONSES = sorted(NOT_SENT | NOT_PROCESSED | OTHER_OUTAGE_RESPONSES, key=str)
POISON_RESPONSES = [503, 429, 504, 500, 400, 422, ErrorKind.TIMEOUT, ErrorKind.INVALID_REQUEST]
MAX_RETRY_DELAY = 20
MAX_WAIT_PER_MESSAGE = 60
"""At worst, each message costs a good one a few probes, 15 s apart."""


class Scenario:
    def __init__(self, seed):
        self.seed = seed
        rng = self.rng = random.Random(seed)
        self.mode = rng.choice(["fifo", "fifo", "keyed", "strict", "batch", "origins"])
        self.max_attempts = rng.choice([None, 1, 2, 4])
        self.rate = rng.choice([None, None, 2, 50])
        self.concurrency = rng.choice([1, 3, 64])
        self.outages = []
        end = 0
        for _ in range(rng.randint(0, 2)):
            start = end + rng.choice([0, 0.03, 3])
            end = start + rng.choice([0.1, 3, 40])
            self.outages.append((start, end, rng.choice(OUTAGE_RESPONSES)))
        self.poison_responses = {}

    def create_system(self):
        return MemorySystem(
            self.respond,
            seed=self.seed,
            latency=self.rng.choice([0.01, 0.01, 0.5]),
            origins=("a", "b", "c") if self.mode == "origins" else ("",),
            ordering={"keyed": "subject", "strict": "strict"}.get(self.mode, "none"),
            batch={"max_messages": 4} if self.mode == "batch" else None,
            concurrency=self.concurrency,
            rate_limit=self.rate and f"{self.rate}/1s",
            timeout=1,
            lease=600,
            retry={"max_attempts": self.max_attempts, "max": MAX_RETRY_DELAY},
            dead_letter={"on_status": [422]},
        )

    def respond(self, message):
        now = asyncio.get_running_loop().time()
        if self.mode != "origins" or message.subject == "a":
            for start, end, response in self.outages:
                if start <= now < end:
                    return response
        response = self.poison_responses.get(message.idempotency_key, 200)
        # A request for a batch can always be built.
        return 400 if self.mode == "batch" and response is ErrorKind.INVALID_REQUEST else response

    async def publish_traffic(self, system):
        rng = self.rng
        interval = rng.choice([0, 0, 0.01, 0.5, 5])
        poison_fraction, poison_response = rng.choice([0, 0, 0.1, 0.5]), rng.choice(POISON_RESPONSES)
        for _ in range(rng.randint(1, 4)):
            is_run = rng.random() < poison_fraction
            for _ in range(rng.randint(1, 10)):
                (key,) = system.publish([b"1"], rng.choice("abc" if self.mode == "origins" else "abcdefg"))
                if is_run or rng.random() < poison_fraction / 2:
                    self.poison_responses[key] = poison_response
                if interval:
                    await asyncio.sleep(rng.expovariate(1 / interval))
            if rng.random() < 0.2:
                await asyncio.sleep(rng.choice([0.005, 2]))
                rng.choice([system.restart, system.broker.consumer.fail])()

    def group_by_ordering_key(self, system):
        groups = defaultdict(list)
        for key, message in system.broker.published.items():
            groups[{"keyed": message.subject, "strict": ""}.get(self.mode, key)].append(key)
        return groups.values()

    async def run(self):
        async with self.create_system() as system:
            await asyncio.sleep(0)
            await self.publish_traffic(system)
            # Order requires that the messages behind a poison message wait for it.
            good_keys = [
                key
                for group in self.group_by_ordering_key(system)
                for key in itertools.takewhile(lambda key: key not in self.poison_responses, group)
            ]
            outage_end = max((end for _, end, _ in self.outages), default=0)
            timeout = outage_end + 2 * MAX_RETRY_DELAY + MAX_WAIT_PER_MESSAGE * len(self.poison_responses)
            timeout += len(system.broker.published)
            await system.wait_until(lambda: system.broker.acked_keys.issuperset(good_keys), timeout)
        return system


def count_countable_failures(system, is_per_origin):
    """Return the most attempts that the policy table lets each message have used, from the requests alone."""
    counts, poison_keys, previous_sent_at = Counter(), set(), {}
    accepted_at, failed_keys = defaultdict(lambda: -1), defaultdict(set)
    highest_accepted = Counter()
    for request in system.completed_requests:
        key, response = request.keys[0], request.response
        origin = system.broker.published[key].subject if is_per_origin else ""
        if response in (200, 400, 422):
            failed_keys[origin].clear()
            accepted_at[origin] = request.ended_at if response == 200 else accepted_at[origin]
        if response == 200:
            highest_accepted[origin] = max(highest_accepted[origin], *map(int, request.keys))
        if response in NOT_SENT or response in (200, ErrorKind.INVALID_REQUEST):
            continue
        if len(request.keys) == 1:
            is_accepted_since = accepted_at[origin] > previous_sent_at.get(key, request.sent_at)
            is_overtaken = highest_accepted[origin] > int(key)
            if (is_accepted_since and key in previous_sent_at) or is_overtaken:
                poison_keys.add(key)
            if response in NOT_PROCESSED | OTHER_OUTAGE_RESPONSES:
                failed_keys[origin] = (failed_keys[origin] | {key}) - poison_keys
            is_evidence = response not in NOT_PROCESSED or is_accepted_since or key in poison_keys
            counts[key] += is_evidence and len(failed_keys[origin]) < 5
        previous_sent_at |= dict.fromkeys(request.keys, request.sent_at)
    return counts


def check_promises(scenario, system):
    broker = system.broker
    dead_letters = {dead_letter.message.idempotency_key: dead_letter for dead_letter in broker.dead_letters}
    assert broker.acked_keys == system.delivery_times.keys() | dead_letters.keys(), "a message was lost"
    assert len(broker.acked_keys) == len(system.delivery_times) + len(broker.dead_letters), "settled twice"

    countable_failures = count_countable_failures(system, scenario.mode == "origins")
    for key, dead_letter in dead_letters.items():
        if dead_letter.reason.startswith("rejected"):
            assert key in scenario.poison_responses
        else:
            assert countable_failures[key] >= scenario.max_attempts, f"an outage dead-lettered {key}"

    requests_by_key = defaultdict(list)
    for request in system.requests:
        if len(request.keys) == 1:
            requests_by_key[request.keys[0]].append(request)
    for requests in requests_by_key.values():
        assert all(a.attempt <= b.attempt for a, b in itertools.pairwise(requests)), "Shf-Attempt decreased"
    for group in scenario.group_by_ordering_key(system):
        for earlier, later in itertools.pairwise(group):
            if later in requests_by_key:
                assert earlier in broker.acked_keys, "a message was overtaken"
                assert requests_by_key[earlier][-1].ended_at <= requests_by_key[later][0].sent_at

    assert system.peak_concurrency <= scenario.concurrency
    if scenario.rate:
        times = [request.sent_at for request in system.requests]
        assert all(b - a > 0.999 for a, b in zip(times, times[scenario.rate :], strict=False)), (
            "rate exceeded"
        )


@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(shard, marks=pytest.mark.slow) for shard in range(1, SHARD_COUNT))]
)
def test_promises_hold_in_random_scenarios(shard):
    for seed in range(shard * SEEDS_PER_SHARD, (shard + 1) * SEEDS_PER_SHARD):
        scenario = Scenario(seed)
        try:
            check_promises(scenario, run_in_virtual_time(scenario.run()))
        except AssertionError as error:
            error.add_note(f"scenario: {vars(scenario)}")
            raise
