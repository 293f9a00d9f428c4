import json

import pytest
from anthropic.types import Message

from tests.support.gateway import DOCK_FUNCTION, LABEL_FUNCTION, TIDE_FUNCTION, format_tool_call

pytestmark = pytest.mark.asyncio(loop_scope="module")
TOOLS = [
    {"name": tool["name"], "input_schema": tool["parameters"]}
    for tool in (DOCK_FUNCTION, LABEL_FUNCTION, TIDE_FUNCTION)
]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def post_message(api, messages="Ahoy", status=200, path="", **fields):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    body = {"max_tokens": 500, "messages": messages, **fields}
    return api.post(f"/v1/messages{path}?beta=true", body, status=status)


def aggregate_stream(events):
    assert [events[i]["type"] for i in (0, -2, -1)] == ["message_start", "message_delta", "message_stop"]
    message, block = events[0]["message"], None
    for event in events[1:-2]:
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if event["type"] == "content_block_start":
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            (key,) = event["delta"].keys() - {"type"}
            block[key] = block.get(key, "") + event["delta"][key]
        else:
            if block["type"] == "tool_use":
                block["input"] = json.loads(block.pop("partial_json"))
            message["content"].append(block)
            block = None
    return message | events[-2]["delta"] | {"usage": events[-2]["usage"]}


@pytest.mark.parametrize("chunk", [None, 1, 4, 1000])
async def test_streamed_blocks_match_non_streaming(api, chunk):
    api.worker.chunk, api.worker.step_s = chunk or 1, 1e-4
    api.queue_replies(
        "<think>Which 港?</think>Looking.\n"
        + format_tool_call("label", text="\t🦭\n")
        + "\n"
        + format_tool_call("tide")
    )
    reply = await post_message(api, tools=TOOLS, thinking=THINKING, stream=bool(chunk))
    message = Message.model_validate(aggregate_stream(reply) if chunk else reply)
    thinking_block, text, label, tide = message.content
    assert (thinking_block.thinking, text.text.strip()) == ("Which 港?", "Looking.")
    assert (label.name, label.input, tide.name, tide.input) == ("label", {"text": "\t🦭\n"}, "tide", {})
    assert label.id != tide.id and message.stop_reason == "tool_use"
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == len(api.last_prompt_ids)
    assert api.last_request.params.constraint.thinking.budget == 1024


async def test_float_overflow_is_preserved_in_tool_input(api):
    api.queue_replies(format_tool_call("dock", berth=7).replace("7", "1e999"))
    assert (await post_message(api, tools=TOOLS))["content"][0]["input"] == {"berth": float("inf")}


async def test_stop_reasons(api):
    api.queue_replies(
        "port bow stern", "port bow stern", "port bow stern", format_tool_call("label", text="sea " * 99)
    )
    replies = [
        await post_message(api, **fields) for fields in ({}, {"stop_sequences": ["bow"]}, {"max_tokens": 1})
    ]
    assert [(r["content"][0]["text"], r["stop_reason"], r["stop_sequence"]) for r in replies] == [
        ("port bow stern", "end_turn", None),
        ("port ", "stop_sequence", "bow"),
        ("port", "max_tokens", None),
    ]
    truncated = await post_message(api, tools=TOOLS, max_tokens=30)
    assert (truncated["stop_reason"], truncated["content"][0]["input"]) == ("max_tokens", {})


async def test_coding_agent_turns_extend_one_prefix(api):
    messages, prompts, cached_tokens = (
        [{"role": "user", "content": [{"type": "text", "text": "Sail"}]}],
        [],
        [],
    )
    for turn in range(3):
        messages.append({"role": "system", "content": f"Fuel at {60 - turn}%"})
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn};"},
            {"type": "text", "text": "You steer a ferry.", "cache_control": {"type": "ephemeral"}},
        ]
        api.queue_replies(format_tool_call("dock", berth=turn))
        fields = {
            "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": "u"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "max_tokens": 64000,
        }
        reply = aggregate_stream(await post_message(api, messages, system=system, stream=True, **fields))
        token_count = await post_message(api, messages, path="/count_tokens", system=system, **fields)
        assert token_count == {"input_tokens": len(api.last_prompt_ids)}
        assert (
            api.last_prompt.split("<|im_start|>")[-2].startswith("user")
            and f"{60 - turn}%" in api.last_prompt
        )
        prompts.append(api.last_prompt)
        cached_tokens.append(reply["usage"]["cache_read_input_tokens"])
        parts = [{"type": "text", "text": "ebb"}, {"type": "text", "text": "0.4 m"}]
        result = {"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": parts}
        messages += [
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": [result]},
        ]
    assert prompts[1].startswith(prompts[0]) and prompts[2].startswith(prompts[1])
    assert cached_tokens[0] < cached_tokens[1] < cached_tokens[2]
    assert "ebb\n0.4 m" in api.last_prompt and "You steer a ferry." in api.last_prompt
    assert "billing" not in api.last_prompt and "web_search" not in api.last_prompt


async def test_thinking_is_disabled_by_default_and_replayed_from_history(api):
    thinking_block = {"type": "thinking", "thinking": "Berth 4 is free", "signature": "x"}
    turn = {"role": "assistant", "content": [thinking_block, {"type": "text", "text": "Four"}]}
    await post_message(
        api, [{"role": "user", "content": "Where?"}, turn, {"role": "user", "content": "Why?"}]
    )
    assert "<think>Berth 4 is free</think>Four" in api.last_prompt and api.last_prompt.endswith(
        "<think></think>"
    )


async def test_final_assistant_message_is_continued(api):
    await post_message(
        api, [{"role": "user", "content": "Name a fish"}, {"role": "assistant", "content": "A her"}]
    )
    assert api.last_prompt.endswith("assistant\nA her")


async def test_schema_constrains_the_output(api):
    await post_message(api, output_config={"format": {"type": "json_schema", "schema": {"const": "oar"}}})
    assert "oar" in api.last_request.params.constraint.grammar


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "`image`"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}]}]},
            "`image`",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "document", "source": {}}]}]}, "`document`"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
    ],
)
async def test_errors_use_the_anthropic_format(api, fields, expected_text):
    reply = await post_message(api, status=400, **fields)
    assert (reply["type"], reply["error"]["type"]) == ("error", "invalid_request_error")
    assert expected_text in reply["error"]["message"]
