"""The rules between the keys that build a subscription's request."""

from collections.abc import Iterator

from shf.config.constraints.base import ConstraintViolation
from shf.config.schema.subscription import SubscriptionConfig
from shf.templates.syntax import is_template


def check_request(subscription: SubscriptionConfig) -> Iterator[ConstraintViolation]:
    if subscription.method == "GET":
        body_keys = {
            "body": subscription.body,
            "batch": subscription.batch,
            "compression": subscription.compression != "none",
        }
        for key in filter(body_keys.get, body_keys):
            yield ConstraintViolation((key, "method"), "needs a body, and GET sends none: change method")
    if "content-encoding" in subscription.headers.static_names:
        if subscription.compression != "none":
            yield ConstraintViolation(
                ("headers", "compression"), "compression sets Content-Encoding: remove it"
            )
        elif subscription.batch or subscription.body:
            yield ConstraintViolation(
                ("headers", "batch", "body"),
                "sets Content-Encoding, but shf builds this body uncompressed: use compression instead",
            )
    if subscription.batch:
        yield from _check_batch(subscription)
    if subscription.requests:
        request_keys = {
            "method": subscription.method != "POST",
            "body": subscription.body,
            "filter": subscription.filter,
            "headers": subscription.headers.templates,
            "compression": subscription.compression != "none",
        }
        for key in filter(request_keys.get, request_keys):
            yield ConstraintViolation(
                (key, "requests"),
                "would change or drop a queued request, which is sent as it was added: remove it",
            )


def _check_batch(subscription: SubscriptionConfig) -> Iterator[ConstraintViolation]:
    assert subscription.batch is not None
    incompatible_keys = (
        ("ordering", subscription.ordering, "the parts of a split batch can be reordered"),
        ("reply-subject", subscription.reply_subject, "one response cannot be the reply to many messages"),
        ("requests", subscription.requests, "each queued request is sent separately"),
        ("cloudevents", subscription.cloudevents, "binary mode allows one event per request"),
        ("headers", subscription.headers.passthrough, "a batch cannot pass message headers through"),
        ("headers", subscription.headers.templates, "a template gives each message its own header"),
        ("endpoint", is_template(subscription.endpoint), "a template gives each message its own URL"),
    )
    for key, value, reason in incompatible_keys:
        if value:
            yield ConstraintViolation(
                ("batch", key), f"conflicts with {key}, as {reason}: remove one of them"
            )
    if subscription.batch.wrap_key and subscription.batch.format != "json-array":
        yield ConstraintViolation(
            ("batch.wrap-key", "batch.format"), "wraps an array: remove it, or write format = json-array"
        )
