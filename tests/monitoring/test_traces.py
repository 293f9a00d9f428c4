import asyncio
import json
import logging
from contextlib import asynccontextmanager

import pytest
import typer
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvferry import client
from kvferry.cli.observability_options import check_otlp_endpoint
from kvferry.core.logs import JsonFormatter
from tests.support.gateway import find_free_port, run_scripted_gateway

TRACE_ID, PARENT_SPAN_ID = "4b" * 16, "7c" * 8
REMOTE_PREFILL_CLUSTER = {"prefill": 1, "prefill_at": "remote"}


@asynccontextmanager
async def run_collector():
    spans = []

    async def receive(request):
        assert request.path == "/v1/traces"
        batch = ExportTraceServiceRequest.FromString(await request.read())
        spans.extend(
            span
            for resource in batch.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        )
        return web.Response()

    async with RawTestServer(receive, host="127.0.0.1") as server:
        yield check_otlp_endpoint(f"http://127.0.0.1:{server.port}"), spans


async def test_spans_follow_traceparent_over_http_and_grpc():
    port = find_free_port()
    async with (
        run_collector() as (url, spans),
        run_scripted_gateway(otlp_traces_endpoint=url, cluster=REMOTE_PREFILL_CLUSTER, grpc_port=port) as api,
        client.AsyncClient(f"127.0.0.1:{port}") as rpc,
    ):
        await api.chat("a secret " * 20, headers={"traceparent": f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01"})
        await api.chat(headers={"traceparent": f"00-{'11' * 16}-{PARENT_SPAN_ID}-00"})  # Not sampled.
        new_reply = await api.chat(headers={"traceparent": "nonsense"})
        new_trace_id = (await api.get(f"/v1/receipts/{new_reply['id']}"))["trace_id"]
        rpc._stubs.metadata = (("traceparent", f"00-{'22' * 16}-{PARENT_SPAN_ID}-01"),)
        await rpc.chat("Ahoy")

    roots = {span.trace_id.hex(): span for span in spans if span.name == "request"}
    parents = {trace: root.parent_span_id.hex() for trace, root in roots.items()}
    assert parents == {TRACE_ID: PARENT_SPAN_ID, "22" * 16: PARENT_SPAN_ID, new_trace_id: ""}
    root = roots[TRACE_ID]
    children = [span for span in spans if span.parent_span_id == root.span_id]
    assert [span.name for span in children] == ["context", "route", "queue", "prefill", "decode", "transfer"]
    for span in children[:-1]:
        assert (
            root.start_time_unix_nano
            <= span.start_time_unix_nano
            <= span.end_time_unix_nano
            <= root.end_time_unix_nano
        )
    assert "secret" not in str(spans)


async def test_no_spans_are_exported_without_an_endpoint(monkeypatch):
    async with run_collector() as (url, spans):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", url)
        async with run_scripted_gateway() as api:
            reply = await api.chat(headers={"traceparent": f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01"})
            assert (await api.get(f"/v1/receipts/{reply['id']}"))["trace_id"] == TRACE_ID
    assert not spans


@pytest.mark.parametrize("url", ["", "collector:4317", "grpc://collector", "http://", "http://a:port"])
def test_endpoint_must_be_an_http_url(url):
    with pytest.raises(typer.BadParameter):
        check_otlp_endpoint(url)


async def test_json_log_lines_have_their_own_request_id(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "kvferry")
    caplog.handler.setFormatter(JsonFormatter())
    async with run_scripted_gateway() as api:
        submit = api.gateway.service.router.submit

        def log_and_submit(request_id, *arguments, **options):
            logging.getLogger("kvferry.test").warning("%s", request_id)
            return submit(request_id, *arguments, **options)

        monkeypatch.setattr(api.gateway.service.router, "submit", log_and_submit)
        replies = await asyncio.gather(
            *(api.chat("a secret", headers={"X-Task-Id": f'"{i}'}) for i in range(3))
        )
    lines = [json.loads(line) for line in caplog.text.splitlines()]
    for index, reply in enumerate(replies):
        warning, summary = (line for line in lines if line["request_id"] == reply["id"])
        assert (warning["level"], warning["message"]) == ("warning", f"{reply['id']}-0")
        assert (summary["outcome"], summary["task_id"]) == ("completed", f'"{index}')
    assert "secret" not in caplog.text
