"""Decides whether the daemon traces its attempts."""

import os
from collections.abc import Callable
from importlib.util import find_spec

import structlog

from shf.brokers import format_missing_extra_error
from shf.config import SubscriptionConfig
from shf.http.request import SendRequest
lazy from shf.http.tracing import add_span, create_tracer

type TracingMiddleware = Callable[[SendRequest, SubscriptionConfig], SendRequest]

_ENABLING_VARIABLES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)


def create_tracing_middleware() -> TracingMiddleware | None:
    """Return None, having imported nothing, unless a variable names an exporter. Raises ConfigError."""

    def get_variable(name: str) -> str:
        return os.environ.get(name, "").strip().lower()

    is_disabled = (
        get_variable("OTEL_SDK_DISABLED") == "true" or get_variable("OTEL_TRACES_EXPORTER") == "none"
    )
    if is_disabled or not any(map(get_variable, _ENABLING_VARIABLES)):
        return None
    if find_spec("opentelemetry") is None or find_spec("opentelemetry.sdk") is None:
        # Not an error: a platform may set these variables for every process.
        structlog.get_logger().warning("tracing is off", cause=format_missing_extra_error("otel"))
        return None
    tracer = create_tracer()
    return lambda send, subscription: add_span(send, tracer, subscription)
