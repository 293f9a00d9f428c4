"""Tests segment reuse with a real gateway and workers. transformers is the reference for shifted KV."""

import asyncio

import pytest
import torch
from tokenizers import Tokenizer
from transformers import DynamicCache
from transformers.models.qwen3.modeling_qwen3 import rotate_half

from kvferry.core.config import OffloadConfig
from kvferry.worker.segments.anchors import MAX_ANCHORS_PER_POOL
from tests.support.node_gateway import run_node_gateway
from tests.support.tiny_models import load_reference_model

ACCEPT_ALL = {"max_distance": 2, "max_entropy": 1}
REJECT_ALL = {"max_distance": 0}
ROLE = "You check the sums of other agents."
QUESTION = "What do seventeen boats and nine barges make?"
LETTER_BIAS = {str(token): 100 for token in range(70, 90)}  # Makes a random model generate text.
HEAD = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\nQ:"
TAIL = "<|im_end|>\n<|im_start|>assistant\n"


class Reply:
    def __init__(self, body, receipt):
        self.id, self.usage, self.choice = body["id"], body["usage"], body["choices"][0]
        self.text = self.choice["message"]["content"]
        self.logprobs = [entry["logprob"] for entry in self.choice["logprobs"]["content"]]
        self.segments, self.transfers = receipt["segments"], receipt["transfers"]

    def get_field(self, field):
        return [segment.get(field) for segment in self.segments]


async def send_chat(api, reuse, question=QUESTION, after=None, role=ROLE, headers=None, **fields):
    segments = {"q": {"text": question}} | ({"a": {"response_id": after.id}} if after else {})
    messages = [
        {"role": "system", "content": role},
        {"role": "user", "content": "Q:{{q}}" + " A:{{a}}" * bool(after)},
    ]
    defaults = {
        "max_tokens": 6,
        "temperature": 0,
        "logit_bias": LETTER_BIAS,
        "logprobs": True,
        "return_token_ids": True,
    }
    body = await api.chat(
        messages, segments=segments, segment_reuse=reuse, headers=headers, **defaults | fields
    )
    return Reply(body, await api.get(f"/v1/receipts/{body['id']}", headers=headers))


async def create_anchors(api, count=2, **fields):
    return [await send_chat(api, REJECT_ALL, f"{n} {QUESTION}", **fields) for n in range(count)]


def assert_same_reply(one, other):
    assert one.text == other.text
    assert one.logprobs == pytest.approx(other.logprobs, abs=2e-3)


async def test_shifted_kv_matches_transformers(directory):
    async with run_node_gateway(directory) as api:
        first = await send_chat(api, REJECT_ALL, role="You add.")
        second = await send_chat(api, {"mode": "shift"}, after=first)
    assert second.get_field("outcome") == ["shifted", "shifted"]
    assert second.get_field("base") == ["cached", "decoded"]
    assert (first.usage["completion_tokens"], first.choice["finish_reason"]) == (6, "length")

    model, tokenizer = load_reference_model(directory), Tokenizer.from_file(f"{directory}/tokenizer.json")
    head, lead, question, gap, tail, before = (
        tokenizer.encode(text).ids
        for text in (HEAD.format(ROLE), "<|im_start|>user\n", QUESTION, " A:", TAIL, HEAD.format("You add."))
    )
    pieces = [
        ([], head),
        (lead, question),
        (lead, gap),
        (before + question + tail, first.choice["token_ids"]),
    ]
    cache, position = DynamicCache(), 0
    for context, tokens in pieces:
        layers = model(torch.tensor([context + tokens])).past_key_values.layers
        angles = ((position - len(context)) * model.model.rotary_emb.inv_freq).repeat(2)
        for index, layer in enumerate(layers):
            keys, values = layer.keys[:, :, len(context) :], layer.values[:, :, len(context) :]
            cache.update(keys * angles.cos() + rotate_half(keys) * angles.sin(), values, index)
        position += len(tokens)
    output_ids = second.choice["token_ids"]
    logits = model(torch.tensor([tail + output_ids[:-1]]), past_key_values=cache).logits[
        0, -len(output_ids) :
    ]
    assert second.logprobs == pytest.approx(
        logits.log_softmax(-1)[range(len(output_ids)), output_ids].tolist(), abs=2e-3
    )


@pytest.mark.parametrize("padding", range(0, 16, 3))
async def test_anchors_of_identical_segments_give_the_dense_reply(directory, padding):
    role = ROLE + "!" * padding
    async with run_node_gateway(directory) as api:
        first = await send_chat(api, REJECT_ALL, role="You add.")
        dense = await send_chat(api, REJECT_ALL, after=first, role=role)
        assert dense.get_field("doubt") == ["few_anchors"] * 2
        await send_chat(api, REJECT_ALL, after=first, role=role)
        pool, outcomes = api.node.pools[0], set()
        chain = [key for key in pool.get_cached_hashes() if key[-4:-1] != bytes(3)]  # Excludes runs.
        for key in reversed(chain):  # The prefix cache hit ends at each block in turn.
            pool.evict(key)
            reused = await send_chat(api, {}, after=first, role=role)
            outcomes.add(tuple(reused.get_field("outcome")))
            assert_same_reply(reused, dense)
        shifted = await send_chat(api, {"mode": "shift"}, after=first, role=role)
    assert ("reused", "reused") in outcomes and all(reused.get_field("anchors"))
    assert shifted.logprobs != pytest.approx(dense.logprobs, abs=0.01)


async def test_approximate_kv_stays_out_of_the_exact_cache_and_with_its_tenant(directory):
    alice, bob = ({"Authorization": f"Bearer {key}"} for key in ("a" * 16, "b" * 16))
    async with run_node_gateway(directory, api_keys=["a" * 16, "b" * 16]) as api:
        await create_anchors(api, headers=alice)
        reused = await send_chat(api, ACCEPT_ALL, headers=alice, max_tokens=40)
        exact = await send_chat(api, None, headers=alice)
        other_tenant = await send_chat(api, ACCEPT_ALL, headers=bob)
        salted = await send_chat(api, ACCEPT_ALL, after=reused, headers=alice, cache_salt="other")
        foreign_segments = {"a": {"response_id": reused.id}}
        await api.chat("{{a}}", segments=foreign_segments, headers=bob, status=404)
    assert reused.get_field("outcome") == ["reused"] and not exact.segments
    assert exact.usage["prompt_tokens_details"]["cached_tokens"] <= 48 < exact.usage["prompt_tokens"] - 32
    assert_same_reply(exact, other_tenant)
    assert (other_tenant.get_field("doubt"), other_tenant.get_field("base")) == (
        ["few_anchors"],
        ["computed"],
    )
    assert salted.get_field("base") == ["computed"] * 2


async def test_each_threshold_falls_back_to_a_dense_prefill_that_adds_an_anchor(directory):
    async with run_node_gateway(directory) as api:
        await create_anchors(api)
        far = await send_chat(api, {"max_entropy": 1}, "ZQX#@ 8842 %%% JJJ")
        near = await send_chat(api, {"max_entropy": 1}, "ZQX#@ 8842 %%% JJJ!")
        ambiguous = await send_chat(
            api, {"max_distance": 0.8, "max_entropy": 0}, "What do seventeen barges make?"
        )
    assert (far.get_field("doubt"), near.get_field("outcome"), ambiguous.get_field("doubt")) == (
        ["distance"],
        ["reused"],
        ["entropy"],
    )


async def test_rejected_estimate_does_not_affect_the_kv_cache(directory):
    async with run_node_gateway(directory) as api:
        await create_anchors(api)
        rejected, cached = await send_chat(api, REJECT_ALL), await send_chat(api, None)
        dense = await send_chat(api, None, cache_salt="other")
    assert rejected.get_field("doubt") == ["distance"]
    assert_same_reply(rejected, dense)
    assert_same_reply(cached, dense)


async def test_an_answer_that_a_stop_string_ends_keeps_its_kv(directory):
    async with run_node_gateway(directory) as api:
        whole = await send_chat(api, None, max_tokens=30, temperature=1, seed=0)
        first = await send_chat(api, {}, max_tokens=900, temperature=1, seed=0, stop=whole.text[20:26])
        second = await send_chat(api, {"mode": "shift"}, after=first, role="Other")
    assert first.text == whole.text[:20] and second.get_field("base") == ["cached", "decoded"]


async def test_pools_grow_under_constant_traffic_and_stay_bounded(directory):
    async with run_node_gateway(directory) as api:
        long_request = asyncio.create_task(send_chat(api, {}, role="Other", max_tokens=1500))
        await asyncio.gather(
            *(send_chat(api, REJECT_ALL, f"{n} ships", max_tokens=1) for n in range(MAX_ANCHORS_PER_POOL + 6))
        )
        reused = await send_chat(api, ACCEPT_ALL, "many ships")
        assert not long_request.done()
        long_request.cancel()
        assert reused.get_field("outcome") == ["reused"]
        (worker,) = (await api.get("/v1/cluster"))["workers"]
    assert worker["anchor_bytes"] == MAX_ANCHORS_PER_POOL * 16 * 4 * 2 * 2 * 64 * 4  # One block per anchor.


async def test_segments_and_anchors_are_transferred_to_a_peer_with_receipts(directory):
    async with run_node_gateway(directory, ("prefill", "decode", "decode"), prefill_at="remote") as api:
        selector = api.gateway.service.router._selector
        select_workers = selector.select_workers

        def select_only(number):
            selector.select_workers = lambda decoders, *rest: select_workers(
                decoders[number : number + 1], *rest
            )

        select_only(0)
        for n, first in enumerate(await create_anchors(api, role="You add.")):
            dense = await send_chat(api, REJECT_ALL, f"{n} {QUESTION}", after=first)
        assert "prefill_to_decode" in {transfer["direction"] for transfer in dense.transfers}
        local = await send_chat(api, ACCEPT_ALL, after=first)
        select_only(1)
        remote = await send_chat(api, ACCEPT_ALL, after=first)
    assert remote.get_field("outcome") == ["reused"] * 2 and remote.get_field("base") == ["cached", "decoded"]
    assert remote.get_field("anchors") == local.get_field("anchors")
    routes = {(t["direction"], t["source_worker"], t["status"]) for t in remote.transfers}
    assert routes == {("peer", "decode-1", "ok")}
    assert_same_reply(remote, local)


async def test_runs_are_loaded_from_the_host_tier(directory):
    offload_config = OffloadConfig(host_cache_gb=0.03)
    async with run_node_gateway(directory, tiers=offload_config, kv_cache_gb=0.003, max_model_len=512) as api:
        first, _ = await create_anchors(api)
        before = await send_chat(api, ACCEPT_ALL)
        for n in range(4):
            await api.chat(f"{n}" * 300, max_tokens=1)
        after = await send_chat(api, ACCEPT_ALL)
    assert (after.get_field("outcome"), after.get_field("base")) == (["reused"], ["cached"])
    assert "restore" in {transfer["direction"] for transfer in after.transfers}
    assert_same_reply(after, before)


async def test_all_requests_complete_under_memory_pressure(directory):
    async with run_node_gateway(directory, kv_cache_gb=0.0012, max_model_len=256) as api:

        async def two_agents(n):
            first = await send_chat(api, ACCEPT_ALL, f"{n} {QUESTION}", role="You add.", max_tokens=20)
            return await send_chat(api, ACCEPT_ALL, f"{n} {QUESTION}", after=first, max_tokens=20)

        replies = await asyncio.gather(*map(two_agents, range(6)))
    assert {len(reply.logprobs) for reply in replies} == {20}


async def test_a_quantised_cache_refuses_reuse_and_still_takes_segments(directory):
    async with run_node_gateway(directory, kv_cache_dtype="fp8") as api:
        refused = await api.chat("Hello", segment_reuse={}, status=400)
        assert "--kv-cache-dtype" in refused["error"]["message"]
        assert (await send_chat(api, None)).text


async def test_approximate_kv_is_not_offloaded_when_a_reply_exceeds_the_device(directory):
    offload_config, size = OffloadConfig(host_cache_gb=0.03), 12 * 16 * 4096 / 2**30  # 12 blocks
    async with run_node_gateway(directory, tiers=offload_config, kv_cache_gb=size) as api:
        shifted = await send_chat(api, {"mode": "shift"}, max_tokens=120)
        after, dense = [await send_chat(api, None, cache_salt=salt) for salt in ("", "fresh")]
    assert shifted.get_field("outcome") == ["shifted"] and shifted.usage["total_tokens"] > 12 * 16
    assert after.usage["prompt_tokens_details"]["cached_tokens"] > after.usage["prompt_tokens"] - 17
    assert shifted.logprobs[:6] != pytest.approx(dense.logprobs, abs=0.01)
    assert_same_reply(after, dense)
