"""The server accepts its own output as input."""

from urllib.parse import quote

import msgspec
import pytest

from tests.support.gateway import (
    DOCK_FUNCTION,
    LABEL_FUNCTION,
    TIDE_FUNCTION,
    format_tool_call,
    get_tokenizer,
    make_chat_tools,
    run_scripted_gateway,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
QUESTION = {"role": "user", "content": "Dock"}
TOOLS = [DOCK_FUNCTION, LABEL_FUNCTION, TIDE_FUNCTION]
OUTPUTS = [
    "",
    "<think></think>",
    "<think>Ebb</think>",
    "<think>Ebb</think>Aye 🦭" + format_tool_call("dock", berth=1) + format_tool_call("tide") + "Done",
    format_tool_call("label", text='</tool_call> "\\ \n港'),
    format_tool_call("unknown tool", a=[None]),
    '<tool_call>\n{"name": "", "arguments": {}}\n</tool_call>',
    '<tool_call>\n{"name": "dock", "arguments": {"berth": ',
    '<tool_call>\n{"name": "dock", "arguments": "{\\"berth\\": 1}"}\n</tool_call>',
    '<tool_call>\n{"name": "dock", "arguments": [1]}\n</tool_call>',
    '<tool_call>\n{"name": "label", "arguments": {"text": "\\ud83e"}}\n</tool_call>',
]
# These exceed the limits on a request's JSON, which do not apply to tool call arguments in the history.
OUT_OF_RANGE_OUTPUTS = [
    '<tool_call>\n{"name": "dock", "arguments": {"berth": 1e999}}\n</tool_call>',
    '<tool_call>\n{"name": "dock", "arguments": {"berth": ' + "[" * 99 + "]" * 99 + "}}\n</tool_call>",
]


@pytest.mark.parametrize("output", OUTPUTS + OUT_OF_RANGE_OUTPUTS)
async def test_chat_message_is_accepted_as_history(api, output):
    api.queue_replies(output)
    message = (await api.chat([QUESTION], tools=make_chat_tools(*TOOLS)))["choices"][0]["message"]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in message.get("tool_calls", ())
    ]
    await api.chat([QUESTION, message, *results, QUESTION], tools=make_chat_tools(*TOOLS))
    assert api.last_prompt.count("Dock") >= 2


@pytest.mark.parametrize("output", OUTPUTS)
async def test_content_blocks_are_accepted_as_history(api, output):
    api.queue_replies(output)
    tools = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in TOOLS]
    body = {"tools": tools, "thinking": {"type": "adaptive"}}
    message = await api.post("/v1/messages", body | {"messages": [QUESTION]})
    calls = [block for block in message["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": block["id"], "content": "ok"} for block in calls]
    history = [QUESTION, message, {"role": "user", "content": [*results, {"type": "text", "text": "Dock"}]}]
    await api.post("/v1/messages", body | {"messages": history})
    assert api.last_prompt.count("Dock") >= 2


@pytest.mark.parametrize(
    "value", ["1e999", "-1e999", "[" * 99 + "]" * 99, "[" * 900 + "]" * 900], ids=range(4)
)
async def test_out_of_range_tool_input_is_accepted_as_history(api, value):
    arguments = f'{{"berth": {value}}}'
    api.queue_replies(f'<tool_call>\n{{"name": "dock", "arguments": {arguments}}}\n</tool_call>')
    body = {"tools": [{"name": "dock", "input_schema": DOCK_FUNCTION["parameters"]}]}
    async with api.http.post("/v1/messages", json=body | {"messages": [QUESTION]}) as response:
        message = await response.read()
    assert arguments.encode() in message
    body["messages"] = [QUESTION, msgspec.Raw(message), QUESTION]
    await api.post("/v1/messages", None, data=msgspec.json.encode(body))
    assert value in api.last_prompt

    # The limits still apply to the rest of the body.
    for field, expected_text in ("1e999", "Invalid JSON"), ("[" * 100 + "]" * 100, "nested"):
        data = msgspec.json.encode(body | {"metadata": msgspec.Raw(field)})
        reply = await api.post("/v1/messages", None, data=data, status=400)
        assert expected_text in reply["error"]["message"]


@pytest.mark.parametrize("output", OUTPUTS + OUT_OF_RANGE_OUTPUTS)
async def test_response_items_are_accepted_by_value_and_by_id(api, output):
    api.queue_replies(output)
    body = {"tools": [{"type": "function", **tool} for tool in TOOLS], "top_logprobs": 1}
    response = await api.post("/v1/responses", body | {"input": [QUESTION]})
    items = response["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    conversation = await api.post("/v1/conversations", {"items": [QUESTION, *items]})
    echoed_settings = {name: response[name] for name in ("text", "reasoning", "tool_choice", "truncation")}
    prompts = set()
    for fields in (
        {"input": [QUESTION, *items, QUESTION]},
        {"input": [QUESTION, *references, QUESTION]},
        {"input": [QUESTION], "previous_response_id": response["id"]},
        {"input": [QUESTION], "conversation": conversation},
    ):
        await api.post("/v1/responses", body | echoed_settings | fields)
        prompts.add(api.last_prompt)
    assert len(prompts) == 1


@pytest.mark.parametrize("item_id", ["turn/1", "a b?c#d", "100%25", "港\n"])
async def test_listed_item_id_is_accepted_in_a_path(api, item_id):
    conversation = await api.post("/v1/conversations", {"items": [QUESTION | {"id": item_id}]})
    path = f"/v1/conversations/{conversation['id']}/items"
    assert (await api.get(path))["last_id"] == item_id
    assert (await api.get(f"{path}/{quote(item_id, safe='')}"))["id"] == item_id


async def test_input_and_output_item_ids_are_accepted_as_references(api):
    response = await api.post("/v1/responses", {"input": "Dock"})
    items = (await api.get(f"/v1/responses/{response['id']}/input_items"))["data"] + response["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    await api.post("/v1/responses", {"input": [*references, QUESTION]})
    assert api.last_prompt.count("Dock") == 2 and "Aye" in api.last_prompt
    conversation = await api.post("/v1/conversations", {"items": references})
    assert (await api.get(f"/v1/conversations/{conversation['id']}/items?order=asc"))["data"] == items


async def test_token_id_in_the_padding_of_the_output_head_is_accepted():
    padding_id, word_ids = 49_200, get_tokenizer().encode(" port").ids
    async with run_scripted_gateway(cluster={"vocab_size": 49_280}) as api:
        api.worker.script = lambda _: [*word_ids, padding_id]
        (choice,) = (await api.post("/v1/completions", {"prompt": "a", "return_token_ids": True}))["choices"]
        token_ids = choice["token_ids"]
        assert await api.post("/detokenize", {"tokens": token_ids}) == {"prompt": choice["text"]}
        body = {"prompt": token_ids, "echo": True, "logprobs": 0, "logit_bias": {padding_id: -1}}
        assert (await api.post("/v1/completions", body))["choices"][0]["text"] == " port port"
        await api.post("/detokenize", {"tokens": [49_280]}, status=400)
