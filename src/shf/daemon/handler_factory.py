"""Builds a subscription's handler, which turns a message into an HTTP request and a result."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from shf.brokers.base import Broker, SupportsHistory, SupportsRequestQueue
from shf.brokers.history import HistoryStore
from shf.config import ConfigError, ForwarderConfig, OAuth2Config, ReplyRoutes, SubscriptionConfig, TlsConfig
from shf.core.concurrency import AsyncResource, close_all
from shf.core.models import DeliveryResult, Message, SendMessage
from shf.core.redaction import SecretRedactor
from shf.core.url import parse_url
from shf.daemon.tracing import TracingMiddleware
from shf.dead_letters.expiry import run_expiry_loop
from shf.delivery.batch import find_invalid_json
from shf.delivery.handler import Handler
from shf.delivery.replies import ReplyPublisher
from shf.http.client import HttpClient
from shf.http.compression import add_compression
from shf.http.handler import HttpHandler
from shf.http.proxy import ProxySelector
from shf.http.request import SendRequest, create_request_builder
from shf.http.sender import HttpSender
from shf.http.signing import add_signature
from shf.request_queue.handler import RequestQueueHandler, get_request_origin
from shf.request_queue.responses import MAX_STORED_BODY_BYTES
lazy from shf.http.oauth2 import TokenCache
lazy from shf.http.templates import MessageRenderer
lazy from shf.http.token_request import fetch_token  # httpx is slow to import.


def create_renderer(subscription: SubscriptionConfig) -> Callable[[Message], DeliveryResult | None] | None:
    has_history_id = subscription.history is not None and subscription.history.id is not None
    needs_rendering = subscription.has_templates or subscription.ordering.kind == "json" or has_history_id
    return MessageRenderer(subscription).render if needs_rendering else None


def _create_history_store(subscription: SubscriptionConfig, broker: Broker) -> HistoryStore | None:
    if subscription.history is None:
        return None
    assert isinstance(broker, SupportsHistory)  # The config allows `history` on no other broker.
    return broker.create_history_store(subscription)


class HandlerFactory(AsyncResource):
    """Owns what handlers share: the HTTP client and the OAuth2 token caches."""

    def __init__(self, add_tracing: TracingMiddleware | None = None) -> None:
        self._add_tracing = add_tracing
        self._proxy_selector = ProxySelector(os.environ)
        self._http_client = HttpClient(self._proxy_selector)
        # Shared, so that a worker that a reload does not restart also redacts the new secrets.
        self.redactor = SecretRedactor(self._proxy_selector.get_secrets())
        self._subscriptions: Sequence[SubscriptionConfig] = ()
        self._reply_routes = ReplyRoutes(())
        self._token_caches: dict[tuple[OAuth2Config, TlsConfig | None], TokenCache] = {}
        self._retired_token_caches: set[TokenCache] = set()
        """Those of earlier configs. Workers that were created before a reload may still use them."""

    @contextmanager
    def reconfigure(self, config: ForwarderConfig) -> Iterator[None]:
        """Adopt `config`, and restore the previous config if the block raises an exception.

        Raises ConfigError for an unusable proxy or certificate.
        """
        for subscription in config.subscriptions:
            for url in subscription.urls:
                # Reports an unusable proxy now instead of at the first request.
                self._proxy_selector.select_proxy(parse_url(url))
        self._http_client.reconfigure(config.subscriptions)
        self.redactor.add(config.get_secrets())
        previous_subscriptions, self._subscriptions = self._subscriptions, config.subscriptions
        previous_routes, self._reply_routes = self._reply_routes, ReplyRoutes(config.subscriptions)
        previous_token_caches, self._token_caches = self._token_caches, {}
        try:
            yield
        except BaseException:
            self._retired_token_caches.update(self._token_caches.values())
            self._subscriptions, self._token_caches = previous_subscriptions, previous_token_caches
            self._reply_routes = previous_routes
            # A previous certificate may no longer be readable, which must not hide the original error.
            with suppress(ConfigError):
                self._http_client.reconfigure(previous_subscriptions)
            raise
        self._retired_token_caches.update(previous_token_caches.values())

    def create_handler(self, subscription: SubscriptionConfig, broker: Broker) -> Handler:
        token_cache = self.get_token_cache(subscription)
        send_request = self.create_request_sender(subscription, token_cache)
        if self._add_tracing is not None:
            send_request = self._add_tracing(send_request, subscription)
        max_age = subscription.dead_letter.max_age
        create_handler = partial(
            Handler,
            render=create_renderer(subscription),
            tokens=token_cache,
            history_store=_create_history_store(subscription, broker),
        )
        jobs = [partial(run_expiry_loop, broker, subscription, max_age)] if max_age else []

        def add_replies(send: SendMessage) -> SendMessage:
            if not subscription.reply_subject:
                return send
            return ReplyPublisher(send, subscription, broker, self._reply_routes).send

        if subscription.requests is None:
            send = add_replies(HttpHandler(create_request_builder(subscription), send_request).send)
            find_rejected = find_invalid_json if subscription.batch else None
            return create_handler(send, find_rejected=find_rejected, maintenance_jobs=jobs)
        assert isinstance(broker, SupportsRequestQueue)  # The config allows `requests` on no other broker.
        origins = subscription.requests.origins
        queue_handler = RequestQueueHandler(
            subscription, send_request, broker.create_request_store(subscription), self.redactor
        )
        return create_handler(
            partial(queue_handler.send_if_active, add_replies(queue_handler.send)),
            find_rejected=queue_handler.find_unsendable,
            origins=sorted(origins) if len(origins) > 1 else [""],
            get_origin=get_request_origin,
            before_dead_letter=queue_handler.mark_completed,
            maintenance_jobs=[*jobs, queue_handler.run_prune_loop],
        )

    async def close_unused_token_caches(self, handlers_in_use: Iterable[Handler]) -> None:
        """Close the retired token caches that none of `handlers_in_use` refers to."""
        if not self._retired_token_caches:
            return
        unused_caches = self._retired_token_caches - {handler.tokens for handler in handlers_in_use}
        await close_all(unused_caches)
        self._retired_token_caches -= unused_caches

    async def aclose(self) -> None:
        await close_all([self._http_client, *self._token_caches.values(), *self._retired_token_caches])

    def create_request_sender(
        self,
        subscription: SubscriptionConfig,
        token_cache: TokenCache | None,
        intercept: Callable[[SendRequest], SendRequest] | None = None,
        max_body_bytes: int | None = None,
    ) -> SendRequest:
        """Return the middleware chain, which adds the bearer token, compresses, signs and sends.

        `intercept` is the last middleware. With `max_body_bytes`, each result has its response.
        """
        if subscription.reply_subject:
            max_body_bytes = subscription.max_reply_bytes
        if subscription.requests and subscription.requests.keep_responses:
            max_body_bytes = max(max_body_bytes or 0, MAX_STORED_BODY_BYTES)
        send: SendRequest = HttpSender(subscription, self._http_client, self.redactor, max_body_bytes).send
        if intercept is not None:
            send = intercept(send)
        if subscription.signing_secrets:
            send = add_signature(send, subscription.signing_secrets)
        if subscription.compression != "none":
            send = add_compression(send, subscription.compression)
        return token_cache.add_bearer_token(send) if token_cache else send

    def get_token_cache(self, subscription: SubscriptionConfig) -> TokenCache | None:
        """Return the cache that subscriptions with equal `oauth2` and `tls` blocks share."""
        if (oauth2_config := subscription.oauth2) is None:
            return None
        key = oauth2_config, subscription.tls
        if key not in self._token_caches:
            proxy = self._proxy_selector.select_proxy(parse_url(oauth2_config.token_url))
            fetch = partial(fetch_token, oauth2_config, subscription.tls, proxy, subscription.timeout)
            self._token_caches[key] = TokenCache(fetch, oauth2_config.token_url, self.redactor)
        return self._token_caches[key]
