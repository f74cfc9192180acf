"""The `Broker` implementation for a single Redis or Valkey server, with a client for the Redis-only tests."""

from tests.harness.ports import HOST
from tests.harness.redis_broker import RedisBroker
from tests.harness.redis_cluster import RedisCluster
from tests.harness.redis_sentinel import RedisSentinel
from tests.harness.redis_server import RedisServer


class Redis(RedisServer, RedisBroker):
    @classmethod
    def create(cls, directory, topology="single"):
        if topology == "single":
            return cls(directory, "--appendonly", "yes")
        return {"sentinel": RedisSentinel, "cluster": RedisCluster}[topology].create(directory)

    @property
    def ports(self):
        return [self.port]

    def build_config(self, ports=None):
        return {"redis": {"url": f"redis://{HOST}:{(ports or self.ports)[0]}"}}

    def get_client(self, subject):
        return self.client
