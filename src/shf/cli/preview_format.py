"""Formats the request and the result that `shf preview` prints."""

from shf.config import SubscriptionConfig, redact_url
from shf.core.encoding import decode, encode, escape_lines, escape_unprintable
from shf.core.models import DeliveryResult, ErrorKind, Message
from shf.core.redaction import REDACTED, SecretRedactor
from shf.delivery.classification import Disposition, FailureContext, classify_result
from shf.http.request import Request

# Every other configured value may be a secret.
_VISIBLE_HEADERS = frozenset({"content-type", "content-encoding", "accept", "user-agent"})


def format_request(
    request: Request, body: bytes, subscription: SubscriptionConfig, redactor: SecretRedactor
) -> str:
    """`body` is that of `request` before compression."""
    endpoint = request.endpoint

    def redact(text: str) -> str:
        return decode(redactor.redact_with(request.secrets, encode(text), is_complete=True))

    url = endpoint.url.origin + redact(request.target) if request.target else redact_url(str(endpoint.url))
    lines = [f"{endpoint.method} {url}"]
    for name, value in (*endpoint.headers, *request.headers):
        is_secret = name.lower() == "authorization" or (name, value) in subscription.headers.static
        is_visible = name.lower() in _VISIBLE_HEADERS
        lines.append(f"{name}: {value if is_visible else REDACTED if is_secret else redact(value)}")
    if subscription.oauth2 and not request.secrets:
        lines.append(f"Authorization: {REDACTED}")
    if body:
        lines += "", redact(decode(body))
    if request.body != body:
        lines += "", f"(sent as {len(request.body):,} bytes of {subscription.compression})"
    return escape_lines("\n".join(lines))


def describe_settlement(subscription: SubscriptionConfig, message: Message, result: DeliveryResult) -> str:
    """Describe what the daemon would do after this first attempt, with the endpoint otherwise healthy."""
    if result.error_kind is ErrorKind.FILTERED:
        return "The filter is false: shf would ack the message without a request."
    if result.status in subscription.healthy_status:
        return f"Healthy, {result}: shf would ack the message."
    now = (message.timestamp or 0) / 1e9
    classification = classify_result(subscription, message, result, FailureContext(now, sent_at=now))
    actions = {Disposition.DEAD_LETTER: "store a dead letter", Disposition.DISCARD: "drop the message"}
    action = actions.get(classification.disposition, "retry")
    return escape_unprintable(f"Failed, {result}: shf would {action}.")
