"""Builds OpenTelemetry spans from a finished response's record. Imported only if tracing is enabled."""

import logging
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvferry.receipts.records import ResponseRecord, RunRecord

_EXPORT_TIMEOUT_S = 3  # Also bounds the shutdown delay that an unreachable collector causes.
_MAX_TRANSFERS = 64
_MAX_SPANS = 192  # An embedding batch has thousands of spans, which would overflow the exporter's queue.
_OPERATION_NAMES = {"completions": "text_completion", "embeddings": "embeddings"}


class TraceExporter:
    """Exports spans from a background thread with a bounded queue. It sets no global provider."""

    def __init__(self, endpoint: str, run: RunRecord) -> None:
        self._model = run.model
        logging.getLogger("opentelemetry.trace.span").setLevel(
            logging.ERROR
        )  # It logs invalid `tracestate` values.
        service_attributes = {
            "service.name": "kvferry",
            "service.version": run.kvferry,
            "kvferry.run_id": run.run_id,
        }
        resource = Resource.create(service_attributes).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=_EXPORT_TIMEOUT_S))
        )
        self._tracer = self._provider.get_tracer("kvferry")

    def export_response(self, record: ResponseRecord, carrier: dict[str, str]) -> str | None:
        """Export `record`. Return the trace ID, or None if the trace is not sampled."""
        parent = TraceContextTextMapPropagator().extract(carrier, Context())
        root = self._tracer.start_span(
            "request",
            parent,
            trace.SpanKind.SERVER,
            self._build_attributes(record),
            start_time=record.received_us * 1000,
        )
        if not root.is_recording():
            return None
        context = trace.set_span_in_context(root, parent)

        def add_child_span(name: str, start_us: int, end_us: int, **attributes: Any) -> None:
            prefixed = {f"kvferry.{key}": value for key, value in attributes.items()}
            self._tracer.start_span(name, context, attributes=prefixed, start_time=start_us * 1000).end(
                end_us * 1000
            )

        add_child_span("context", record.received_us, record.prepared_us)
        add_child_span("route", record.prepared_us, record.routed_us or record.ended_us)
        for span in record.spans[:_MAX_SPANS]:
            add_child_span(
                span.name,
                span.start_us,
                span.end_us,
                worker=span.worker,
                tokens=span.tokens,
                sequence=span.request_id,
            )
        for transfer in record.transfers[:_MAX_TRANSFERS]:
            field_names = ("source_worker", "destination_worker", "direction", "transport", "bytes", "status")
            add_child_span(
                "transfer",
                transfer.submit_us,
                transfer.completion_us,
                **{name: getattr(transfer, name) for name in field_names},
            )
        for migration in record.migrations:
            root.add_event("migration", {"kvferry.worker": migration.source_worker}, migration.lost_us * 1000)
        if record.outcome == "failed":
            root.set_status(trace.StatusCode.ERROR)
        root.end(record.ended_us * 1000)
        return trace.format_trace_id(root.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()

    def _build_attributes(self, record: ResponseRecord) -> dict[str, str | int]:
        return {
            "gen_ai.operation.name": _OPERATION_NAMES.get(record.api, "chat"),
            "gen_ai.request.model": self._model,
            "gen_ai.response.id": record.response_id,
            "gen_ai.usage.input_tokens": record.cached_tokens + record.remote_tokens + record.local_tokens,
            "gen_ai.usage.output_tokens": record.output_tokens,
            "kvferry.cached_tokens": record.cached_tokens,
            "kvferry.api": record.api,
            "kvferry.outcome": record.outcome,
            **({"kvferry.task_id": record.task_id} if record.task_id else {}),
        }
