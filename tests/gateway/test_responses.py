import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.gateway import DOCK_FUNCTION, TIDE_FUNCTION, format_tool_call

pytestmark = pytest.mark.asyncio(loop_scope="module")
TOOLS = [{"type": "function", **tool} for tool in (DOCK_FUNCTION, TIDE_FUNCTION)]


def post_response(api, input="Ahoy", status=200, **fields):
    return api.post("/v1/responses", {"input": input, **fields}, status=status)


def get_payload(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


@pytest.fixture(scope="module")
def parse_stream():
    """Return a function that validates a stream against the SDK's types and returns its final response."""
    validate = TypeAdapter(ResponseStreamEvent).validate_python

    def validate_stream(events):
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
        assert events[0]["response"]["output"] == []
        done_items, item = [], None
        for event in events:
            validate(event)
            assert event.get("output_index", len(done_items)) == len(done_items)
            if event["type"] == "response.output_item.added":
                assert item is None
                item, text = event["item"], ""
            elif event["type"] == "response.output_item.done":
                assert (event["item"]["id"], get_payload(event["item"])) == (item["id"], text)
                done_items.append(event["item"])
                item = None
            elif "item_id" in event:
                assert event["item_id"] == item["id"]
                text += event.get("delta", "")
        response = events[-1]["response"]
        assert events[-1]["type"] == f"response.{response['status']}" and response["output"] == done_items
        return response

    return validate_stream


@pytest.mark.parametrize("chunk", [None, 1, 4, 1000])
async def test_streamed_items_match_non_streaming(api, parse_stream, chunk):
    api.worker.chunk, api.worker.step_s = chunk or 1, 1e-4
    api.queue_replies(
        "<think>Which 港?</think>Looking.\n"
        + format_tool_call("dock", berth=17)
        + "\n"
        + format_tool_call("tide")
    )
    reply = await post_response(api, tools=TOOLS, stream=bool(chunk))
    response = parse_stream(reply) if chunk else reply
    assert [(item["type"], get_payload(item).strip()) for item in response["output"]] == [
        ("reasoning", "Which 港?"),
        ("message", "Looking."),
        ("function_call", '{"berth": 17}'),
        ("function_call", "{}"),
    ]
    usage = Response.model_validate(response).usage
    assert usage.input_tokens == len(api.last_prompt_ids)
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    assert await api.get(f"/v1/responses/{response['id']}") == response


async def test_truncated_call_is_incomplete_and_can_be_continued(api, parse_stream):
    api.queue_replies(format_tool_call("dock", berth=10**40))
    response = parse_stream(await post_response(api, tools=TOOLS, max_output_tokens=30, stream=True))
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    await post_response(api, "Try again", tools=TOOLS, previous_response_id=response["id"])
    assert '"name": "dock"' in api.last_prompt.split("<|im_start|>assistant")[1]


async def test_chain_includes_previous_turns_but_not_their_instructions(api):
    api.queue_replies("herring", "cod", "eel")
    first = await post_response(api, "one", instructions="Be curt")
    second = await post_response(api, "two", previous_response_id=first["id"])
    await post_response(api, "three", previous_response_id=second["id"], instructions="Be kind")
    turns = [turn.removesuffix("<|im_end|>\n") for turn in api.last_prompt.split("<|im_start|>")[1:-1]]
    assert [turn.split("\n")[1] for turn in turns] == ["Be kind", "one", "herring", "two", "cod", "three"]
    await post_response(api, "fork", previous_response_id=first["id"])
    assert "herring" in api.last_prompt and "cod" not in api.last_prompt
    items = (await api.get(f"/v1/responses/{second['id']}/input_items"))["data"]
    assert [item["content"] for item in items] == [[{"type": "input_text", "text": "two"}]]
    body = {"input": "fork", "previous_response_id": first["id"]}
    assert (await api.post("/v1/responses/input_tokens", body))["input_tokens"] == len(api.last_prompt_ids)


async def test_missing_response_in_a_chain_is_an_error(api):
    first, unstored = await post_response(api), await post_response(api, store=False)
    second = await post_response(api, previous_response_id=first["id"])
    assert (await api.request("DELETE", f"/v1/responses/{first['id']}"))["deleted"]
    for missing_id in (first["id"], second["id"], unstored["id"], "resp_*", "a:b"):
        error = (await post_response(api, previous_response_id=missing_id, status=404))["error"]
        assert error["code"] == "previous_response_not_found"


async def test_output_items_are_accepted_by_value_or_by_reference(api):
    api.queue_replies("<think>Hm</think>Docking." + format_tool_call("dock", berth=2))
    output = (await post_response(api, tools=TOOLS))["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "Moored"}
    prompts = []
    for items in (output, [{"type": "item_reference", "id": item["id"]} for item in output]):
        await post_response(api, [{"role": "user", "content": "Ahoy"}, *items, result], tools=TOOLS)
        prompts.append(api.last_prompt)
    assert prompts[0] == prompts[1]
    assert (
        f"assistant\n<think>Hm</think>Docking.\n{format_tool_call('dock', berth=2)}<|im_end|>" in prompts[0]
    )
    await post_response(api, [{"type": "item_reference", "id": "msg_gone"}], status=404)


async def test_coding_agent_request(api, parse_stream):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    fields = {
        "tools": [
            TOOLS[0] | {"strict": False},
            {"type": "web_search", "external_web_access": False},
            {"type": "namespace", "name": "mcp__harbour__", "description": "Harbour", "tools": [TOOLS[0]]},
            patch,
        ],
        "instructions": "You write code.",
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"turn": "1"},
        "prompt_cache_key": "thread",
        "tool_choice": "auto",
        "store": False,
        "stream": True,
    }
    items = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": "Go"}]}
        for role in ("developer", "user")
    ]
    calls = [
        format_tool_call("mcp__harbour__dock", berth=1),
        format_tool_call("dock", berth=2),
        format_tool_call("patch", input='+ "a"\n'),
    ]
    api.queue_replies("\n".join(calls))
    namespaced_call, plain_call, custom = output = parse_stream(await post_response(api, items, **fields))[
        "output"
    ]
    assert (namespaced_call["namespace"], namespaced_call["name"], plain_call.get("namespace")) == (
        "mcp__harbour__",
        "dock",
        None,
    )
    assert (custom["type"], custom["input"]) == ("custom_tool_call", '+ "a"\n')
    assert "web_search" not in api.last_prompt and "start: /.+/" in api.last_prompt
    parts = [{"type": "input_text", "text": "done"}]
    results = [{"type": f"{c['type']}_output", "call_id": c["call_id"], "output": parts} for c in output]
    parse_stream(await post_response(api, items + output + results, **fields))
    assert "\n".join(calls) in api.last_prompt and api.last_prompt.count("done") == 3


async def test_logprobs_and_schemas(api, parse_stream):
    api.queue_replies('"oar"')
    schema = {"type": "json_schema", "name": "kit", "schema": {"const": "oar"}}
    events = await post_response(api, text={"format": schema}, top_logprobs=2, stream=True)
    response = parse_stream(events)
    assert "oar" in api.last_request.params.constraint.grammar and response["text"]["format"] == schema
    logprobs = response["output"][0]["content"][0]["logprobs"]
    assert "".join(entry["token"] for entry in logprobs).removesuffix("<|im_end|>") == '"oar"'


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": [{"type": "input_file"}]}]},
            "input_file",
        ),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"type": "function_call", "name": "dock"}]}, "call_id"),
        ({"input": [{"content": "x"}]}, "role"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}] * 2}, "more than once"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"conversation": "a", "previous_response_id": "b"}, "conversation"),
    ],
)
async def test_invalid_field_is_named_in_the_error(api, fields, expected_text):
    assert expected_text in (await post_response(api, status=400, **fields))["error"]["message"]
