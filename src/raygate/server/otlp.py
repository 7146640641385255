"""Sends spans to the collector that OpenTelemetry's standard variables name."""

import contextlib
import logging
import os
from collections.abc import Iterator

from raygate.domain.errors import Invalid, missing_extra
from raygate.services.jobs import tracing


@contextlib.contextmanager
def exporting_spans() -> Iterator[None]:
    """Export spans over OTLP while the block runs, if OpenTelemetry's variables name an endpoint."""
    is_off = (
        os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    )
    if is_off or not _setting("ENDPOINT"):
        yield
        return
    if _setting("PROTOCOL") not in (None, "http/protobuf"):
        raise Invalid("Raygate sends spans as http/protobuf; set OTEL_EXPORTER_OTLP_PROTOCOL to that, or unset it")
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import ReadableSpan
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope
        from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags
    except ImportError:
        raise missing_extra("otel", "exporting traces") from None
    logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)
    batches = BatchSpanProcessor(OTLPSpanExporter())
    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "raygate"})

    def context(trace: str, span: str) -> SpanContext:
        return SpanContext(int(trace, 16), int(span, 16), is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))

    def send(span: tracing.Span) -> None:
        finished = ReadableSpan(
            name=span.name,
            context=context(span.trace, span.id),
            parent=context(span.trace, span.parent) if span.parent else None,
            resource=resource,
            attributes=span.attributes,
            status=Status(StatusCode.ERROR, span.error) if span.error else Status(),
            start_time=int(span.start * 1e9),
            end_time=int(span.end * 1e9),
            instrumentation_scope=InstrumentationScope("raygate"),
        )
        batches.on_end(finished)

    tracing.exporters.append(send)
    try:
        yield
    finally:
        tracing.exporters.remove(send)
        batches.shutdown()  # type: ignore[no-untyped-call]


def _hide_header(record: logging.LogRecord) -> bool:
    """Reword the library's warning of a malformed header, which quotes the header with its token."""
    record.msg, record.args = "a header of OTEL_EXPORTER_OTLP_HEADERS is ignored; write each as NAME=VALUE", ()
    return True


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") or None
