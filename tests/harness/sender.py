"""shf's HTTP sender in the test's own process, for tests that control single requests."""

import asyncio
import contextlib

import uvloop

from shf.config import SubscriptionConfig
from shf.core.models import Message
from shf.core.redaction import SecretRedactor
from shf.http.client import HttpClient
from shf.http.proxy import ProxySelector
from shf.http.request import create_request_builder
from shf.http.sender import HttpSender

MAX_RESPONSE_BYTES = 1024 * 1024


class Sender:
    """Its event loop runs only inside its methods, so a test decides when shf notices a server's action."""

    def __init__(self, url, *, environment=None, **settings):
        self.subscription = SubscriptionConfig(subject="orders", endpoint=url, **settings)
        self.client = HttpClient(ProxySelector(environment or {}))
        self.build_request = create_request_builder(self.subscription)
        redactor = SecretRedactor(self.subscription.get_secrets())
        self.send_request = HttpSender(self.subscription, self.client, redactor, MAX_RESPONSE_BYTES).send
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop_errors = []

    def __enter__(self):
        self._runner.get_loop().set_exception_handler(lambda _, context: self._loop_errors.append(context))
        return self

    def __exit__(self, *_):
        with contextlib.closing(self._runner):
            self.run(self.client.aclose())
            assert not asyncio.all_tasks(self._runner.get_loop())
        assert not self._loop_errors

    def run(self, coroutine):
        return self._runner.run(asyncio.wait_for(coroutine, 60))

    def send_async(self, payload=b"order", headers=(), failures=None):
        message = Message("orders", payload, headers, "1", None, "key", 1, failures=failures)
        return self.send_request(self.build_request(message))

    def send(self, *arguments, **options):
        return self.run(self.send_async(*arguments, **options))

    def send_concurrently(self, payloads):
        async def send_all():
            return await asyncio.gather(*map(self.send_async, payloads))

        return self.run(send_all())

    def run_until(self, condition):
        async def poll():
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

        self.run(poll())
