"""The rules between the keys of the `redis` block."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from shf.config.constraints.base import ConstraintViolation, check_tls_scheme
from shf.config.schema.redis import RedisConfig, SentinelConfig


def check_redis(config: RedisConfig) -> Iterator[ConstraintViolation]:
    yield from check_tls_scheme(config.tls, config.url, "rediss://")
    if config.cluster and config.sentinel:
        yield ConstraintViolation(
            ("cluster", "sentinel"), "conflicts with sentinel, as a cluster fails over by itself: keep one"
        )
    if config.cluster and urlsplit(config.url).path.strip("/").lstrip("0"):
        yield ConstraintViolation(
            ("url", "cluster"), "selects a database, but a Redis Cluster has only database 0: remove it"
        )
    if config.sentinel:
        yield from _check_sentinel(config.sentinel)


def _check_sentinel(config: SentinelConfig) -> Iterator[ConstraintViolation]:
    if not config.master:
        yield ConstraintViolation(
            ("sentinel.master",), "is required: write the name in the sentinels' `sentinel monitor` line"
        )
    if not config.addresses:
        yield ConstraintViolation(("sentinel.addresses",), 'is required: write addresses = ["host:26379"]')
    if config.user and not config.password:
        yield ConstraintViolation(("sentinel.user", "sentinel.password"), "needs a password: add password")
