"""Makes a job part of its caller's trace."""

import os
import re
import sys

_TRACEPARENT = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def trace_header() -> dict[str, str]:
    """Return a traceparent header from OpenTelemetry's current span or from TRACEPARENT, if either is there."""
    parent = os.environ.get("TRACEPARENT", "").strip()
    if (trace := sys.modules.get("opentelemetry.trace")) and (
        span := trace.get_current_span().get_span_context()
    ).is_valid:
        parent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return {"traceparent": parent} if _TRACEPARENT.fullmatch(parent) else {}
