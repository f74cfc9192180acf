"""The HTTP client of the process: it creates connection pools, and owns what they share."""

import asyncio
import ssl
from collections.abc import Iterable
from functools import partial

from shf.config import ConfigError, SubscriptionConfig, TlsConfig
from shf.core.concurrency import AsyncResource, TaskSet
from shf.core.url import Url
from shf.http.descriptors import get_max_connection_count
from shf.http.proxy import ProxySelector
from shf.http.tls import create_ssl_context
from shf.http.transport.connector import Connector
from shf.http.transport.pool import ConnectionPool, PoolGroup, PoolLimits
lazy from shf.http.transport.multiplexing import MultiplexingPool

type _ContextKey = tuple[TlsConfig | None, bool]


class HttpClient(AsyncResource):
    def __init__(self, proxies: ProxySelector) -> None:
        self._proxies = proxies
        self._group = PoolGroup(TaskSet(on_error=_report_task_error))
        # Shared, because each holds a copy of the system's CA certificates.
        self._ssl_contexts: dict[_ContextKey, ssl.SSLContext] = {}

    def reconfigure(self, subscriptions: Iterable[SubscriptionConfig]) -> None:
        """Reread the certificate files, and use new connections. Raise ConfigError and change nothing."""
        keys = {
            (subscription.tls, subscription.http2)
            for subscription in subscriptions
            if any(url.startswith("https:") for url in subscription.urls)
        }
        contexts: dict[_ContextKey, ssl.SSLContext] = {}
        for config, is_http2 in keys:
            try:
                contexts[config, is_http2] = create_ssl_context(config, is_http2=is_http2)
            except OSError as error:
                paths = ", ".join(str(path) for _, path in config or () if path)
                raise ConfigError([f"tls: cannot use {paths}: {error}"]) from None
        self._ssl_contexts = contexts
        self._group.max_connection_count = get_max_connection_count()
        self._group.retire_connections()

    def create_pool(self, subscription: SubscriptionConfig, url: Url, max_body_bytes: int) -> ConnectionPool:
        """Return a new pool for the origin of `url`. It needs no closing: its idle connections expire."""
        is_http2 = subscription.http2 and url.scheme == "https"
        get_ssl_context = partial(self._get_ssl_context, subscription.tls)
        connector = Connector(
            url, self._proxies.select_proxy(url), get_ssl_context, self._group.tasks, is_http2=is_http2
        )
        limits = PoolLimits(subscription.timeout, subscription.connect_timeout, max_body_bytes)
        return (MultiplexingPool if is_http2 else ConnectionPool)(connector, limits, self._group)

    async def aclose(self) -> None:
        for pool in self._group.active_pools:
            pool.close()
        await self._group.tasks.cancel()

    def _get_ssl_context(self, config: TlsConfig | None, is_http2: bool) -> ssl.SSLContext:
        if (config, is_http2) not in self._ssl_contexts:
            self._ssl_contexts[config, is_http2] = create_ssl_context(config, is_http2=is_http2)
        return self._ssl_contexts[config, is_http2]


def _report_task_error(error: BaseException) -> None:
    asyncio.get_running_loop().call_exception_handler(
        {"message": "HTTP client task failed", "exception": error}
    )
