"""Tensor-parallel workers with corrupted transfers, preemption, offloading and quantization."""

import asyncio
import os
import random
from array import array
from multiprocessing import AuthenticationError

import pytest
import torch

from kvferry.core.config import BatchConfig, OffloadConfig
from kvferry.core.pooling import PoolingParams
from kvferry.kv_transfer.nixl_agent import NixlAgent
from kvferry.worker.kv_loaders.offload_policy import OffloadPolicy
from kvferry.worker.rank_channel import RankChannel
from kvferry.worker.tensor_parallel_driver import TensorParallelDriver
from kvferry.worker.tensor_parallel_worker import TensorParallelWorker
from tests.support.engines import generate_reference_tokens, make_random_prompt
from tests.support.quantized import quantize_checkpoint
from tests.support.tiny_models import load_reference_model, save_tiny_model
from tests.support.workers import run_node

BLOCK_BYTES = 16384  # The sum over all ranks.
PROMPT = make_random_prompt(random.Random(0), 100)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def reference(directory):
    return load_reference_model(directory)


@pytest.fixture(autouse=True)
def _always_restore(monkeypatch):
    monkeypatch.setattr(OffloadPolicy, "should_load", lambda *_: True)


def run_parallel_node(directory, *ranks, blocks=64, **options):
    roles = ("prefill", "decode")[-len(ranks) :]
    return run_node(directory, roles, ranks=ranks, kv_cache_gb=blocks * BLOCK_BYTES / 2**31, **options)


def corrupt_reads(monkeypatch, should_corrupt):
    """Flip one bit of each read for which `should_corrupt(source, block_ids)` is true."""
    read = NixlAgent.read

    def read_and_corrupt(agent, source, remote_block_ids, local_block_ids):
        result = read(agent, source, remote_block_ids, local_block_ids)
        if should_corrupt(source, remote_block_ids):
            agent.buffer[local_block_ids[-1], 5] ^= 1
        return result

    monkeypatch.setattr(NixlAgent, "read", read_and_corrupt)


@pytest.mark.parametrize("ranks, reads", [((2, 1), 1), ((2, 2), 1), ((2, 4), 2)], ids=str)
async def test_one_receipt_covers_every_rank(directory, reference, monkeypatch, ranks, reads):
    async with run_parallel_node(directory, *ranks) as server:
        _, report = await server.generate(PROMPT[::-1])
        (receipt,) = report.transfers
        assert (receipt.status, receipt.blocks, receipt.bytes) == ("ok", 7, 7 * BLOCK_BYTES * reads)

        corrupt_reads(monkeypatch, lambda source, _: source == server.tp_drivers[0].regions[0])
        tokens, report = await server.generate(PROMPT)
        assert [receipt.status for receipt in report.transfers] == ["bad_checksum"]
        assert tokens == generate_reference_tokens(reference, PROMPT) and report.local_tokens == len(PROMPT)


@pytest.mark.parametrize("corrupted", ["second shard", "replica"])
async def test_corrupted_restore_is_recomputed(directory, reference, monkeypatch, corrupted):
    async with run_parallel_node(directory, 4, tiers=OffloadConfig(host_cache_gb=0.001)) as server:
        await server.generate(PROMPT)
        offload_manager, pool = server.workers[0].offload_manager, server.pools[0]
        await offload_manager.flush_to_host()
        (receipt,) = server.offloads + offload_manager.take_transfer_receipts()
        assert (receipt.blocks, receipt.bytes) == (6, 6 * BLOCK_BYTES)
        for block_hash in list(pool.get_cached_hashes()):
            pool.evict(block_hash)
        if corrupted == "replica":
            corrupt_reads(monkeypatch, lambda source, _: source.agent_metadata)
        else:
            corrupt_reads(
                monkeypatch, lambda source, block_ids: not source.agent_metadata and block_ids[0] % 2
            )
        tokens, report = await server.generate(PROMPT)
        assert [receipt.status for receipt in report.transfers] == ["bad_checksum"]
        assert tokens == generate_reference_tokens(reference, PROMPT)


async def test_disk_serves_only_workers_with_equal_sharding(directory, reference, tmp_path):
    tiers = OffloadConfig(host_cache_gb=0.001, disk_cache_gb=0.001, disk_path=str(tmp_path))
    for ranks, cached in (
        (2, 0),
        (1, 0),
        (4, 96),
    ):  # With two KV heads, four ranks also have two unique shards.
        async with run_parallel_node(directory, ranks, tiers=tiers) as server:
            tokens, report = await server.generate(PROMPT)
            assert tokens == generate_reference_tokens(reference, PROMPT) and report.cached_tokens == cached
            while server.store.disk.pool.num_evictable_blocks < 6:
                await asyncio.sleep(0.01)
        os.close(server.store.disk._index_fd)


async def test_preemption_with_overlapped_steps(directory, reference):
    """As on a GPU, each step reads token ids that exist only on rank 0's device."""
    rng = random.Random(1)
    prompts = [PROMPT[:48] + make_random_prompt(rng, rng.randint(1, 30)) for _ in range(6)]
    async with run_parallel_node(directory, 2, blocks=16) as server:
        engine = server.workers[0].engine
        engine._async_scheduling = True
        results = await asyncio.gather(*(server.generate(prompt, max_tokens=50) for prompt in prompts))
        assert engine.scheduler.num_preemptions
    assert [tokens for tokens, _ in results] == [
        generate_reference_tokens(reference, prompt, 50) for prompt in prompts
    ]


async def get_pooling_values(server, readout):
    output = await server.outputs[
        server.send_request(PROMPT, remote=bool(readout.pooling), max_tokens=1, readout=readout)
    ].get()
    return torch.tensor(array("f", output.readings.values))


@pytest.mark.parametrize(
    "form, kv, tolerance",
    [(None, "turboquant_k8v4", 0.02), ("nvfp4", "auto", 1e-4), ("block", "fp8", 0.1)],
)
async def test_quantized_embeddings_and_logprobs_match_one_rank(tmp_path, form, kv, tolerance):
    """FP8 products round each rank's shard of the activations with its own scale."""
    save_tiny_model(tmp_path, head_dim=64)
    if form:
        quantize_checkpoint(tmp_path, form)
    results = []
    for ranks in (1,), (1, 2):
        async with run_parallel_node(tmp_path, *ranks, kv_cache_dtype=kv) as server:
            pooled = await get_pooling_values(server, PoolingParams(pooling="lasttoken"))
            results.append((pooled, await get_pooling_values(server, PoolingParams(start=60))))
    for unsharded, sharded in zip(*results, strict=True):
        assert (unsharded - sharded).norm() < tolerance * unsharded.norm()


async def test_rank_authenticates_its_driver_and_its_failure_is_reported(directory):
    async with run_parallel_node(directory, 2) as server:
        rank_worker = TensorParallelWorker(
            "decode", server.memory_servers[1].info, BatchConfig(), b"secret", "127.0.0.1"
        )
    accepting = asyncio.create_task(asyncio.to_thread(RankChannel.accept, rank_worker._listener))
    with pytest.raises(AuthenticationError):
        await asyncio.to_thread(RankChannel.connect, rank_worker.info.address, b"another cluster's")
    loop, failed_ranks = asyncio.get_running_loop(), asyncio.Queue()
    await asyncio.to_thread(
        TensorParallelDriver,
        [rank_worker.info],
        b"secret",
        lambda r: loop.call_soon_threadsafe(failed_ranks.put_nowait, r),
    )
    (await accepting).close()
    assert await failed_ranks.get() == 1
