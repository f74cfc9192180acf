"""The rules between the keys of a subscription."""

from collections.abc import Iterator
from itertools import combinations
from urllib.parse import urlsplit

from shf.config.constraints.base import ConstraintViolation
from shf.config.constraints.request import check_request
from shf.config.schema.names import validate_name_length, validate_nats_subject
from shf.config.schema.requests import RequestQueueConfig
from shf.config.schema.retry import RetryConfig
from shf.config.schema.signing import SIGNATURE_HEADERS
from shf.config.schema.start import EntryId
from shf.config.schema.subscription import SubscriptionConfig
from shf.config.validation import ValidationContext
from shf.core.http_status import format_statuses
from shf.core.subjects import is_literal, subjects_overlap
from shf.core.units import format_duration


def find_ineffective_keys(
    subscription: SubscriptionConfig, context: ValidationContext
) -> Iterator[ConstraintViolation]:
    """Yield the keys without effect that `subscription` sets itself. Inherited ones are allowed."""
    if subscription.retry.schedule and context.has_value("retry.backoff"):
        yield ConstraintViolation(
            ("retry.backoff", "retry.schedule"),
            "has no effect with retry.schedule: remove it, or write schedule = []",
        )
    urls = *subscription.urls, subscription.oauth2.token_url if subscription.oauth2 else ""
    if subscription.tls and context.has_value("tls") and not any(url.startswith("https://") for url in urls):
        yield ConstraintViolation(
            ("tls", "endpoint"), "has no effect on an unencrypted endpoint: start it with https://"
        )


def check_subscription(subscription: SubscriptionConfig) -> Iterator[ConstraintViolation]:
    broker = subscription.broker
    for subject in subscription.subjects:
        yield from _check_subject("subject", subject, broker)
    if len(subscription.subjects) > 1:
        yield from _check_subject_list(subscription)
    yield from _check_endpoint_credentials(subscription)
    if subscription.reply_subject:
        yield from _check_subject("reply-subject", subscription.reply_subject, broker)
        if broker == "nats" and not is_literal(subscription.reply_subject):
            yield ConstraintViolation(("reply-subject", "broker"), "must be one subject: remove the wildcard")
    yield from check_request(subscription)
    if subscription.requests:
        yield from _check_request_queue(subscription, subscription.requests)
    if isinstance(subscription.start, EntryId) and broker != "redis":
        yield ConstraintViolation(("start", "broker"), "only Redis has entry IDs: write all, new or a time")
    if subscription.routing_key and not subscription.exchange:
        yield ConstraintViolation(("routing-key", "exchange"), "binds the queue to an exchange: add exchange")
    if shared_statuses := subscription.healthy_status & subscription.dead_letter.on_status:
        status_list = ", ".join(map(str, format_statuses(shared_statuses)))
        yield ConstraintViolation(
            ("dead-letter.on-status", "healthy-status"),
            f"shares {status_list} with healthy-status: list each status in only one of them",
        )


def _check_subject(key: str, subject: str, broker: str) -> Iterator[ConstraintViolation]:
    try:
        if broker == "nats":
            validate_nats_subject(subject)
        elif broker == "rabbitmq":
            validate_name_length(subject)
    except ValueError as error:
        yield ConstraintViolation((key, "broker"), str(error))


def _check_subject_list(subscription: SubscriptionConfig) -> Iterator[ConstraintViolation]:
    if subscription.broker != "nats":
        yield ConstraintViolation(
            ("subject", "broker"), "can be a list only on NATS: write one subscription for each"
        )
        return
    if "name" not in subscription.model_fields_set:
        yield ConstraintViolation(("subject", "name"), "is a list, which cannot be the name: add name = ...")
    if subscription.requests:
        yield ConstraintViolation(("subject", "requests"), "a request queue has one subject: keep one")
    for first, second in combinations(subscription.subjects, 2):
        if subjects_overlap(first, second):
            yield ConstraintViolation(("subject",), f"{first} and {second} overlap: keep one of them")
            return


def _check_endpoint_credentials(subscription: SubscriptionConfig) -> Iterator[ConstraintViolation]:
    header_names = subscription.headers.static_names
    if subscription.signing_secrets and (duplicate_names := header_names & SIGNATURE_HEADERS):
        yield ConstraintViolation(
            ("headers", "signing-secrets"), f"signing-secrets sets {min(duplicate_names)}: remove it"
        )
    if subscription.oauth2 is None:
        return
    for key in subscription.oauth2.list_missing_keys():
        yield ConstraintViolation((f"oauth2.{key}", "oauth2"), "is required, and is missing or empty: add it")
    if "authorization" in header_names:
        yield ConstraintViolation(("oauth2", "headers"), "sets Authorization, and so does headers: keep one")
    if urlsplit(subscription.endpoint).username is not None:
        yield ConstraintViolation(
            ("oauth2", "endpoint"), "conflicts with the credentials in endpoint: keep one"
        )


def _check_request_queue(
    subscription: SubscriptionConfig, queue_config: RequestQueueConfig
) -> Iterator[ConstraintViolation]:
    if not queue_config.allow_urls:
        yield ConstraintViolation(
            ("requests.allow-urls", "requests"),
            'is required, and is missing or empty: write allow-urls = ["https://api.example.com/v1/"]',
        )
    if subscription.endpoint:
        yield ConstraintViolation(
            ("endpoint", "requests"), "a queued request has its own URL: remove endpoint or requests"
        )
    if subscription.cloudevents:
        yield ConstraintViolation(
            ("cloudevents", "requests"), "a queued request is not an event: remove cloudevents or requests"
        )
    for key, value in ("headers", subscription.headers.static), ("oauth2", subscription.oauth2):
        if value and len(queue_config.origins) > 1:
            yield ConstraintViolation(
                (key, "requests.allow-urls", "requests"),
                "every host in allow-urls would receive this secret: use one subscription per origin",
            )


def check_retry(config: RetryConfig) -> Iterator[ConstraintViolation]:
    if config.initial > config.max and not config.schedule:
        yield ConstraintViolation(
            ("initial", "max", "schedule"),
            f"is above retry.max ({format_duration(config.max)}): lower it, or raise retry.max",
        )
