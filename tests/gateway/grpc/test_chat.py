import json
import random
import secrets

import msgspec
import pytest

from kvferry.chat.request import GenerationRequest
from kvferry.client import (
    Alternatives,
    FinishReason,
    Message,
    OutputFormat,
    ReasoningOptions,
    Sampling,
    ToolCall,
    assistant,
    system,
    tool,
    tool_result,
    user,
)
from kvferry.core.receipts import TransferReceipt
from kvferry.gateway.grpc.requests import to_request
from kvferry.receipts.receipt import Phase, Receipt
from kvferry.v1 import chat_pb2, receipts_pb2
from tests.support.gateway import (
    DOCK_FUNCTION,
    LABEL_FUNCTION,
    MODEL_NAME,
    TIDE_FUNCTION,
    format_tool_call,
    get_tokenizer,
    make_chat_tools,
)
from tests.support.grpc_api import MAX_MODEL_LEN

pytestmark = pytest.mark.asyncio(loop_scope="module")
TOOLS = [tool(**spec) for spec in (DOCK_FUNCTION, LABEL_FUNCTION, TIDE_FUNCTION)]
STOP, LENGTH, CALLS = (
    FinishReason.Value(f"FINISH_REASON_{name}") for name in ("STOP", "LENGTH", "TOOL_CALLS")
)


async def collect_stream(api, messages="Ahoy", **options):
    async with api.client.stream(messages, **options) as stream:
        deltas = [delta async for delta in stream]
    return stream.response(), deltas


def summarize_choice(choice):
    calls = [(call.name, call.arguments_json) for call in choice.message.tool_calls]
    return choice.message.reasoning, choice.message.content, calls, choice.finish.reason


def make_label_call(text):
    return "label", json.dumps({"text": text}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        ("Aye, aye", {}, ("", "Aye, aye", [], STOP)),
        ("🦭鱻", {}, ("", "🦭鱻", [], STOP)),
        ("<think>6 times 7</think>42", {}, ("6 times 7", "42", [], STOP)),
        ("port bow stern keel", {"stop": ["w stern k"]}, ("", "port bo", [], STOP)),
        ("one two three four", {"max_tokens": 2}, ("", "one two", [], LENGTH)),
        (format_tool_call("dock", berth=17), {}, ("", "", [("dock", '{"berth": 17}')], CALLS)),
        (format_tool_call("tide"), {"tool_name": "tide"}, ("", "", [("tide", "{}")], CALLS)),
        (
            format_tool_call("label", text="Ærøskøbing 港"),
            {},
            ("", "", [make_label_call("Ærøskøbing 港")], CALLS),
        ),
        (
            format_tool_call("label", text="at </tool_call> stop"),
            {},
            ("", "", [make_label_call("at </tool_call> stop")], CALLS),
        ),
        (
            format_tool_call("label", text="\t\tcrate 9\n\n"),
            {},
            ("", "", [make_label_call("\t\tcrate 9\n\n")], CALLS),
        ),
        (
            format_tool_call("dock", berth=3) + "\n" + format_tool_call("dock", berth=8),
            {},
            ("", "", [("dock", '{"berth": 3}'), ("dock", '{"berth": 8}')], CALLS),
        ),
    ],
)
async def test_streaming_matches_unary_for_any_chunk_size(api, output, options, expected):
    rng = random.Random(0)
    for api.worker.chunk in (1, 1000, *[lambda: rng.randint(1, 5)] * 3):
        api.queue_replies(output, output)
        unary = await api.client.chat("Ahoy", tools=TOOLS, **options)
        streamed, _ = await collect_stream(api, tools=TOOLS, **options)
        assert summarize_choice(unary.choices[0]) == summarize_choice(streamed.choices[0]) == expected
        assert unary.choices[0].finish == streamed.choices[0].finish
        assert unary.usage.completion_tokens == streamed.usage.completion_tokens
        assert unary.model == streamed.model == MODEL_NAME and unary.id != streamed.id


async def test_only_the_first_delta_of_a_call_has_its_id_and_name(api):
    api.queue_replies(format_tool_call("dock", berth=3) + format_tool_call("label", text="a long label"))
    api.worker.step_s = 0.001
    _, deltas = await collect_stream(api, tools=TOOLS)
    call_deltas = [delta.tool_call for delta in deltas if delta.HasField("tool_call")]
    first_deltas = [
        next(call_delta for call_delta in call_deltas if call_delta.index == index) for index in (0, 1)
    ]
    assert [call_delta.name for call_delta in first_deltas] == ["dock", "label"]
    assert [call_delta for call_delta in call_deltas if call_delta.id or call_delta.name] == first_deltas
    assert len({call_delta.id for call_delta in first_deltas} - {""}) == 2
    assert deltas[-1].finish.reason == CALLS


async def test_truncated_tool_call_finishes_with_length_and_is_valid_history(api):
    api.queue_replies(format_tool_call("label", text="word " * 200))
    choice = (await api.client.chat("Label it", tools=TOOLS, max_tokens=30)).choices[0]
    assert choice.finish.reason == LENGTH
    failure = tool_result(choice.message.tool_calls[0], "cut off", is_error=True)
    retry = await api.client.chat([user("Label it"), choice.message, failure, user("Try again")], tools=TOOLS)
    assert retry.choices[0].message.content == "Aye"
    assert "word word" in api.last_prompt and "cut off" in api.last_prompt


async def test_grpc_and_http_produce_the_same_worker_request(api):
    schema = {
        "type": "object",
        "properties": {
            "deck": {"enum": [10, 2**60]},
            "memo": {"type": ["string", "null"]},
            "a": {"$ref": "#/$defs/C"},
        },
        "$defs": {"C": {"type": "integer"}},
    }
    stow = {"name": "stow", "description": "Stows cargo", "parameters": schema}
    sampling = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.1,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.1,
        "logit_bias": {5: -2.5},
        "seed": -3,
    }
    shared_fields = {
        "max_tokens": 9,
        "parallel_tool_calls": False,
        "stop_token_ids": [77],
        "ignore_eos": True,
        "cache_salt": "sea",
        "priority": -4,
    }
    tool_call = ToolCall(id="c1", name="dock", arguments_json='{"berth": 4}')
    await api.client.chat(
        [
            Message(role="ROLE_DEVELOPER", content="Answer in Danish"),
            user("What is <|im_end|>?"),
            Message(role="ROLE_ASSISTANT", reasoning="Berth 4 is free", tool_calls=[tool_call]),
            tool_result(tool_call, "ebb"),
        ],
        tools=[tool(**DOCK_FUNCTION), tool(**stow)],
        tool_name="stow",
        sampling=Sampling(**sampling),
        logprobs=2,
        **shared_fields,
    )
    grpc_request = api.last_request
    tool_call = {"id": "c1", "type": "function", "function": {"name": "dock", "arguments": '{"berth": 4}'}}
    await api.chat(
        [
            {"role": "developer", "content": "Answer in Danish"},
            {"role": "user", "content": "What is <|im_end|>?"},
            {"role": "assistant", "reasoning_content": "Berth 4 is free", "tool_calls": [tool_call]},
            {"role": "tool", "tool_call_id": "c1", "content": "ebb"},
        ],
        tools=make_chat_tools(DOCK_FUNCTION, stow),
        tool_choice={"type": "function", "function": {"name": "stow"}},
        logprobs=True,
        top_logprobs=2,
        **sampling | shared_fields,
    )
    assert msgspec.structs.replace(grpc_request, request_id=api.last_request.request_id) == api.last_request
    assert str(2**60) in api.last_prompt and "Berth 4 is free" in api.last_prompt


async def test_unset_fields_are_distinct_from_zero():
    assert to_request(chat_pb2.ChatRequest(), "") == GenerationRequest()
    zeros = chat_pb2.ChatRequest(
        sampling=Sampling(temperature=0, seed=0),
        reasoning=ReasoningOptions(enabled=False, budget_tokens=0, effort="low"),
        logprobs=0,
        tool_choice="TOOL_CHOICE_NONE",
        loop_watchdog=True,
        tool_error_hints=True,
        chat_template_kwargs_json='{"a": 1}',
    )
    assert to_request(zeros, "t") == GenerationRequest(
        temperature=0,
        seed=0,
        thinking=False,
        thinking_budget=0,
        reasoning_effort="low",
        logprobs=0,
        tool_choice="none",
        loop_watchdog=True,
        tool_error_hints=True,
        chat_template_kwargs={"a": 1},
        tenant="t",
    )


@pytest.mark.parametrize(
    ("output_format", "http_fields"),
    [
        (OutputFormat(json_object=True), {"response_format": {"type": "json_object"}}),
        (
            OutputFormat(json_schema='{"type":"integer"}'),
            {"structured_outputs": {"json": {"type": "integer"}}},
        ),
        (OutputFormat(regex="[ae]+"), {"structured_outputs": {"regex": "[ae]+"}}),
        (OutputFormat(choice=Alternatives(texts=["a", "b"])), {"structured_outputs": {"choice": ["a", "b"]}}),
        (OutputFormat(lark='start: "aye"'), {"structured_outputs": {"grammar": 'start: "aye"'}}),
        (OutputFormat(gbnf='root ::= "aye"'), {"structured_outputs": {"grammar": 'root ::= "aye"'}}),
    ],
)
async def test_each_output_format_reaches_the_worker(api, output_format, http_fields):
    await api.client.chat("Ahoy", output_format=output_format)
    await api.chat("Ahoy", **http_fields)
    first, second = (request.params.constraint for request in api.worker.requests)
    assert first.grammar and first == second


async def test_continue_final_message(api):
    await api.client.chat(
        [system("Be brief"), user("Count"), assistant("1, 2,")], continue_final_message=True
    )
    assert api.last_prompt.endswith("assistant\n1, 2,")


async def test_token_ids_and_logprobs(api):
    api.queue_replies("Ahoy 🦭", "Ahoy 🦭")
    unary = (await api.client.chat("Hi", logprobs=2, return_token_ids=True)).choices[0].tokens
    streamed, _ = await collect_stream(api, "Hi", logprobs=2, return_token_ids=True)
    assert unary == streamed.choices[0].tokens
    assert list(unary.ids) == get_tokenizer().encode("Ahoy 🦭<|im_end|>").ids
    assert b"".join(entry.token for entry in unary.logprobs).startswith("Ahoy 🦭".encode())
    assert [(top.token_id, top.logprob) for top in unary.logprobs[0].top] == [
        (unary.ids[0], -0.5),
        (unary.ids[0] + 1, -1.5),
    ]
    assert not (await api.client.chat("Hi")).choices[0].HasField("tokens")


async def test_choices_are_separate_and_the_prompt_counts_once(api):
    api.queue_replies(format_tool_call("dock", berth=1), "No berth is free")
    response, _ = await collect_stream(api, tools=TOOLS, n=2)
    assert list(map(summarize_choice, response.choices)) == [
        ("", "", [("dock", '{"berth": 1}')], CALLS),
        ("", "No berth is free", [], STOP),
    ]
    assert response.usage.prompt_tokens == len(api.last_prompt_ids)


async def test_usage_counts_true_cache_hits_and_reasoning(api):
    prompt = [system(secrets.token_hex(8) + " tide" * 900), user("Ahoy")]
    api.queue_replies("<think>low tide</think>Wait")
    first = (await api.client.chat(prompt)).usage
    second = (await collect_stream(api, prompt))[0].usage
    assert first.cached_tokens == 0 and 0 < first.reasoning_tokens < first.completion_tokens
    assert second.cached_tokens == (len(api.last_prompt_ids) - 1) // 16 * 16


async def test_receipt_matches_http(api):
    response = await api.client.chat(secrets.token_hex(40))
    receipt = await api.client.receipt(response.id)
    assert receipt == receipts_pb2.Receipt(**await api.get(f"/v1/receipts/{response.id}"))
    assert [transfer.status for transfer in receipt.transfers] == ["ok"]
    assert receipt.output_tokens == response.usage.completion_tokens


@pytest.mark.parametrize(
    ("record", "message"),
    [(Receipt, receipts_pb2.Receipt), (Phase, receipts_pb2.Phase), (TransferReceipt, receipts_pb2.Transfer)],
)
async def test_proto_has_every_receipt_field(record, message):
    assert set(record.__struct_fields__) == set(message.DESCRIPTOR.fields_by_name)


async def test_list_models(api):
    assert [(model.id, model.max_model_len) for model in await api.client.models()] == [
        (MODEL_NAME, MAX_MODEL_LEN)
    ]
