"""OpenTelemetry spans, as an OTLP receiver decodes them, and the trace ID in logs."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.harness import Endpoint, get_free_port

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACE_HEADERS = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "vendor=1"}


def list_spans(exports):
    scopes = [*resource.scope_spans for export in exports for resource in export.resource_spans]
    return [*scope.spans for scope in scopes]


def get_attributes(item):
    return {entry.key: getattr(entry.value, entry.value.WhichOneof("value")) for entry in item.attributes}


@pytest.fixture
def drain_with_collector(nats_system, enter_context):
    """A function that drains with OTLP over HTTP, and returns the daemon and the export requests."""
    collector = enter_context(Endpoint())

    def drain(env=None, **overrides):
        nats_system.configure(**overrides)
        env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.url} | (env or {})
        daemon = nats_system.shf.run("--drain", env=env)
        return daemon, list(map(trace_service_pb2.ExportTraceServiceRequest.FromString, collector.bodies))

    return drain


def test_each_attempt_is_a_span_between_the_publisher_and_the_receiver(
    nats_system, endpoint, drain_with_collector
):
    endpoint.respond = lambda request: 409 if request.occurrence == 1 else 200
    nats_system.publish([b"order"], TRACE_HEADERS)

    daemon, exports = drain_with_collector(
        {"OTEL_SERVICE_NAME": "forwarder"}, endpoint=f"{endpoint.url}?key=hunter2"
    )

    spans = list_spans(exports)
    assert [(span.trace_id.hex(), span.parent_span_id.hex()) for span in spans] == [(TRACE_ID, PARENT_ID)] * 2
    assert [
        (request.headers["traceparent"], request.headers["tracestate"]) for request in endpoint.requests
    ] == [(f"00-{TRACE_ID}-{span.span_id.hex()}-01", "vendor=1") for span in spans]
    failed, delivered = map(get_attributes, spans)
    key = endpoint.requests[0].idempotency_key
    assert (failed["error.type"], failed["messaging.system"], failed["messaging.message.id"]) == (
        "409",
        "nats",
        key,
    )
    assert (delivered["http.response.status_code"], "error.type" in delivered) == (200, False)
    assert get_attributes(exports[0].resource_spans[0].resource)["service.name"] == "forwarder"
    assert "hunter2" not in str(exports)
    assert daemon.get_logs("delivery failed", trace_id=TRACE_ID, subject=nats_system.subject, key=key)


def test_batch_links_its_messages(nats_system, drain_with_collector):
    nats_system.publish([b"1", b"2"], TRACE_HEADERS)
    nats_system.publish([b"3"], {"traceparent": "malformed"})

    (span,) = list_spans(drain_with_collector(batch={"max_messages": 3, "max_wait": "20s"})[1])

    assert ([link.span_id.hex() for link in span.links], span.parent_span_id) == ([PARENT_ID] * 2, b"")
    assert get_attributes(span)["messaging.batch.message_count"] == 3


def test_disabled_sdk_passes_the_context_through_and_logs_its_trace_id(
    nats_system, endpoint, drain_with_collector
):
    endpoint.respond = 422
    nats_system.publish([b"order"], TRACE_HEADERS)

    daemon, exports = drain_with_collector({"OTEL_SDK_DISABLED": "true"}, dead_letter={"on_status": [422]})

    assert (exports, endpoint.requests[0].headers["traceparent"]) == ([], TRACE_HEADERS["traceparent"])
    assert daemon.get_logs("dead letter", trace_id=TRACE_ID)


def test_unreachable_collector_is_logged_and_delays_no_message(nats_system, endpoint, drain_with_collector):
    nats_system.publish([b"order"])
    url = f"http://user:hunter2@127.0.0.1:{get_free_port()}/"

    daemon, _ = drain_with_collector(
        {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": url, "OTEL_EXPORTER_OTLP_TIMEOUT": "1"}
    )

    assert (endpoint.delivered, "hunter2" in daemon.output) == ([b"order"], False)
    assert daemon.get_logs("tracing error")


@pytest.mark.new_interpreter
def test_spans_are_exported_over_grpc(nats_system, drain_with_collector):
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            exports.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    exports, server, address = [], grpc.server(ThreadPoolExecutor(1)), f"127.0.0.1:{get_free_port()}"
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    server.add_insecure_port(address)
    server.start()
    nats_system.publish([b"order"], TRACE_HEADERS)
    try:
        drain_with_collector(
            {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://{address}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        )
    finally:
        server.stop(0).wait()

    assert [span.trace_id.hex() for span in list_spans(exports)] == [TRACE_ID]
