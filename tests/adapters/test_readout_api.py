"""Embeddings and scores through HTTP and gRPC, from real workers."""

import asyncio
import json
import random
import shutil

import openai
import pytest
import torch
from pytest import approx

from kvferry.chat.codec import ChatCodec
from kvferry.client import CallError
from tests.support.adapters import compute_token_logprobs
from tests.support.engines import generate_reference_tokens, make_random_prompt
from tests.support.real_gateway import run_real_gateway, run_real_workers
from tests.support.tiny_models import read_tensors, save_tiny_tokenizer

TOLERANCE = {"abs": 2e-3}


@pytest.fixture
async def api(directory):
    async with run_real_workers(directory) as (info, workers), run_real_gateway(directory, info) as api:
        api.info, api.workers = info, workers
        yield api


def compute_hidden_states(reference, tokens):
    return reference.model(torch.tensor([tokens])).last_hidden_state[0]


def normalize(vector):
    return (vector / vector.norm()).tolist()


async def test_embeddings(api, reference):
    texts = ["the tide is on its own terms " * 6, "é🦭", "a"]
    prompts = [(await api.post("/tokenize", {"prompt": text}))["tokens"] for text in texts]
    last_states = [compute_hidden_states(reference, prompt)[-1] for prompt in prompts]
    async with openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key="none") as sdk:
        base64_reply = await sdk.embeddings.create(model="ferry", input=texts)  # The SDK requests base64.
        truncated = await sdk.embeddings.create(
            model="ferry", input=prompts, encoding_format="float", dimensions=8
        )
    unnormalized = await api.grpc.embed([texts[0], *prompts[1:]], normalize=False)
    for index, state in enumerate(last_states):
        assert base64_reply.data[index].embedding == approx(normalize(state), **TOLERANCE)
        assert truncated.data[index].embedding == approx(normalize(state[:8]), **TOLERANCE)
        assert list(unnormalized.embeddings[index].values) == approx(state.tolist(), **TOLERANCE)
    assert base64_reply.usage.total_tokens == unnormalized.usage.prompt_tokens == sum(map(len, prompts))
    assert unnormalized.usage.cached_tokens >= 64 and unnormalized.usage.completion_tokens == 0
    receipt = await api.get(f"/v1/receipts/{base64_reply.id}")
    assert receipt["remote_tokens"] and not receipt["output_tokens"] and not receipt["fallbacks"]

    batch_reply = await api.post("/v1/embeddings", {"input": [prompts[2]] * 200})
    assert [each["index"] for each in batch_reply["data"]] == [*range(200)]
    for body, expected_text in [
        ({"input": []}, "empty"),
        ({"input": ["a", ""]}, "empty"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": [999]}, "999"),
        ({"input": [5] * 2048}, "context length"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "dimensions": 129}, "128"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
    ]:
        assert expected_text in (await api.post("/v1/embeddings", body, status=400))["error"]["message"]
    with pytest.raises(CallError, match="does not exist"):
        await api.grpc.embed("a", model="other")


async def test_sentence_transformers_config_selects_the_pooling(api, directory, reference, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "model")
    (copy / "1_Pooling").mkdir()
    prompt = make_random_prompt(random.Random(0), 90)
    hidden = compute_hidden_states(reference, prompt)

    async def embed(pooling, *extra_modules, status=200, text=None):
        kinds = {"Transformer": "", "Pooling": "1_Pooling"} | dict.fromkeys(extra_modules, "2")
        modules = [
            {"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()
        ]
        (copy / "modules.json").write_text(json.dumps(modules), "utf-8-sig")
        (copy / "1_Pooling/config.json").write_text(json.dumps(pooling))
        api.gateway.service.codec = ChatCodec(copy)
        reply = await api.post("/v1/embeddings", {"input": text or prompt}, status=status)
        return reply["data"][0]["embedding"] if status == 200 else reply["error"]["message"]

    mean = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
    assert await embed(mean) == approx(hidden.mean(0).tolist(), **TOLERANCE)
    assert await embed({"pooling_mode": "max"}, "Normalize") == approx(normalize(hidden.amax(0)), **TOLERANCE)
    (copy / "sentence_bert_config.json").write_text(json.dumps({"modality_config": {"message": {}}}))
    rendered = (await api.post("/tokenize", {"prompt": "<|im_start|>user\nebb<|im_end|>\n"}))["tokens"]
    assert await embed(mean, text="ebb") == approx(
        compute_hidden_states(reference, rendered).mean(0).tolist(), **TOLERANCE
    )
    assert "Dense" in await embed(mean, "Dense", status=400)
    assert "one of" in await embed(mean | {"pooling_mode_lasttoken": True}, status=400)


async def test_scores(api, reference):
    prompt = make_random_prompt(random.Random(1), 150)
    reply = generate_reference_tokens(reference, prompt, 4)
    expected = compute_token_logprobs(reference, prompt + reply)
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "temperature": 0, "ignore_eos": True}
    for max_tokens in 0, 1, 4:  # The prompt is cached after the first iteration.
        completion = await api.post("/v1/completions", body | {"max_tokens": max_tokens})
        logprobs = completion["choices"][0]["logprobs"]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == approx(expected[: 149 + max_tokens], **TOLERANCE)
        assert {len(each) for each in logprobs.values()} == {150 + max_tokens}
        assert completion["usage"]["completion_tokens"] == max_tokens
    reference_logprobs = reference(torch.tensor([prompt])).logits[0].log_softmax(1)
    assert [max(top.values()) for top in logprobs["top_logprobs"][1:151]] == approx(
        reference_logprobs.amax(1).tolist(), **TOLERANCE
    )
    assert not (await api.get(f"/v1/receipts/{completion['id']}"))["fallbacks"]
    events = await api.post("/v1/completions", body | {"max_tokens": 4, "stream": True})
    chunks = [event["choices"][0] for event in events[:-1]]
    assert "".join(chunk["text"] for chunk in chunks) == completion["choices"][0]["text"]
    assert sum((chunk["logprobs"]["text_offset"] for chunk in chunks), []) == logprobs["text_offset"]

    ranked = await api.post("/v1/completions", {"prompt": prompt, "prompt_logprobs": 1, "max_tokens": 1})
    _, second, *_ = ranked["choices"][0]["prompt_logprobs"]
    ranks = {
        str(int(reference_logprobs[0].argmax())): 1,
        str(prompt[1]): int((reference_logprobs[0] > reference_logprobs[0, prompt[1]]).sum()) + 1,
    }
    assert {token: entry["rank"] for token, entry in second.items()} == ranks
    echo_reply = await api.post("/v1/completions", {"prompt": ["ebb", "a"], "echo": True, "max_tokens": 0})
    assert [(c["text"], c["logprobs"]) for c in echo_reply["choices"]] == [("ebb", None), ("a", None)]
    single_token_reply = await api.post("/v1/completions", body | {"prompt": [7], "max_tokens": 0})
    assert single_token_reply["choices"][0]["logprobs"]["token_logprobs"] == [None]

    scored = await api.grpc.score(
        [prompt + reply, prompt + [reply[0] ^ 1]], context_tokens=150, top_logprobs=3
    )
    greedy_score, other_score = scored.scores
    assert [entry.token_id for entry in greedy_score.logprobs] == reply and len(
        greedy_score.logprobs[0].top
    ) == 3
    assert greedy_score.total_logprob == approx(sum(expected[-4:]), abs=1e-2)
    assert greedy_score.greedy and not other_score.greedy and scored.usage.cached_tokens == 2 * 144
    with pytest.raises(CallError, match="alternatives included"):
        await api.grpc.score([[5] * 2000] * 30, top_logprobs=20)


async def test_prompt_logprobs_survive_worker_failure(directory, reference):
    prompt = make_random_prompt(random.Random(2), 300)
    expected = compute_token_logprobs(reference, prompt + generate_reference_tokens(reference, prompt, 20))
    body = {
        "prompt": prompt,
        "echo": True,
        "logprobs": 0,
        "temperature": 0,
        "ignore_eos": True,
        "max_tokens": 20,
    }
    async with (
        run_real_workers(directory, ["decode"] * 3) as (info, workers),
        run_real_gateway(directory, info) as api,
    ):
        call = asyncio.create_task(api.post("/v1/completions", body))
        for num_computed in 64, 301:  # During prefill, then after the prompt logprobs were sent.
            workers.remove(await wait_for_computed_tokens(workers, num_computed))
            api.gateway.service.router.update_members([worker.info for worker in workers])
        reply = await call
        assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == approx(expected, **TOLERANCE)
        first, second = (await api.get(f"/v1/receipts/{reply['id']}"))["migrations"]
        assert not first["output_tokens"] and second["output_tokens"]


async def wait_for_computed_tokens(workers, count):
    while True:
        for worker in workers:
            if any(s.num_computed_tokens > count + 4 for s in worker.engine.scheduler.running):
                return worker
        await asyncio.sleep(0)


async def test_checkpoint_without_lm_head_only_embeds(directory, reference, tmp_path):
    reference.model.save_pretrained(tmp_path)
    save_tiny_tokenizer(tmp_path)
    assert "norm.weight" in read_tensors(tmp_path)
    async with run_real_workers(tmp_path, ["decode"]) as (info, _), run_real_gateway(tmp_path, info) as api:
        [embedding] = (await api.grpc.embed([[4, 5, 6]])).embeddings
        assert list(embedding.values) == approx(
            normalize(compute_hidden_states(reference, [4, 5, 6])[-1]), **TOLERANCE
        )
        assert "only gives embeddings" in (await api.chat(status=400))["error"]["message"]
