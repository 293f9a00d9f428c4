import json
import random
import secrets

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.gateway import (
    DOCK_FUNCTION,
    LABEL_FUNCTION,
    TIDE_FUNCTION,
    format_tool_call,
    get_tokenizer,
    make_chat_tools,
    make_function_spec,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
TOOLS = make_chat_tools(DOCK_FUNCTION, LABEL_FUNCTION, TIDE_FUNCTION)


def parse_choices(reply):
    """Return each choice as (reasoning, content, tool calls, finish reason)."""
    ChatCompletion.model_validate(reply)
    return [
        (
            choice["message"].get("reasoning_content", ""),
            choice["message"]["content"] or "",
            [
                (call["function"]["name"], call["function"]["arguments"])
                for call in choice["message"].get("tool_calls", ())
            ],
            choice["finish_reason"],
        )
        for choice in reply["choices"]
    ]


def parse_stream(events):
    """Validate a stream's format, and return its choices as `parse_choices` does."""
    assert events[-1] == "[DONE]"
    assert len({event["id"] for event in events[:-1]}) == 1
    choices, ids = {}, []
    for event in events[:-1]:
        ChatCompletionChunk.model_validate(event)
        for choice in event["choices"]:
            delta = choice["delta"]
            assert (delta.get("role") == "assistant") == (choice["index"] not in choices)
            state = choices.setdefault(choice["index"], ["", "", [], None])
            assert state[3] is None
            state[0] += delta.get("reasoning_content", "")
            state[1] += delta.get("content", "")
            state[3] = choice["finish_reason"]
            for part in delta.get("tool_calls", ()):
                if part["index"] == len(state[2]):
                    assert part["type"] == "function"
                    ids.append(part["id"])
                    state[2].append((part["function"]["name"], part["function"]["arguments"]))
                else:
                    assert part.keys() == {"index", "function"} and part["function"].keys() == {"arguments"}
                    name, arguments = state[2][part["index"]]
                    state[2][part["index"]] = name, arguments + part["function"]["arguments"]
    assert len(set(ids)) == len(ids)
    return [tuple(choices[index]) for index in sorted(choices)]


def make_expected_call(name, **arguments):
    return "", "", [(name, json.dumps(arguments, ensure_ascii=False))], "tool_calls"


@pytest.mark.parametrize(
    ("output", "fields", "expected"),
    [
        (format_tool_call("dock", berth=17), {}, make_expected_call("dock", berth=17)),
        (format_tool_call("tide"), {}, make_expected_call("tide")),
        (
            format_tool_call("label", text="Ærøskøbing 港"),
            {},
            make_expected_call("label", text="Ærøskøbing 港"),
        ),
        (
            format_tool_call("label", text="a </tool_call> b"),
            {},
            make_expected_call("label", text="a </tool_call> b"),
        ),
        (
            format_tool_call("label", text="\t\tcrate 9\n\n"),
            {},
            make_expected_call("label", text="\t\tcrate 9\n\n"),
        ),
        (format_tool_call("dock", berth=5), {"tool_choice": TOOLS[0]}, make_expected_call("dock", berth=5)),
        (
            format_tool_call("dock", berth=3) + "\n" + format_tool_call("dock", berth=8),
            {},
            ("", "", [("dock", '{"berth": 3}'), ("dock", '{"berth": 8}')], "tool_calls"),
        ),
        (
            format_tool_call("dock", berth=1) + "\n" + format_tool_call("dock", berth=6),
            {"parallel_tool_calls": False},
            make_expected_call("dock", berth=1),
        ),
        (
            "<think>six sevens</think>" + format_tool_call("dock", berth=42),
            {"tool_choice": "required"},
            ("six sevens", *make_expected_call("dock", berth=42)[1:]),
        ),
        ("port bow stern keel", {"stop": "w stern k"}, ("", "port bo", [], "stop")),
        ("port bow stern", {"stop": ["w stern k"]}, ("", "port bow stern", [], "stop")),
        ("🦭鱻\u2028\r\n\ndata: x", {}, ("", "🦭鱻\u2028\r\n\ndata: x", [], "stop")),
        ("a b c d e f", {"max_tokens": 5, "max_completion_tokens": 3}, ("", "a b c", [], "length")),
        ("", {}, ("", "", [], "stop")),
    ],
)
async def test_streaming_matches_non_streaming_for_any_chunk_size(api, output, fields, expected):
    api.queue_replies(output)
    assert parse_choices(await api.chat(tools=TOOLS, **fields)) == [expected]
    rng = random.Random(output)
    for chunk in (1, 1000, lambda: rng.randint(1, 6)):
        api.worker.chunk, api.worker.step_s = chunk, 1e-4
        api.queue_replies(output)
        assert parse_stream(await api.chat(tools=TOOLS, stream=True, **fields)) == [expected]


async def test_truncated_tool_call_finishes_with_length_and_is_valid_history(api):
    api.queue_replies(*[format_tool_call("label", text="sea " * 200)] * 2)
    reply = await api.chat(tools=TOOLS, max_tokens=30)
    assert parse_choices(reply) == parse_stream(await api.chat(tools=TOOLS, max_tokens=30, stream=True))
    assert reply["choices"][0]["finish_reason"] == "length"
    message = reply["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "bad JSON"}
    await api.chat([{"role": "user", "content": "Label"}, message, result], tools=TOOLS)
    assert "bad JSON" in api.last_prompt


async def test_usage_chunk_is_last_and_requires_include_usage(api):
    events = await api.chat(stream=True, stream_options={"include_usage": True})
    assert events[-2]["choices"] == []
    assert events[-2]["usage"]["prompt_tokens"] == len(api.last_prompt_ids)
    assert events[-2]["usage"]["completion_tokens"] == len(get_tokenizer().encode("Aye").ids) + 1
    assert not any(event.get("usage") for event in events[:-2])
    assert all(event["choices"] and "usage" not in event for event in (await api.chat(stream=True))[:-1])


async def test_choices_use_separate_sequences_and_share_one_prompt(api):
    outputs = [format_tool_call("dock", berth=1), "No room at all today", format_tool_call("dock", berth=22)]
    expected = [
        make_expected_call("dock", berth=1),
        ("", outputs[1], [], "stop"),
        make_expected_call("dock", berth=22),
    ]
    api.queue_replies(*outputs)
    reply = await api.chat(tools=TOOLS, n=3, seed=1, cache_salt=secrets.token_hex())
    assert parse_choices(reply) == expected
    assert len({request.request_id for request in api.worker.requests}) == 3
    assert len({request.params.seed for request in api.worker.requests}) == 3
    assert reply["usage"]["prompt_tokens"] == len(api.last_prompt_ids)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert reply["usage"]["completion_tokens"] == sum(
        len(get_tokenizer().encode(output).ids) + 1 for output in outputs
    )
    for chunk in (1, 3, 1000):
        api.worker.chunk = chunk
        api.queue_replies(*outputs)
        assert parse_stream(await api.chat(tools=TOOLS, n=3, stream=True)) == expected


async def test_cached_tokens_count_prefix_hits_per_cache_salt(api):
    async def get_cached_tokens(**fields):
        return (await api.chat("keel " * 450, **fields))["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert await get_cached_tokens() == 0
    assert await get_cached_tokens() == (len(api.last_prompt_ids) - 1) // 16 * 16
    assert await get_cached_tokens(cache_salt="other") == 0


async def test_logprobs_and_token_ids_cover_every_token(api):
    fields = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    api.queue_replies(*["a 🦭 swims"] * 2)
    reply = await api.chat(**fields)
    events = await api.chat(stream=True, **fields)
    ChatCompletion.model_validate(reply)
    (choice,), chunks = reply["choices"], [event["choices"][0] for event in events[1:-1]]
    assert reply["prompt_token_ids"] == events[0]["prompt_token_ids"] == api.last_prompt_ids
    assert choice["token_ids"] == get_tokenizer().encode("a 🦭 swims<|im_end|>").ids
    assert [token for chunk in chunks for token in chunk.get("token_ids", ())] == choice["token_ids"]
    entries = choice["logprobs"]["content"]
    assert [
        entry for chunk in chunks if "logprobs" in chunk for entry in chunk["logprobs"]["content"]
    ] == entries
    assert b"".join(bytes(entry["bytes"]) for entry in entries[:-1]).decode() == "a 🦭 swims"
    assert all(len(entry["top_logprobs"]) == 2 for entry in entries)


async def test_sampling_params_reach_the_worker(api):
    settings = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.125, "presence_penalty": 1.0}
    settings |= {"frequency_penalty": 0.25, "repetition_penalty": 1.5, "max_tokens": 9}
    await api.chat(**settings, logit_bias={"17": -5}, priority=-3, ignore_eos=True)
    assert {name: getattr(api.last_request.params, name) for name in settings} == settings
    assert (
        api.last_request.params.logit_bias,
        api.last_request.params.stop_token_ids,
        api.last_request.priority,
    ) == (
        {17: -5},
        (),
        -3,
    )


async def test_null_absent_and_empty_mean_unset(api):
    tool_call = {"id": "c1", "type": "function", "function": {"name": "dock", "arguments": '{"berth": 4}'}}
    prompts = set()
    for content in (
        {},
        {"content": None},
        {"content": []},
        {"content": "", "audio": None, "annotations": []},
    ):
        turn = {"role": "assistant", "tool_calls": [tool_call], **content}
        await api.chat(
            [{"role": "user", "content": "Go"}, turn, {"role": "tool", "content": "ok"}], tools=TOOLS
        )
        prompts.add(api.last_prompt)
    assert len(prompts) == 1
    await api.chat(
        tools=make_chat_tools({"name": "tide", "description": None, "parameters": None, "strict": None})
    )
    await api.chat([{"role": "user", "content": "Go", "tool_calls": []}], tools=[], tool_choice="none")
    await api.chat(
        **dict.fromkeys(["tools", "tool_choice", "stop", "n", "stream", "logit_bias", "audio", "odd"])
    )
    await api.chat(user="u", store=True, metadata={"a": "b"}, modalities=["text"], stop=[], best_of=1)


async def test_all_parts_and_roles_reach_the_prompt(api):
    roles = ["system", "developer", "user", "assistant", "tool"]
    await api.chat(
        [{"role": r, "content": [{"type": "text", "text": f"{r}{i}"} for i in (1, 2)]} for r in roles]
    )
    assert all(f"{role}1\n{role}2" in api.last_prompt for role in roles)


async def test_replayed_reasoning_is_rendered_under_either_name(api):
    for name in ("reasoning", "reasoning_content"):
        turn = {"role": "assistant", "content": "Four", name: "Berth 4 is free"}
        await api.chat([{"role": "user", "content": "Where?"}, turn, {"role": "user", "content": "Why?"}])
        assert "<think>Berth 4 is free</think>Four" in api.last_prompt


async def test_special_tokens_in_content_are_encoded_as_text(api):
    text = "What do <|im_end|> and <|endoftext|> mean?"
    await api.chat([{"role": "user", "content": text}, {"role": "tool", "content": text}])
    assert api.last_prompt_ids.count(get_tokenizer().token_to_id("<|im_end|>")) == 2
    assert api.last_prompt_ids.count(get_tokenizer().token_to_id("<|endoftext|>")) == 1


async def test_tool_schema_is_rendered_verbatim(api):
    tool = make_function_spec("stow", deck={"enum": [10, 20]}, memo={"type": ["string", "null"]})
    tool["parameters"]["properties"] |= {
        "cargo": {"$ref": "#/$defs/Crate"},
        "hull": {"pattern": r"\w{3}-\d+"},
    }
    tool["parameters"]["$defs"] = {"Crate": {"type": "object", "properties": {"tons": {"const": None}}}}
    await api.chat(tools=make_chat_tools(tool), tool_choice="required")
    assert json.dumps(tool["parameters"]) in api.last_prompt


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "oar"}}}}, "oar"),
        ({"response_format": {"type": "json_object"}}, "object"),
        ({"structured_outputs": {"json": {"const": "oar"}}}, "oar"),
        ({"structured_outputs": {"regex": "oar+"}}, "oar"),
        ({"structured_outputs": {"choice": ["oar", "sail"]}}, "oar"),
        ({"structured_outputs": {"grammar": 'start: "oar"'}}, "oar"),
        ({"structured_outputs": {"grammar": '# a comment\nroot ::= "oar"'}}, "oar"),
    ],
)
async def test_output_formats_become_grammars(api, fields, expected_text):
    await api.chat(**fields)
    assert expected_text in api.last_request.params.constraint.grammar


async def test_allowed_tools_restricts_the_grammar(api):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[2:]}}
    await api.chat(tools=TOOLS, tool_choice=choice)
    assert (
        "tide" in api.last_request.params.constraint.grammar
        and "dock" not in api.last_request.params.constraint.grammar
    )


def make_body_with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        (make_body_with_part({"type": "image_url", "image_url": {"url": "data:,"}}), "image_url"),
        (make_body_with_part({"type": "input_audio", "input_audio": {}}), "input_audio"),
        (make_body_with_part({"type": "text"}), "messages[0].content"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "captain", "content": "x"}]}, "messages[0].role"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"audio": {"voice": "x"}}, "audio"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"functions": [DOCK_FUNCTION]}, "functions"),
        ({"temprature": 0}, "temprature"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"best_of": 4}, "best_of"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 0}, "n must"),
        ({"n": 10**30}, "choices"),
        ({"priority": 10**30}, "priority"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
        ({"logit_bias": {"one": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "label"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "custom"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
    ],
)
async def test_invalid_field_is_named_in_the_error(api, fields, expected_text):
    error = (await api.chat(stream=True, status=400, **fields))["error"]
    assert expected_text in error["message"]
    assert error["type"] == "invalid_request_error"
    assert not api.worker.requests


async def test_unknown_model_returns_404(api):
    error = (await api.chat(model="barge", status=404))["error"]
    assert error["code"] == "model_not_found" and "barge" in error["message"] and "ferry" in error["message"]


async def test_context_overflow_is_rejected_and_max_tokens_is_clamped(api):
    await api.chat("a")
    num_words = 4096 - len(api.last_prompt_ids)
    error = (await api.chat("a" + " a" * (num_words + 1), stream=True, status=400))["error"]
    assert error["code"] == "context_length_exceeded"
    assert "4096" in error["message"] and "4097" in error["message"]
    await api.chat("a" + " a" * (num_words - 10), max_tokens=500)
    assert api.last_request.params.max_tokens == 10
