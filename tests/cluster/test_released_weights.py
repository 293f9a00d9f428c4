"""SmolLM2's released weights through the whole cluster, on the GPU if there is one."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.cluster.reference import make_greedy_request, make_prompt_text
from tests.support.server import MODEL_NAME, ServerProcess

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a CPU, test_serving.py covers float32 and remote prefill.
CONFIGURATIONS = [("bfloat16", "local")]
if DEVICE == "cuda":
    CONFIGURATIONS += [("bfloat16", "remote"), ("float32", "local"), ("float32", "remote")]
NUM_OUTPUT_TOKENS = 48
SHARED_PREFIX = make_prompt_text("shared", 300)
PROMPTS = [
    "Explain how a ferry keeps its schedule in fog.",
    "Write a Python function that merges two sorted lists.",
    *(f"{SHARED_PREFIX} Summarise this in {count} sentences." for count in (1, 2, 3)),
    make_prompt_text("long", 900),
]
WEATHER_TOOL = {
    "name": "get_weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}},
        "required": ["city"],
    },
}


@torch.no_grad()
def compute_reference_logprobs(replies, dtype):
    """transformers' logprobs at each output position of `replies`, as [token, vocabulary]."""
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=dtype).to(DEVICE)
    logits = []
    for reply in replies:
        token_ids = reply["prompt_token_ids"] + reply["choices"][0]["token_ids"][:-1]
        logits.append(
            model(torch.tensor([token_ids], device=DEVICE), logits_to_keep=NUM_OUTPUT_TOKENS).logits[0]
        )
    return torch.cat(logits).float().log_softmax(-1).cpu()


def generate_replies(server):
    requests = [make_greedy_request(prompt, NUM_OUTPUT_TOKENS, logprobs=True) for prompt in PROMPTS]
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: server.request_json("/v1/chat/completions", request), requests))


def request_tool_call(server):
    request = {
        "messages": [{"role": "user", "content": "What is the weather in Oslo?"}],
        "tools": [{"type": "function", "function": WEATHER_TOOL}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
    }
    return server.request_json("/v1/chat/completions", request)["choices"][0]


@pytest.mark.parametrize(("dtype", "prefill_at"), CONFIGURATIONS)
def test_output_matches_transformers(tmp_path, dtype, prefill_at):
    flags = "--dtype", dtype, "--prefill-at", prefill_at, "--kv-cache-gb", 1, "--host-cache-gb", 0
    with ServerProcess(tmp_path, MODEL_NAME, *flags, "--max-num-batched-tokens", 512) as server:
        server.wait_until_ready()
        replies, tool_choice = generate_replies(server), request_tool_call(server)
        receipts = [server.request_json(f"/v1/receipts/{reply['id']}") for reply in replies]
        assert f"{DEVICE}: " in server.log
    assert all(bool(receipt["remote_tokens"]) == (prefill_at == "remote") for receipt in receipts)

    [tool_call] = tool_choice["message"]["tool_calls"]
    assert (tool_choice["finish_reason"], tool_call["function"]["name"]) == ("tool_calls", "get_weather")
    assert "Oslo" in json.loads(tool_call["function"]["arguments"])["city"]

    choices = [reply["choices"][0] for reply in replies]
    token_ids = torch.tensor([token_id for choice in choices for token_id in choice["token_ids"]])
    exact = compute_reference_logprobs(replies, torch.float32)
    if dtype == "float32":
        assert token_ids.tolist() == exact.argmax(-1).tolist()
        return
    served = torch.tensor([entry["logprob"] for choice in choices for entry in choice["logprobs"]["content"]])
    expected, rounded = (
        logprobs.gather(1, token_ids[:, None])[:, 0]
        for logprobs in (exact, compute_reference_logprobs(replies, torch.bfloat16))
    )
    error, reference_error = (served - expected).abs(), (rounded - expected).abs()
    print(f"kvferry: {error.mean()=}, {error.max()=}; {reference_error.mean()=}, {reference_error.max()=}")
    assert error.mean() <= 2 * reference_error.mean()
    assert error.max() <= 2 * reference_error.max()
