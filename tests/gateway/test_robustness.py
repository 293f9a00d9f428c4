"""Invalid input gets a descriptive 4xx error, never status 500."""

import codecs
import copy
import json
import random

import pytest

from kvferry.gateway import service
from kvferry.gateway.http.app import OPERATIONS
from kvferry.gateway.limits import MAX_CONTAINERS, MAX_NESTING, MAX_STRINGS, MAX_VALUES
from tests.support.gateway import DOCK_FUNCTION, make_chat_tools, run_scripted_gateway

pytestmark = pytest.mark.asyncio(loop_scope="module")
CHAT_PATH = "/v1/chat/completions"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"messages": "\xff"}',
        b'{"model": "\\ud800"}',
        b'{"n": NaN}',
        b'{"n": 1e999}',
    ],
)
async def test_malformed_json_returns_400(api, data):
    assert (await api.post(CHAT_PATH, None, data=data, status=400))["error"][
        "type"
    ] == "invalid_request_error"


async def test_bom_and_integral_floats_are_accepted(api):
    body = {"messages": [{"role": "user", "content": "🦭"}], "top_k": 40.0, "temperature": 1.0}
    await api.post(CHAT_PATH, None, data=codecs.BOM_UTF8 + json.dumps(body).encode())
    assert "🦭<|im_end|>" in api.last_prompt
    assert api.last_request.params.top_k == 40


async def test_nesting_depth_is_limited(api):
    def make_nested_body(depth):
        inner = "[" * (depth - 1) + "]" * (depth - 1)
        return f'{{"messages": [{{"role": "user"}}], "metadata": {inner}}}'.encode()

    await api.post(CHAT_PATH, None, data=make_nested_body(MAX_NESTING))
    for depth in (MAX_NESTING + 1, 50_000):
        assert (await api.post(CHAT_PATH, None, data=make_nested_body(depth), status=400))["error"][
            "code"
        ] == "too_deep"
    await api.chat("[" * 500)


async def test_container_limit_ignores_brackets_in_strings(api):
    text = '\\"{[\\' * MAX_CONTAINERS
    await api.chat(user=text, metadata=[[]] * (MAX_CONTAINERS - 4))
    error = (await api.chat(user=text, metadata=[[]] * (MAX_CONTAINERS - 3), status=400))["error"]
    assert error["code"] == "too_many"


async def test_values_strings_and_total_prompt_tokens_are_limited(api, monkeypatch):
    for data in (b"[%b1]" % (b"1," * (MAX_VALUES + 1)), b'[%b""]' % (b'"",' * MAX_STRINGS)):
        assert (await api.post(CHAT_PATH, None, data=data, status=400))["error"]["code"] == "too_many"
    monkeypatch.setattr(service, "MAX_PROMPT_TOKENS", 5000)
    await api.post("/v1/completions", {"prompt": [5] * 1000, "n": 5})
    await api.post("/v1/completions", {"prompt": [[5] * 1000] * 2, "n": 3}, status=400)


async def test_body_size_is_limited_with_or_without_content_length():
    async def iter_chunks():
        for _ in range(3):
            yield b" " * 500

    async with run_scripted_gateway(max_body_bytes=1000) as api:
        assert "1000" in (await api.chat("a" * 1000, status=413))["error"]["message"]
        await api.post(CHAT_PATH, None, data=iter_chunks(), status=413)
        await api.chat("a" * 800)


async def test_invalid_routes_and_encodings_return_json_errors(api):
    assert "POST" in (await api.get(CHAT_PATH, status=405))["error"]["message"]
    assert "/docs" in (await api.get("/v1/images", status=404))["error"]["message"]
    await api.post(CHAT_PATH, {}, headers={"Content-Encoding": "zstd"}, status=415)
    for path in ("/v1/receipts/%ff%00", "/v1/conversations/%0d%0a", "/v1/models/%ed%a0%80", "/%0a"):
        await api.get(path, status=404)


TEXT = [{"type": "text", "text": "Ahoy"}]
CALL = {"id": "c", "type": "function", "function": {"name": "dock", "arguments": "{}"}}
ITEMS = [
    {"role": "user", "content": TEXT},
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "c", "name": "dock", "arguments": "{}", "namespace": "n"},
    {"type": "function_call_output", "call_id": "c", "output": TEXT},
]
CHAT_BODY = {
    "messages": [
        {"role": "user", "content": TEXT},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool"},
        {"role": "user", "content": "{{q}}"},
    ],
    "segments": {"q": {"text": "Tide?"}},
    "segment_reuse": {"mode": "shift", "max_distance": 1},
    "tools": make_chat_tools(DOCK_FUNCTION),
    "tool_choice": {"type": "function", "function": {"name": "dock"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
}
VALID_BODIES = {
    CHAT_PATH: CHAT_BODY,
    "/tokenize": CHAT_BODY,
    "/detokenize": {"tokens": [5, 6]},
    "/v1/completions": {
        "prompt": [[5], [6]],
        "logprobs": 1,
        "echo": True,
        "structured_outputs": {"choice": ["a"]},
    },
    "/v1/embeddings": {"input": ["a", [5, 6]], "dimensions": 8},
    "/v1/outcomes": {"task_id": "t", "accepted": True, "verifier": "v"},
    "/v1/conversations": {"items": ITEMS, "metadata": {"a": "b"}},
    "/v1/responses": {
        "input": ITEMS,
        "tools": [
            {"type": "namespace", "name": "n", "tools": [DOCK_FUNCTION, {"type": "custom", "name": "p"}]}
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "dock"}]},
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "dock", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
        ],
        "tools": [{"name": "dock", "input_schema": DOCK_FUNCTION["parameters"]}],
        "thinking": {"type": "enabled", "budget_tokens": 5},
    },
}
FUZZ_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2,
    10**30,
    1e308,
    0.5,
    "",
    "a",
    "\0港",
    [],
    [None],
    [[]],
    ["a"],
    [-1],
    {},
]
FUZZ_VALUES += [{"type": "a"}, {"a": None}, {"1": 1}, [{}], [{"id": "a"}], "item_reference", "assistant"]


def iter_locations(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from iter_locations(child)


@pytest.mark.parametrize("path", VALID_BODIES)
async def test_mutated_body_never_causes_a_server_error(api, path):
    await api.post(path, VALID_BODIES[path])
    rng = random.Random(path)
    (body_type,) = [
        operation.body for operation in OPERATIONS if (operation.method, operation.path) == ("POST", path)
    ]
    for _ in range(250):
        body = json.loads(json.dumps(VALID_BODIES[path]))
        container, key = rng.choice(
            [*iter_locations(body), *((body, name) for name in body_type.__struct_fields__)]
        )
        container[key] = copy.deepcopy(rng.choice(FUZZ_VALUES))
        async with api.http.post(path, json=body) as response:
            text = await response.text()
            assert response.status in (200, 400, 404) and "server_error" not in text, (body, text)


async def test_too_many_scores_or_placeholders_never_reach_a_worker(api):
    body = {"prompt": [5] * 4000, "prompt_logprobs": 20, "max_tokens": 0, "n": 13}
    assert (await api.post("/v1/completions", body, status=400))["error"]["code"] == "too_many"
    reply = await api.chat("{{q}}" + "{{" * 100_000, segments={"q": {"text": "a"}}, status=400)
    assert reply["error"]["code"] == "too_many" and not api.worker.requests
