"""Tests remote prefill and its failure modes."""

import asyncio
import random

import pytest
from msgspec import structs

from kvferry.core import rpc
from kvferry.core.config import CacheConfig, ModelConfig
from kvferry.core.errors import StartupError
from kvferry.core.messages import AbortRequest
from kvferry.kv_transfer.manager import KVTransferManager
from kvferry.kv_transfer.nixl_agent import NixlAgent
from kvferry.memory_server.server import MemoryServer
from kvferry.worker import kv_provider
from tests.support.engines import generate_reference_tokens, make_random_prompt
from tests.support.tiny_models import load_reference_model, save_tiny_model
from tests.support.workers import HOST, SECRET, run_node


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def reference(directory):
    return load_reference_model(directory)


@pytest.fixture
async def node(directory):
    async with run_node(directory, kv_cache_gb=0.002) as node:  # 131 blocks
        yield node


async def test_kv_is_transferred_in_chunks_with_receipts(node, reference):
    prompt = make_random_prompt(random.Random(0), 500)
    tokens, report = await node.generate(prompt)
    assert tokens == generate_reference_tokens(reference, prompt)
    assert (report.cached_tokens, report.remote_tokens, report.local_tokens, report.fallback) == (
        0,
        499,
        1,
        None,
    )
    assert {(t.status, t.transport, t.direction) for t in report.transfers} == {
        ("ok", "UCX", "prefill_to_decode")
    }
    assert sum(t.blocks for t in report.transfers) == 32
    assert sum(t.bytes for t in report.transfers) == 32 * 16384

    tokens, report = await node.generate(prompt)
    assert tokens == generate_reference_tokens(reference, prompt)
    assert (report.cached_tokens, report.remote_tokens, sum(t.blocks for t in report.transfers)) == (
        496,
        3,
        1,
    )


async def test_prefill_worker_pulls_the_missing_prefix(node, reference):
    rng = random.Random(1)
    history = make_random_prompt(rng, 200)
    await node.generate(history, remote=False)
    prompt = history + make_random_prompt(rng, 50)
    tokens, report = await node.generate(prompt)
    assert tokens == generate_reference_tokens(reference, prompt)
    transferred = [(t.direction, t.blocks) for t in report.transfers]
    assert transferred == [("decode_to_prefill", 12), ("prefill_to_decode", 4)]
    assert (report.cached_tokens, report.remote_tokens) == (192, 57)


async def test_concurrent_requests_transfer_their_shared_prefix_once(node, reference):
    rng = random.Random(2)
    shared = make_random_prompt(rng, 320)
    prompts = [shared + make_random_prompt(rng, 10) for _ in range(12)]
    results = await asyncio.gather(*map(node.generate, prompts))
    assert [tokens for tokens, _ in results] == [
        generate_reference_tokens(reference, prompt) for prompt in prompts
    ]
    assert sum(report.remote_tokens for _, report in results) == 320 + 12 * 9


async def test_requests_over_capacity_queue_and_quotas_follow_demand(node, reference):
    rng = random.Random(3)
    prompts = [make_random_prompt(rng, rng.randint(2, 1000)) for _ in range(12)]
    results = await asyncio.gather(*map(node.generate, prompts))
    assert [tokens for tokens, _ in results] == [
        generate_reference_tokens(reference, prompt) for prompt in prompts
    ]
    assert not any(report.fallback for _, report in results)


async def test_allocation_deadlock_falls_back_to_local_prefill(node, reference, monkeypatch):
    monkeypatch.setattr(kv_provider, "_ALLOCATION_STALL_TIMEOUT_S", 0.1)
    histories = [make_random_prompt(random.Random(seed), 800) for seed in range(2)]
    for history in histories:
        await node.generate(history, remote=False, max_tokens=1)
    prompts = [history + [5] * 40 for history in histories]
    results = await asyncio.wait_for(asyncio.gather(*map(node.generate, prompts)), 60)
    assert [tokens for tokens, _ in results] == [
        generate_reference_tokens(reference, prompt) for prompt in prompts
    ]
    assert "allocation on the prefill worker stalled" in results[0][1].fallback


@pytest.mark.parametrize("fault", ["bad_checksum", "failed", "wrong_identity"])
async def test_failed_transfer_is_recomputed(node, reference, monkeypatch, fault):
    read, export_blocks = NixlAgent.read, KVTransferManager.export_blocks

    def corrupting_read(self, source, remote_block_ids, local_block_ids):
        stats = read(self, source, remote_block_ids, local_block_ids)
        self.buffer[local_block_ids[-1], 100] ^= 1
        return stats

    async def altered_export(self, *args):
        result = await export_blocks(self, *args)
        if fault == "failed":
            return structs.replace(result, region=structs.replace(result.region, address=4096))
        return structs.replace(result, source=structs.replace(result.source, identity=b"other weights"))

    monkeypatch.setattr(
        *(
            (NixlAgent, "read", corrupting_read)
            if fault == "bad_checksum"
            else (KVTransferManager, "export_blocks", altered_export)
        )
    )
    prompt = make_random_prompt(random.Random(4), 300)
    tokens, report = await node.generate(prompt)
    assert tokens == generate_reference_tokens(reference, prompt)
    assert [t.status for t in report.transfers] == [fault]
    assert (report.remote_tokens, report.local_tokens) == (0, 300)


async def test_unresponsive_or_unreachable_prefill_worker_falls_back_to_local_prefill(
    node, reference, monkeypatch
):
    monkeypatch.setattr(node.workers[-1]._handler, "lease_s", 0.2)
    server, address = await rpc.listen(HOST, SECRET, lambda channel: asyncio.sleep(1))
    for epoch, reason in enumerate(["sent no message", "cannot be reached"]):
        node.prefill = structs.replace(node.prefill, address=address, epoch=epoch)
        prompt = make_random_prompt(random.Random(epoch), 40)
        tokens, report = await node.generate(prompt)
        assert tokens == generate_reference_tokens(reference, prompt)
        assert reason in report.fallback
        server.close()


async def test_abort_at_any_time_frees_both_pools(node, reference):
    rng = random.Random(5)
    for num_yields in range(0, 200, 5):
        request_id = node.send_request(make_random_prompt(rng, 400), max_tokens=500)
        for _ in range(num_yields):
            await asyncio.sleep(0)
        node.channels[-1].send(AbortRequest(request_id))
    await asyncio.wait_for(node.wait_until_idle(), 20)
    assert (await node.generate([5, 6, 7]))[0] == generate_reference_tokens(reference, [5, 6, 7])


async def test_a_request_over_the_limit_is_an_error(node):
    tokens, error = await node.generate([5] * 2000)
    assert not tokens
    assert "more than decode-1's limit of 1040" in error


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        (CacheConfig(kv_cache_gb=1e6), "too little memory: the KV cache"),
        (CacheConfig(kv_cache_gb=0.0001), "too little memory: 2 worker"),
        (CacheConfig(max_model_len=5000), "more than the model's window of 2048"),
    ],
)
async def test_impossible_sizes_are_refused(directory, cache, message):
    with pytest.raises(StartupError, match=message):
        await MemoryServer().start(ModelConfig(path=str(directory)), cache, 2, SECRET, HOST)
