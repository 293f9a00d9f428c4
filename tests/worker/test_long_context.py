"""Tests that contexts larger than the device's pool generate the same tokens as transformers."""

import asyncio
import os
import random
from array import array
from itertools import product

import numpy as np
import pytest

from kvferry.core.config import OffloadConfig
from kvferry.core.constraint import OutputConstraint
from kvferry.core.errors import StartupError
from kvferry.core.hashing import compute_block_hashes
from kvferry.core.messages import AbortRequest
from kvferry.memory_server import sizing
from kvferry.worker.long_context import manager
from kvferry.worker.long_context.staging_cache import StagingCache
from tests.support.engines import ROOT_HASH, generate_reference_tokens, make_random_prompt
from tests.support.tiny_models import load_reference_model, save_tiny_model
from tests.support.workers import run_node

BLOCK_BYTES = 16384
BLOCK_GB = BLOCK_BYTES / 2**30


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def reference(directory):
    return load_reference_model(directory)


@pytest.fixture(autouse=True)
def _allow_small_staging_cache(monkeypatch):
    monkeypatch.setattr(sizing, "_MIN_STAGING_BLOCKS", 0)


def run_long_context_node(directory, host=200, blocks=16, roles=("decode",), disk=0, path="", **cache):
    offload_config = OffloadConfig(
        host_cache_gb=host * BLOCK_GB, disk_cache_gb=disk * BLOCK_GB, disk_path=str(path)
    )
    return run_node(directory, roles, offload_config, kv_cache_gb=blocks * BLOCK_GB, **cache)


def make_prompt(length, seed=0):
    return make_random_prompt(random.Random(seed), length)


def get_token_ids(outputs):
    return [token for output in outputs for token in output.token_ids]


def get_transfers(outputs):
    return [transfer for output in outputs for transfer in output.transfers or ()]


@pytest.mark.parametrize(("blocks", "length"), [(4, 100), (16, 256), (16, 450)])
async def test_long_prompt_is_exact_and_hits_the_cache_in_the_next_turn(directory, reference, blocks, length):
    async with run_long_context_node(directory, blocks=blocks) as node:
        history = make_prompt(length)
        for turn in range(2):
            outputs = await node.collect_outputs(node.send_request(history, max_tokens=24))
            assert get_token_ids(outputs) == generate_reference_tokens(reference, history, 24)
            assert outputs[0].prefill.cached_tokens == ((len(history) - 4) // 16 * 16 if turn else 0)
            history += [*get_token_ids(outputs), 5, 6, 7]
        transfers = get_transfers(outputs)
        assert [(m.direction, m.transport, m.status) for m in transfers] == [("stream", "UCX", "ok")] * 2
        assert all(transfer.bytes == transfer.blocks * BLOCK_BYTES // 2 for transfer in transfers)


async def test_request_is_streamed_only_after_it_exceeds_the_pool(directory, reference):
    async with run_long_context_node(directory) as node:
        outputs = await node.collect_outputs(node.send_request(make_prompt(200), max_tokens=56))
        assert not get_transfers(outputs)
        for length in 200, 255:
            outputs = await node.collect_outputs(node.send_request(make_prompt(length, 1), max_tokens=70))
            assert get_token_ids(outputs) == generate_reference_tokens(reference, make_prompt(length, 1), 70)
            assert [output.finish for output in outputs if output.finish] == ["length"]
            assert outputs[-1].transfers
        request_id = node.send_request(make_prompt(20), max_tokens=2000)
        for _ in range(10):
            await node.outputs[request_id].get()
        assert not node.memory_server.store_server._reservations
        node.channels[0].send(AbortRequest(request_id))


async def test_sampling_is_unchanged_after_exceeding_the_pool(directory):
    grammar = OutputConstraint(grammar='start: /[a-z]{6}/ " and then some fixed text " /[0-9]{30}/')
    settings = {"temperature": 0.9, "seed": 5, "frequency_penalty": 0.7, "max_tokens": 40}
    results = []
    for blocks in 16, 64:
        async with run_long_context_node(directory, blocks=blocks) as node:
            for length, extra in product((245, 300), ({"logprobs": 2}, {"constraint": grammar})):
                results.append(
                    await node.collect_outputs(node.send_request(make_prompt(length), **settings | extra))
                )
    assert [bool(get_transfers(outputs)) for outputs in results] == [True] * 4 + [False] * 4
    assert list(map(get_token_ids, results[:4])) == list(map(get_token_ids, results[4:]))
    assert sum(len(output.logprobs) for output in results[0]) == 40


async def test_drafts_are_verified_while_streaming(directory, reference, monkeypatch):
    expected = make_prompt(300) + generate_reference_tokens(reference, make_prompt(300), 40)

    def propose_mostly_correct(self, sequence, state, limit, *_):
        return [*expected[len(sequence.token_ids) :][:3], 0][:limit]

    monkeypatch.setattr("kvferry.spec_decode.ngram.NgramProposer.propose", propose_mostly_correct)
    async with run_long_context_node(directory) as node:
        outputs = await node.collect_outputs(node.send_request(make_prompt(300), max_tokens=40))
        assert (get_token_ids(outputs), len(outputs) < 15) == (expected[300:], True)


async def test_other_requests_run_concurrently_and_a_large_one_gets_a_time_slice(
    directory, reference, monkeypatch
):
    monkeypatch.setattr(manager, "_TIME_SLICE_S", 0)
    async with run_long_context_node(directory) as node:
        long_request_id = node.send_request(make_prompt(260), max_tokens=80)
        first = await node.outputs[long_request_id].get()
        others = [make_prompt(40, 1), make_prompt(230, 2), make_prompt(60, 3)]
        results = await asyncio.gather(*map(node.generate, others))
        assert node.outputs[long_request_id].qsize() < 60
        assert [tokens for tokens, _ in results] == [
            generate_reference_tokens(reference, other) for other in others
        ]
        assert get_token_ids(
            [first, *await node.collect_outputs(long_request_id)]
        ) == generate_reference_tokens(reference, make_prompt(260), 80)


async def test_streams_queue_for_the_host_tier(directory, reference):
    async with run_long_context_node(
        directory, host=48, blocks=48, roles=("prefill", "decode", "decode")
    ) as node:
        assert node.workers[1].info.max_model_len == 36 * 16
        prompts = [make_prompt(480, seed) for seed in range(3)]
        results = await asyncio.gather(*(node.generate(p, worker=1 + i % 2) for i, p in enumerate(prompts)))
        assert [tokens for tokens, _ in results] == [generate_reference_tokens(reference, p) for p in prompts]
        assert "larger than the device" in results[0][1].fallback
        assert "limit of 576" in (await node.generate(make_prompt(570)))[1]


async def test_max_model_len_over_tier_capacity_fails_at_startup(directory):
    with pytest.raises(StartupError, match="holds 256 tokens, and it can stream 576"):
        async with run_long_context_node(directory, host=48, max_model_len=600):
            pass


async def test_corruption_is_detected_and_recomputed(directory, reference):
    async with run_long_context_node(directory) as node:
        request_id = node.send_request(make_prompt(500), max_tokens=20)
        first = await node.outputs[request_id].get()
        slots = node.store.pool.get_cached_blocks(
            compute_block_hashes(ROOT_HASH, array("i", make_prompt(500)), 16)
        )
        node.memory_server.store_server._memory.data.view(-1, BLOCK_BYTES)[slots[10:], 9000:9100] = 255
        outputs = [first, *await node.collect_outputs(request_id)]
        assert get_token_ids(outputs) == generate_reference_tokens(reference, make_prompt(500), 20)
        assert "bad_checksum" in {transfer.status for transfer in get_transfers(outputs)}


async def test_prefix_is_loaded_from_disk(directory, reference, tmp_path):
    async with run_long_context_node(directory, host=60, disk=400, path=tmp_path) as node:
        for seed in range(2):
            await node.generate(make_prompt(800, seed), max_tokens=1)
        outputs = await node.collect_outputs(node.send_request(make_prompt(800)))
        assert (get_token_ids(outputs), outputs[0].prefill.cached_tokens) == (
            generate_reference_tokens(reference, make_prompt(800)),
            784,
        )
        assert ("disk", "POSIX") in {
            (transfer.source_tier, transfer.transport) for transfer in get_transfers(outputs)
        }


async def test_blocks_over_host_capacity_are_streamed_from_disk(directory, reference, tmp_path):
    async with run_long_context_node(directory, host=16, disk=60, path=tmp_path) as node:
        assert node.workers[0].info.max_model_len == (12 + 45) * 16
        expected = generate_reference_tokens(reference, make_prompt(400), 4)
        for cached in 0, 384:
            outputs = await node.collect_outputs(node.send_request(make_prompt(400), max_tokens=4))
            assert (get_token_ids(outputs), outputs[0].prefill.cached_tokens) == (expected, cached)
        assert {(m.source_tier, m.transport) for m in outputs[-1].transfers} == {
            ("disk", "POSIX"),
            ("host", "UCX"),
        }
        (cache_directory,) = tmp_path.iterdir()
        os.truncate(cache_directory / "blocks", 10 * BLOCK_BYTES)
        assert (await node.generate(make_prompt(400), max_tokens=4))[0] == expected
    assert not node.store.disk.pool.num_used_blocks


async def test_aborts_leak_nothing(directory, reference, tmp_path):
    async with run_long_context_node(directory, host=16, disk=60, path=tmp_path) as node:
        for seed in range(40):
            requests = [node.send_request(make_prompt(length, seed), max_tokens=100) for length in (255, 300)]
            await asyncio.sleep(seed**2 / 30_000)
            for request_id in requests:
                node.channels[0].send(AbortRequest(request_id))
        assert (await node.generate(make_prompt(270)))[0] == generate_reference_tokens(
            reference, make_prompt(270)
        )
        assert not node.workers[0]._requests


async def test_store_failure_fails_only_long_context_requests(directory, reference):
    async with run_long_context_node(directory) as node:
        request_id = node.send_request(make_prompt(300), max_tokens=500)
        await node.outputs[request_id].get()
        next(iter(node.memory_server.store_server._reservations)).close()
        assert "host tier" in (await node.collect_outputs(request_id))[-1].error
        assert (await node.generate(make_prompt(50)))[0] == generate_reference_tokens(
            reference, make_prompt(50)
        )


@pytest.mark.parametrize("dtype", ["fp8", "turboquant_k8v4"])
async def test_a_quantized_cache_streams_too(tmp_path, dtype):
    directory, results = save_tiny_model(tmp_path, "qwen3"), []
    for blocks in 8, 100:
        async with run_long_context_node(directory, blocks=blocks, kv_cache_dtype=dtype) as node:
            results.append(await node.collect_outputs(node.send_request(make_prompt(400), max_tokens=4)))
    assert [bool(get_transfers(outputs)) for outputs in results] == [True, False]
    assert get_token_ids(results[0]) == get_token_ids(results[1])


def test_the_scratch_pool_gives_up_its_lowest_scores():
    cache = StagingCache(np.array([7, 8, 9]), 5)
    assert cache.allocate_slots(np.arange(3)).tolist() == [7, 8, 9]
    cache.set_scores(np.arange(3), [2.0, -1.0, 5.0])
    assert cache.allocate_slots(np.array([3, 4])).tolist() == [8, 7]
    assert [part.tolist() for part in cache.lookup(np.arange(5))] == [[9, 8, 7], [0, 1]]
