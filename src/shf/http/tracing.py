"""An OpenTelemetry span for each attempt. This module needs the `otel` extra."""

import logging
import os
from collections.abc import Sequence
from importlib.metadata import entry_points
from time import monotonic
from typing import Any, override

import structlog
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shf import __version__
from shf.config import ConfigError, SubscriptionConfig, redact_url
from shf.core.encoding import escape_unprintable
from shf.core.logging import LogRateLimiter
from shf.core.models import DeliveryResult, Message
from shf.http.request import Request, SendRequest
from shf.templates.syntax import is_template

EXPORT_WARNING_INTERVAL = 60.0

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_PROPAGATOR = TraceContextTextMapPropagator()
_CONTEXT_HEADERS = frozenset({"traceparent", "tracestate"})


def create_tracer() -> Tracer:
    """Set up the SDK from the OTEL_* variables. It exports the last spans at exit. Raises ConfigError."""
    logging.getLogger("opentelemetry").addHandler(_ExportErrorHandler(logging.WARNING))
    resource = Resource.create({SERVICE_NAME: "shf", SERVICE_VERSION: __version__})
    provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
    for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
        exporter_type = _load_exporter_type(name.strip())
        try:
            provider.add_span_processor(BatchSpanProcessor(exporter_type()))
        except Exception as error:  # The message could contain OTEL_EXPORTER_OTLP_HEADERS.
            raise ConfigError([f"an OTEL_* variable is invalid for {name}: {type(error).__name__}"]) from None
    return provider.get_tracer("shf", __version__)


def add_span(send: SendRequest, tracer: Tracer, subscription: SubscriptionConfig) -> SendRequest:
    """A span is a child of its message's context, or links those of a batch. The receiver's is its child."""
    span_name = f"process {subscription.subject}"
    common_attributes = {
        "messaging.system": subscription.broker,
        "messaging.operation.type": "process",
        "messaging.operation.name": "process",
        "messaging.destination.subscription.name": subscription.name,
    }
    if subscription.endpoint:
        common_attributes["url.template" if is_template(subscription.endpoint) else "url.full"] = redact_url(
            subscription.endpoint
        )
    injects_context = "traceparent" not in subscription.configured_header_names

    async def send_in_span(request: Request) -> DeliveryResult:
        message = request.message
        contexts = list(map(_extract_context, message.list_members()))
        parent, links = (Context(), _create_links(contexts)) if subscription.batch else (contexts[0], [])
        attributes = common_attributes | _describe_request(request, is_batch=subscription.batch is not None)
        span = tracer.start_span(span_name, parent, SpanKind.CONSUMER, attributes, links)
        try:
            message.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
            if injects_context:
                carrier: dict[str, str] = {}
                _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
                headers = [header for header in request.headers if header[0].lower() not in _CONTEXT_HEADERS]
                request.headers = [*headers, *carrier.items()]
            result = await send(request)
            _record_result(span, result, is_healthy=result.status in subscription.healthy_status)
            return result
        finally:
            span.end()

    return send_in_span


def _load_exporter_type(name: str) -> Any:
    if name == "otlp":
        variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
        protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf").strip()
        if protocol not in _OTLP_EXPORTERS:
            raise ConfigError([f"$OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, not {protocol}"])
        name = _OTLP_EXPORTERS[protocol]
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry_point.load()
    raise ConfigError([f"$OTEL_TRACES_EXPORTER names {name}, which is not installed: write otlp or none"])


def _extract_context(message: Message) -> Context:
    carrier = {name.lower(): value for name, value in message.headers if name.lower() in _CONTEXT_HEADERS}
    return _PROPAGATOR.extract(carrier, Context())


def _create_links(contexts: Sequence[Context]) -> list[Link]:
    span_contexts = (trace.get_current_span(context).get_span_context() for context in contexts)
    return [Link(span_context) for span_context in span_contexts if span_context.is_valid]


def _describe_request(request: Request, *, is_batch: bool) -> dict[str, Any]:
    message, endpoint = request.message, request.endpoint
    attributes: dict[str, Any] = {
        # One string that is not UTF-8 would fail the export of all spans in its batch.
        "messaging.destination.name": escape_unprintable(message.subject),
        "http.request.method": endpoint.method,
        "server.address": endpoint.url.host,
        "server.port": endpoint.url.port,
        "shf.attempt": message.attempt,
    }
    if is_batch:
        attributes["messaging.batch.message_count"] = message.message_count
    else:
        attributes["messaging.message.id"] = escape_unprintable(message.idempotency_key)
        attributes["messaging.message.body.size"] = len(message.payload)
    if message.failures is not None:
        attributes["http.request.resend_count"] = message.failures.count
    return attributes


def _record_result(span: Span, result: DeliveryResult, *, is_healthy: bool) -> None:
    if status := result.status or result.overruled_status:
        span.set_attribute("http.response.status_code", status)
    if not is_healthy:
        span.set_attribute("error.type", result.error_kind.label if result.error_kind else str(result.status))
        span.set_status(StatusCode.ERROR, escape_unprintable(str(result)))


class _ExportErrorHandler(logging.Handler):
    """Logs only the templates of the SDK's messages, whose arguments can contain URLs and credentials."""

    _limiter = LogRateLimiter(1, EXPORT_WARNING_INTERVAL)

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if self._limiter.try_acquire(None, monotonic()) is not None:
            cause = str(record.msg).partition("%")[0].strip(" :,")
            structlog.get_logger().warning("tracing error", cause=cause, effect="deliveries continue")
