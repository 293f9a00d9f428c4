"""Every accepted request field takes effect."""

from itertools import accumulate

import anthropic
import pytest

from tests.support.gateway import MODEL_NAME, get_tokenizer

pytestmark = pytest.mark.asyncio(loop_scope="module")
MESSAGES = [{"role": "user", "content": "Ahoy"}]


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/chat/completions", {"messages": MESSAGES}), ("/v1/completions", {"prompt": "a"})]
)
async def test_continuous_usage_stats(api, path, body):
    api.queue_replies(" port bow stern")
    api.worker.step_s = 0.01
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = body | {"stream": True, "stream_options": options, "return_token_ids": True}
    *chunks, last_chunk, _ = await api.post(path, body)
    token_counts = accumulate(len(chunk["choices"][0].get("token_ids", ())) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(token_counts)
    assert {chunk["usage"]["prompt_tokens"] for chunk in chunks} == {len(api.last_prompt_ids)}
    assert chunks[-1]["usage"] == last_chunk["usage"] and last_chunk["choices"] == []


async def test_special_token_as_stop_string_in_each_api(api):
    api.queue_replies(*["Aye<|im_start|>user"] * 3)
    stop = ["<|im_start|>"]
    assert (await api.chat(stop=stop))["choices"][0]["message"]["content"] == "Aye"
    assert (await api.post("/v1/completions", {"prompt": "a", "stop": stop}))["choices"][0]["text"] == "Aye"
    message = await api.post("/v1/messages", {"messages": MESSAGES, "stop_sequences": stop})
    assert (message["content"][0]["text"], message["stop_sequence"]) == ("Aye", stop[0])


@pytest.mark.parametrize("echo", [True, False])
async def test_text_offset_indexes_the_text(api, echo):
    prompt = "a 🦭鱻 seal"
    body = {"prompt": prompt, "echo": echo, "logprobs": 0, "max_tokens": 50}
    api.queue_replies(*[" 鱻<|im_start|> port"] * 2)
    (choice,) = (await api.post("/v1/completions", body))["choices"]
    logprobs = choice["logprobs"]
    offsets = dict(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))
    assert offsets[" port"] == choice["text"].index(" port")
    assert offsets["<|im_end|>"] == len(choice["text"])
    assert offsets.get(" seal") == (4 if echo else None)
    *chunks, _ = await api.post("/v1/completions", body | {"stream": True})
    assert sum((c["choices"][0]["logprobs"]["text_offset"] for c in chunks), []) == logprobs["text_offset"]


async def test_schema_beside_json_object_is_enforced(api):
    schema = {"type": "object", "properties": {"is_seaworthy": {"type": "boolean"}}}
    await api.chat(response_format={"type": "json_object", "schema": schema})
    assert "is_seaworthy" in api.last_request.params.constraint.grammar
    error = (await api.chat(response_format={"type": "text", "schema": schema}, status=400))["error"]
    assert error["param"] == "response_format"


async def test_raw_prompt_rejects_a_thinking_budget(api):
    reply = await api.post("/v1/completions", {"prompt": "a", "thinking_token_budget": 5}, status=400)
    assert reply["error"]["param"] == "thinking_token_budget"


@pytest.mark.parametrize(
    "fields", [{"chat_template_kwargs": {"enable_thinking": True}}, {"thinking_token_budget": 50}]
)
async def test_shared_thinking_fields_turn_thinking_on_in_messages(api, fields):
    api.queue_replies("<think>Ebb</think>Aye")
    message = await api.post("/v1/messages", {"messages": MESSAGES, **fields})
    assert [block["type"] for block in message["content"]] == ["thinking", "text"]
    assert (
        api.last_request.params.constraint is None or api.last_request.params.constraint.thinking.budget == 50
    )


async def test_omitted_thinking_is_hidden_and_reaches_the_next_prompt(api):
    api.queue_replies(*["<think>Berth 港 is free</think>Aye"] * 2)
    fields = {"model": MODEL_NAME, "max_tokens": 99, "thinking": {"type": "adaptive", "display": "omitted"}}
    async with anthropic.AsyncAnthropic(base_url=api.url, api_key="unused") as client:
        message = await client.messages.create(messages=MESSAGES, **fields)
        async with client.messages.stream(messages=MESSAGES, **fields) as stream:
            streamed_block = (await stream.get_final_message()).content[0]
        assert message.content[0].thinking == streamed_block.thinking == ""
        assert message.content[0].signature == streamed_block.signature
        history = [*MESSAGES, {"role": "assistant", "content": message.content}, *MESSAGES]
        await client.messages.create(messages=history, **fields)
    assert "<think>Berth 港 is free</think>" in get_tokenizer().decode(api.last_prompt_ids)
