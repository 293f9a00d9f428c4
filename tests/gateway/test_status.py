import re

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvferry.gateway.http import console
from kvferry.gateway.http.app import OPERATIONS
from tests.support.gateway import (
    DOCK_FUNCTION,
    MODEL_NAME,
    format_tool_call,
    make_chat_tools,
    run_gateway_processes,
    run_scripted_gateway,
)
from tests.support.scripted_worker import run_scripted_cluster

pytestmark = pytest.mark.asyncio(loop_scope="module")


def parse_samples(text):
    families = text_string_to_metric_families(text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


async def test_models_cluster_and_receipts(api):
    (model,) = (await api.get("/v1/models"))["data"]
    assert (model["id"], model["max_model_len"]) == (MODEL_NAME, 4096)
    assert await api.get(f"/v1/models/{MODEL_NAME}") == model
    cluster = await api.get("/v1/cluster")
    assert [(worker["role"], worker["blocks_in_use"]) for worker in cluster["workers"]] == [
        ("decode", 0),
        ("prefill", 0),
    ]

    messages = [{"role": "user", "content": "Dock"}, {"role": "tool", "content": "Error: no such file"}]
    reply = await api.chat(messages, n=2, tool_error_hints=True)
    receipt = await api.get(f"/v1/receipts/{reply['id']}")
    assert receipt["run_id"] == cluster["run_id"] and len(receipt["interventions"]) == 1
    assert [phase["name"] for phase in receipt["spans"]] == ["queue", "prefill", "decode"] * 2
    assert receipt["transfers"][0]["source_worker"] == "prefill-0"


async def test_clients_cannot_add_metric_labels(api):
    async def get_series_after_requests(name):
        await api.chat(name, cache_salt=name, user=name)
        await api.chat(model=name, status=404)
        await api.get(f"/{name}", status=404)
        return parse_samples(await api.get("/metrics")).keys()

    assert await get_series_after_requests("one") == await get_series_after_requests("two")


@pytest.mark.parametrize(
    ("ttft_ms", "tpot_ms", "expected_count"), [(1e9, 1e9, 1), (1e-4, 1e9, 0), (1e9, 1e-4, 0)]
)
async def test_goodput_requires_both_ttft_and_tpot_targets(ttft_ms, tpot_ms, expected_count):
    async with run_scripted_gateway(first_token_ms=ttft_ms, per_token_ms=tpot_ms) as api:
        api.queue_replies(format_tool_call("dock", berth=3))
        reply = await api.chat(tools=make_chat_tools(DOCK_FUNCTION))
        samples = parse_samples(await api.get("/metrics"))
    assert (samples["kvferry_good_requests_total",], samples["kvferry_tool_calls_total",]) == (
        expected_count,
        1,
    )
    assert samples["kvferry_good_tokens_total",] == expected_count * reply["usage"]["completion_tokens"]


async def test_gateways_on_one_port_share_metrics_and_receipts(redis_url):
    cluster = run_scripted_cluster(lambda _: [500, 501], prefill=1, prefill_at="remote", redis_url=redis_url)
    async with cluster as (info, _), run_gateway_processes(2, info) as (gateways, http):
        for i in range(30):
            reply = await (await http.post("/v1/completions", json={"prompt": [i] * 10})).json()
            assert (await http.get(f"/v1/receipts/{reply['id']}")).status == 200
        gateways[0].terminate()  # Its counters must persist.
        assert await gateways[0].wait() == 0
        samples = parse_samples(await (await http.get("/metrics")).text())
    assert samples["kvferry_requests_total", "completions", "completed"] == 30
    assert samples["kvferry_time_to_first_token_seconds_count",] == 30
    assert samples["kvferry_generation_tokens_total",] == 60
    assert samples["kvferry_remote_prefill_ratio",] == 0.9
    assert samples["kvferry_worker_alive", "prefill", "prefill-0"] == 1


async def test_openapi_covers_all_routes_and_docs_page_is_self_contained(api):
    document = await api.get("/openapi.json")
    assert sum(map(len, document["paths"].values())) == len(OPERATIONS) - 2 - len(console.OPERATIONS)
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]
    validator = jsonschema.Draft202012Validator(body["schema"] | {"components": document["components"]})
    assert validator.is_valid({"messages": [{"role": "user", "content": "Ahoy"}], "top_k": 3})
    assert not validator.is_valid({"messages": [{"role": "captain"}]})
    page = await api.get("/docs")
    assert all(path in page for path in document["paths"]) and "cache_salt" in page
    links = set(re.findall(r'(?:href|src)="(.*?)"', page))
    assert links - {f"#{name}" for name in document["components"]["schemas"]} == {
        "openapi.json",
        "./",
        "data:,",
    }
