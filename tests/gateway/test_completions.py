import pytest
from openai.types import Completion

from tests.support.gateway import format_tool_call, get_tokenizer

pytestmark = pytest.mark.asyncio(loop_scope="module")


def post_completion(api, status=200, **body):
    return api.post("/v1/completions", body, status=status)


async def test_raw_prompt_skips_chat_template_and_output_parsing(api):
    output = "<think>x</think>" + format_tool_call("tide")
    api.queue_replies(output)
    reply = Completion.model_validate(await post_completion(api, prompt="The tide<|im_end|>", max_tokens=99))
    assert api.last_prompt_ids == get_tokenizer().encode("The tide<|im_end|>").ids
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (output, "stop")
    await post_completion(api, prompt=[5, 6, 7])
    assert (api.last_prompt_ids, api.last_request.params.max_tokens) == ([5, 6, 7], 16)


@pytest.mark.parametrize("prompts", [["ebb", "flood"], [[5, 6], [7]]])
async def test_choices_of_several_prompts_have_consecutive_indices(api, prompts):
    echoes = [
        p if isinstance(p, str) else get_tokenizer().decode(p, skip_special_tokens=False) for p in prompts
    ]
    outputs = [" one", " two 🦭", " three", " four five six"]
    expected = [echoes[i // 2] + output for i, output in enumerate(outputs)]
    api.queue_replies(*outputs * 2)
    reply = await post_completion(api, prompt=prompts, n=2, echo=True)
    assert [choice["text"] for choice in reply["choices"]] == expected
    assert reply["usage"]["prompt_tokens"] == sum(
        len(request.tokens) // 4 for request in api.worker.requests[::2]
    )
    events = await post_completion(
        api, prompt=prompts, n=2, echo=True, stream=True, stream_options={"include_usage": True}
    )
    chunks = [choice for event in events[:-1] for choice in event["choices"]]
    assert ["".join(p["text"] for p in chunks if p["index"] == i) for i in range(4)] == expected
    assert sorted(p["index"] for p in chunks if p["finish_reason"]) == [0, 1, 2, 3]
    assert events[-2]["usage"] == reply["usage"]


async def test_logprobs_use_the_legacy_format(api):
    api.queue_replies(" port bow stern")
    reply = await post_completion(api, prompt="Ahoy", logprobs=2, max_tokens=2, return_token_ids=True)
    logprobs = Completion.model_validate(reply).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" port", " bow"], [0, 5])
    assert logprobs.token_logprobs == [-0.5, -0.5] and logprobs.top_logprobs[1][" bow"] == -0.5
    assert reply["choices"][0]["token_ids"] == get_tokenizer().encode(" port bow").ids


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ({}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": ["a"] * 129}, "prompt"),
        ({"prompt": ["fine", "a " * 5000]}, "context length"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ],
)
async def test_invalid_request_never_reaches_a_worker(api, body, expected_text):
    assert expected_text in (await post_completion(api, status=400, **body))["error"]["message"]
    assert not api.worker.requests


async def test_tokenize_matches_generation_and_round_trips(api):
    messages = [{"role": "user", "content": "Ærø 港"}]
    await api.chat(messages)
    reply = await api.post("/tokenize", {"messages": messages})
    assert reply == {"tokens": api.last_prompt_ids, "count": len(api.last_prompt_ids), "max_model_len": 4096}
    tokens = (await api.post("/tokenize", {"prompt": "Ærø 港 " * 2000}))["tokens"]
    assert await api.post("/detokenize", {"tokens": tokens}) == {"prompt": "Ærø 港 " * 2000}
    tokenized = await api.post("/tokenize", {"prompt": "port bow", "return_token_strs": True})
    assert tokenized["token_strs"] == ["port", " bow"]
    await api.post("/tokenize", {}, status=400)
    await api.post("/detokenize", {"tokens": [-1]}, status=400)
    await api.post("/tokenize", {"prompt": "a", "model": "barge"}, status=404)
