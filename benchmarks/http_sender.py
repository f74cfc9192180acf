"""shf's HTTP transport on its own, for the baselines that have no shf around it."""

from shf.config import SubscriptionConfig
from shf.core.models import Message
from shf.http.client import HttpClient
from shf.http.proxy import ProxySelector
from shf.http.request import Request, create_request_builder


def create_shf_sender(url, headers=()):
    """Return a function that posts a body to `url` with `headers`, and returns the response."""
    subscription = SubscriptionConfig(subject="baseline", endpoint=url)
    message = Message("baseline", b"", (), None, None, "key", 1)
    endpoint = create_request_builder(subscription)(message).endpoint
    pool = HttpClient(ProxySelector({})).create_pool(subscription, endpoint.url, 16 * 1024)
    headers = list(headers)
    return lambda body: pool.send(Request(endpoint, headers, body, message))
