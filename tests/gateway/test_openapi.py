"""The OpenAPI document matches the actual response schemas and parameter ranges."""

import jsonschema
import pytest

from tests.support.gateway import DOCK_FUNCTION, MODEL_NAME, format_tool_call, make_chat_tools

pytestmark = pytest.mark.asyncio(loop_scope="module")
MESSAGES = [{"role": "user", "content": "Ahoy"}]


async def test_replies_match_their_schemas(api):
    document = await api.get("/openapi.json")
    unchecked = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    path_params = {"model": MODEL_NAME}

    async def check_reply(method, path, body=None, status=200):
        api.reset()
        api.queue_replies("<think>Ebb</think>Aye" + format_tool_call("dock", berth=1))
        reply = await api.request(method, path.format(**path_params), body, status=status)
        content = document["paths"][path][method.lower()]["responses"]["200" if status == 200 else "default"]
        is_stream = isinstance(reply, list)
        media_type = "text/event-stream" if is_stream else next(iter(content["content"]))
        schema = content["content"][media_type]["schema"] | {"components": document["components"]}
        for value in reply if is_stream else [reply]:
            if value != "[DONE]":
                jsonschema.Draft202012Validator(schema).validate(value)
        unchecked.discard((method, path))
        return reply

    choice_fields = {"return_token_ids": True, "stream_options": {"include_usage": True}}
    anthropic_tools = [{"name": "dock", "input_schema": DOCK_FUNCTION["parameters"]}]
    bodies = {
        "/v1/chat/completions": {
            "messages": MESSAGES,
            "tools": make_chat_tools(DOCK_FUNCTION),
            "logprobs": True,
            **choice_fields,
        },
        "/v1/completions": {
            "prompt": "a b",
            "echo": True,
            "logprobs": 1,
            "prompt_logprobs": 1,
            **choice_fields,
        },
        "/v1/messages": {"messages": MESSAGES, "tools": anthropic_tools, "thinking": {"type": "adaptive"}},
        "/v1/responses": {"input": "Ahoy", "tools": [DOCK_FUNCTION], "top_logprobs": 1},
    }
    for path, body in bodies.items():
        await check_reply("POST", path, body | {"stream": True})
        await check_reply("POST", path, body | {"temperature": -1}, status=400)
        path_params["response_id"] = (await check_reply("POST", path, body))["id"]
    conversation = await check_reply("POST", "/v1/conversations", {"metadata": {"a": "b"}})
    path_params["conversation_id"] = conversation["id"]
    items = await check_reply("POST", "/v1/conversations/{conversation_id}/items", {"items": MESSAGES})
    path_params["item_id"] = items["first_id"]
    for path, body in {
        "/v1/conversations/{conversation_id}": {},
        "/v1/embeddings": {"input": "a"},
        "/v1/responses/input_tokens": {"input": "a"},
        "/v1/messages/count_tokens": {"messages": MESSAGES},
        "/v1/outcomes": {"task_id": "a", "accepted": True, "verifier": "b"},
        "/tokenize": {"prompt": "a", "return_token_strs": True},
        "/detokenize": {"tokens": [5]},
    }.items():
        await check_reply("POST", path, body)
    for method, path in sorted(
        unchecked, reverse=True
    ):  # GET first, then DELETE from the innermost resource.
        if method != "POST":
            await check_reply(method, path)
    assert unchecked == {("POST", "/v1/load_lora_adapter"), ("POST", "/v1/unload_lora_adapter")}


async def test_documented_ranges_and_defaults_are_enforced(api):
    properties = (await api.get("/openapi.json"))["components"]["schemas"]["CompletionRequest"]["properties"]
    await api.post("/v1/completions", {"prompt": "a"})
    defaults = {name: schema["x-default"] for name, schema in properties.items() if "x-default" in schema}
    assert len(defaults) == 8 and defaults == {
        name: getattr(api.last_request.params, name) for name in defaults
    }
    for name, schema in properties.items():
        for keyword, step in ("minimum", -1), ("maximum", 1):
            if keyword in schema and name != "thinking_token_budget":
                body = {"prompt": "a", "echo": True}
                await api.post("/v1/completions", body | {name: schema[keyword]})
                await api.post("/v1/completions", body | {name: schema[keyword] + step}, status=400)
