"""Lets the server's trace continue the caller's."""

import sys
from typing import Any


def add_current_span(header: Any) -> None:
    """A program that has not imported OpenTelemetry has no span, and pays for no import."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return
    if (span := trace.get_current_span().get_span_context()).is_valid:
        reporting = header.options.reporting
        reporting.traceparent = (
            f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
        )
        reporting.tracestate = span.trace_state.to_header()


def remove_span(header: Any) -> None:
    if (reporting := header.options.reporting).traceparent:
        reporting.traceparent = reporting.tracestate = ""
