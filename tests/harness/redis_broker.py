"""The part of the `Broker` implementation that all Redis topologies share."""

import abc
import contextlib
import uuid

from shf.brokers.redis.keys import get_hash_tag
from tests.harness.broker import Broker

# One script, so that a message that moves between keys is counted once.
_COUNT_UNFINISHED_SCRIPT = """
local total, groups = 0, redis.call('XINFO', 'GROUPS', KEYS[1])
for _, group in ipairs(groups) do
  local name, pending, cursor = group[2], group[6], group[8]
  local prefix = 'shf:{' .. ARGV[1] .. '}:' .. name:sub(5)
  -- The reported lag can be wrong after a trim or a restart, but scanning a large backlog blocks the server.
  local lag = redis.call('XRANGE', KEYS[1], '(' .. cursor, '+', 'COUNT', 1)[1] and group[12] or 0
  local is_large = lag > 2000 or redis.call('MEMORY', 'USAGE', KEYS[1]) > 20e6
  total = total + pending + (is_large and lag or #redis.call('XRANGE', KEYS[1], '(' .. cursor, '+'))
  total = total + redis.call('XLEN', prefix .. ':again') + redis.call('ZCARD', prefix .. ':due')
end
return #groups > 0 and total or redis.call('XLEN', KEYS[1])
"""


class RedisBroker(Broker):
    name = "redis"
    max_payload = 2 * 1024 * 1024
    topologies = ("single", "sentinel", "cluster")

    @abc.abstractmethod
    def get_client(self, subject):
        """Return a client of the primary that serves `subject`."""

    def wait_for_persistence(self):
        """Return immediately: Redis writes its append-only file before it responds."""

    def create_subject(self):
        return f"orders-{uuid.uuid4().hex[:8]}"

    def publish_many(self, subject, bodies, headers=None):
        with self.get_client(subject).pipeline(transaction=False) as pipeline:
            for body in bodies:
                pipeline.xadd(subject, {"data": body} | (headers or {}))
            pipeline.execute()

    def count_unfinished(self, subject):
        client = self.get_client(subject)
        if not client.exists(subject):
            return 0
        return client.eval(_COUNT_UNFINISHED_SCRIPT, 1, subject, get_hash_tag(subject.encode()))

    def delete_consumer(self, subject):
        for group in self.list_groups(subject):
            self.get_client(subject).xgroup_destroy(subject, group)

    @contextlib.contextmanager
    def reject_dead_letters(self, subject):
        dead_letter_key = self.get_internal_key(subject, "dead")
        self.get_client(subject).set(dead_letter_key, "not a stream")
        try:
            yield
        finally:
            self.get_client(subject).delete(dead_letter_key)

    # Redis-specific methods.

    def list_groups(self, subject):
        return [group["name"].decode() for group in self.get_client(subject).xinfo_groups(subject)]

    def get_internal_key(self, subject, name):
        """Return shf's key with the suffix `name` for the only subscription of `subject`."""
        (group,) = (group for group in self.list_groups(subject) if group.startswith("shf_"))
        return f"shf:{{{get_hash_tag(subject.encode()).decode()}}}:{group.removeprefix('shf_')}:{name}"
