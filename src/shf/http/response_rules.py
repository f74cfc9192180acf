"""What must hold for a response with a healthy status: `healthy-when`, and a bulk response's items."""

from collections.abc import Callable

import msgspec

from shf.config import SubscriptionConfig
from shf.core.models import DeliveryResult, ErrorKind, Message
from shf.http.transport.base import HttpResponse
from shf.templates.errors import RenderError
from shf.templates.syntax import RESPONSE_VARIABLES
lazy from shf.templates.engine import Condition
lazy from shf.templates.variables import build_response_variables

MAX_RESPONSE_BYTES = 2**20
MAX_BULK_ITEM_BYTES = 2048
SUCCESS_STATUSES = range(200, 300)

type Redact = Callable[[bytes], bytes]


class _BulkItem(msgspec.Struct):
    status: int
    error: msgspec.Raw = msgspec.Raw()


class _BulkResponse(msgspec.Struct):
    errors: bool
    items: list[dict[str, _BulkItem]] = []


class ResponseRules:
    def __init__(self, subscription: SubscriptionConfig) -> None:
        expression, batch = subscription.healthy_when, subscription.batch
        self._condition = Condition(expression, RESPONSE_VARIABLES) if expression else None
        self._outage_statuses = subscription.outage.on_status if subscription.outage else frozenset()
        self._item_statuses = subscription.healthy_status.union(SUCCESS_STATUSES)
        self._is_bulk = batch is not None and batch.format == "elasticsearch"
        item_count = batch.max_messages if batch and self._is_bulk else 0
        self.max_body_bytes = MAX_RESPONSE_BYTES + item_count * MAX_BULK_ITEM_BYTES

    @classmethod
    def from_subscription(cls, subscription: SubscriptionConfig) -> ResponseRules | None:
        rules = cls(subscription)
        return rules if rules._condition is not None or rules._is_bulk else None

    def find_failure(self, response: HttpResponse, message: Message, redact: Redact) -> DeliveryResult | None:
        if not response.is_body_valid:
            detail = f"the response body was cut off, after status {response.status}"
            return DeliveryResult(None, error_kind=ErrorKind.CONNECTION_LOST, detail=detail)
        if problem := self._check_condition(response):
            return _create_unhealthy_result(response, problem, redact)
        return self._find_bulk_failure(response, message.message_count, redact) if self._is_bulk else None

    def _check_condition(self, response: HttpResponse) -> str | None:
        if self._condition is None:
            return None
        variables = build_response_variables(response.status, response.get_headers(), response.body)
        try:
            return None if self._condition.is_true(variables) else "healthy-when is false"
        except RenderError as error:
            return f"healthy-when: {error}"
        except Exception as error:  # No response may crash the worker. The message could contain a secret.
            return f"healthy-when: {type(error).__name__}"

    def _find_bulk_failure(
        self, response: HttpResponse, message_count: int, redact: Redact
    ) -> DeliveryResult | None:
        try:
            bulk_response = msgspec.json.decode(response.body, type=_BulkResponse)
        except ValueError, RecursionError:
            return _create_unhealthy_result(response, "it is not a bulk response", redact)
        if not bulk_response.errors:
            return None
        items = [item for action in bulk_response.items for item in action.values()]
        if len(items) != message_count:
            return _create_unhealthy_result(
                response, f"it has {len(items)} items for {message_count}", redact
            )
        results = [
            None
            if item.status in self._item_statuses
            else DeliveryResult(item.status, redact(bytes(item.error)))
            for item in items
        ]
        # If nothing was stored because of an outage, the circuit breaker must see that.
        outage_results = [result for result in results if result and result.status in self._outage_statuses]
        if outage_results and all(results):
            return outage_results[0]
        if message_count == 1:
            return results[0]
        return DeliveryResult(None, error_kind=ErrorKind.PARTIAL_FAILURE, member_results=results)


def _create_unhealthy_result(response: HttpResponse, problem: str, redact: Redact) -> DeliveryResult:
    detail = f"status {response.status}, but {problem}"
    return DeliveryResult(None, redact(response.body), error_kind=ErrorKind.UNHEALTHY_RESPONSE, detail=detail)
