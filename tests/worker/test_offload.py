"""Tests that KV from the offload tiers or a peer generates the same tokens as transformers."""

import asyncio
import errno
import os
import random
import threading
import time
from array import array

import pytest
import torch

from kvferry.core.config import OffloadConfig
from kvferry.core.hashing import compute_block_hashes
from kvferry.core.messages import AbortRequest, RetentionHint
from kvferry.kv_transfer.host_buffer import HostBuffer
from kvferry.worker.kv_loaders.offload_policy import OffloadPolicy
from kvferry.worker.kv_loaders.remote_prefill import RemotePrefillLoader
from tests.support.engines import ROOT_HASH, generate_reference_tokens, make_random_prompt
from tests.support.tiny_models import load_reference_model, save_tiny_model
from tests.support.workers import run_node

BLOCK_GB = 16384 / 2**30
DEVICE_TIER = "gpu" if torch.cuda.is_available() else "host"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def reference(directory):
    return load_reference_model(directory)


@pytest.fixture(autouse=True)
def _always_load(monkeypatch):
    """Force loads, because the tiny model recomputes KV faster than it is copied."""
    monkeypatch.setattr(OffloadPolicy, "should_load", lambda *_: True)


def run_offload_node(directory, host=400, disk=0, path="", roles=("decode",), blocks=64):
    offload_config = OffloadConfig(
        host_cache_gb=host * BLOCK_GB, disk_cache_gb=disk * BLOCK_GB, disk_path=str(path)
    )
    return run_node(directory, roles, offload_config, kv_cache_gb=blocks * BLOCK_GB)


def make_prompts(count, length=330, seed=0):
    rng = random.Random(seed)
    return [make_random_prompt(rng, length) for _ in range(count)]


def get_routes(report):
    return {(t.source_tier, t.direction, t.transport, t.status) for t in report.transfers}


def simulate_crash(node):
    """Release the disk tier's file lock, as the exit of a killed process would."""
    os.close(node.store.disk._index_fd)


async def test_evicted_conversations_are_fully_loaded(directory, reference):
    async with run_offload_node(directory) as node:
        node.workers[0].engine.scheduler.has_seen_reuse = True  # Otherwise offload waits time out.
        histories = make_prompts(8)
        for turn in range(3):
            results = await asyncio.gather(*(node.generate(history, max_tokens=20) for history in histories))
            for history, (tokens, report) in zip(histories, results, strict=True):
                assert tokens == generate_reference_tokens(reference, history, 20)
                # The last token of the previous response was sampled, but has no KV.
                assert report.cached_tokens == ((len(history) - 4) // 16 * 16 if turn else 0)
                history += [*tokens, 5, 6, 7]
        assert {route for _, report in results for route in get_routes(report)} == {
            ("host", "restore", "UCX", "ok")
        }
        for _, report in results:
            assert report.restored_tokens == 16 * sum(transfer.blocks for transfer in report.transfers)
        assert {(t.direction, t.status, t.destination_worker) for t in node.offloads} == {
            ("spill", "ok", "store")
        }


async def test_preempted_sequence_loads_its_kv_from_the_host_tier(directory, reference):
    """Two sequences grow to 38 blocks each in a pool of 48, so the later one is preempted."""
    prompts = make_prompts(2, length=300)
    async with run_offload_node(directory, blocks=48) as node:
        scheduler = node.workers[0].engine.scheduler
        request_ids = [node.send_request(prompt, max_tokens=300) for prompt in prompts]
        results = await asyncio.wait_for(asyncio.gather(*map(node.collect_outputs, request_ids)), 60)
    assert scheduler.num_preemptions > 0
    for prompt, outputs in zip(prompts, results, strict=True):
        token_ids = [token_id for output in outputs for token_id in output.token_ids]
        assert token_ids == generate_reference_tokens(reference, prompt, 300)
        assert not outputs[0].prefill.transfers
    transfers = [transfer for output in results[1] for transfer in output.transfers or ()]
    assert {(each.request_id, each.source_tier, each.direction, each.status) for each in transfers} == {
        (request_ids[1], "host", "restore", "ok")
    }
    assert sum(transfer.blocks for transfer in transfers) >= 10


async def test_conversations_that_exceed_a_shared_device_are_all_prefilled_remotely(directory, reference):
    async def converse(history):
        for _ in range(3):
            tokens, report = await node.generate(history, max_tokens=4)
            assert report.fallback is None and report.remote_tokens
            prompt, history = history, [*history, *tokens, *[5] * 20]
        return prompt, tokens, report

    async with run_offload_node(directory, roles=("prefill", "decode"), blocks=100) as node:
        prefixes = make_prompts(2, 80, seed=1)
        results = await asyncio.gather(
            *(converse(prefixes[i % 2] + task) for i, task in enumerate(make_prompts(16, 80)))
        )
    for prompt, tokens, _ in results:
        assert tokens == generate_reference_tokens(reference, prompt, 4)
    assert any(report.restored_tokens for _, _, report in results)


async def test_already_offloaded_blocks_do_not_count_toward_the_batch_size(directory):
    async with run_offload_node(directory) as node:
        await node.generate(make_prompts(1)[0], max_tokens=1)
        offload_manager, pool = node.workers[0].offload_manager, node.pools[0]
        offload_manager.backend.batch_size = 4
        offload_manager.backend.store.cached_hashes.update(
            compute_block_hashes(ROOT_HASH, array("i", make_prompts(1)[0]), 16)[:18]
        )
        blocks = offload_manager._acquire_eviction_candidates(15)
        pool.release(blocks)
        assert len(blocks) == 15
        offload_manager.backend.store.cached_hashes.clear()
        pool.release(blocks := offload_manager._acquire_eviction_candidates(15))
        assert len(blocks) == 4


async def test_workers_share_the_host_tier(directory, reference):
    async with run_offload_node(directory, roles=("prefill", "decode", "decode"), blocks=120) as node:
        first, *others = make_prompts(10)
        for prompt in [first, *others]:
            await node.generate(prompt, worker=1, remote=False)
        tokens, report = await node.generate([*first, *others[0][:50]], worker=2)
        assert tokens == generate_reference_tokens(reference, [*first, *others[0][:50]])
        assert (report.cached_tokens, report.remote_tokens) == (320, 59)


async def test_a_prefix_is_pulled_from_a_peer_with_what_it_decoded(directory, reference):
    async with run_node(directory, ("decode", "decode"), kv_cache_gb=200 * BLOCK_GB) as node:
        (prompt,), peer = make_prompts(1), node.workers[0].info
        reply, _ = await node.generate(prompt, worker=0, max_tokens=40)
        tokens, report = await node.generate([*prompt, *reply, 9], worker=1, peer=peer)
        assert tokens == generate_reference_tokens(reference, [*prompt, *reply, 9])
        assert (report.cached_tokens, get_routes(report)) == (368, {(DEVICE_TIER, "peer", "UCX", "ok")})
        assert (report.borrowed_tokens, report.restored_tokens) == (368, 0)
        _, report = await node.generate(make_prompts(1, seed=1)[0], worker=1, peer=peer)
        assert (report.cached_tokens, report.transfers) == (0, [])


async def test_loaded_blocks_are_evicted_first_from_the_host_tier(directory):
    async with run_offload_node(directory, host=66, blocks=44) as node:
        prompts = make_prompts(4)
        for prompt in prompts * 3:
            _, report = await node.generate(prompt, max_tokens=1)
        # The host tier alone is too small for these 80 blocks.
        assert report.cached_tokens == 320


async def test_retention_hint_delays_eviction_but_does_not_pin(directory):
    async with run_node(directory, ("decode",), kv_cache_gb=64 * BLOCK_GB) as node:
        expected, *others = make_prompts(12)
        keys = compute_block_hashes(ROOT_HASH, array("i", expected), 16)
        await node.generate(expected)
        node.channels[0].send(RetentionHint(b"".join(keys)))
        for index, prompt in enumerate(others):
            await node.generate(prompt)
            if index == 2:
                assert len(node.pools[0].get_cached_blocks(keys)) == 20
        assert not node.pools[0].get_cached_blocks(keys)


async def test_disk_tier_survives_a_crash_and_detects_corruption(directory, reference, tmp_path):
    intact, corrupted = make_prompts(2)
    async with run_offload_node(directory, disk=100, path=tmp_path) as node:
        await node.generate(intact)
        await node.generate(corrupted)
    (slot,) = node.store.disk.pool.get_cached_blocks(
        compute_block_hashes(ROOT_HASH, array("i", corrupted), 16)[3:4]
    )
    simulate_crash(node)
    (cache_directory,) = tmp_path.iterdir()
    assert {path.stat().st_mode & 0o077 for path in [cache_directory, *cache_directory.iterdir()]} == {0}
    with open(cache_directory / "blocks", "r+b") as file:
        file.seek(slot * 16384 + 77)
        file.write(b"damage")

    async with run_offload_node(directory, disk=100, path=tmp_path) as node:
        tokens, report = await node.generate(intact)
        assert (tokens, report.cached_tokens) == (generate_reference_tokens(reference, intact), 320)
        assert get_routes(report) == {("disk", "restore", "POSIX", "ok"), ("host", "restore", "UCX", "ok")}
        tokens, report = await node.generate(corrupted)
        assert (tokens, report.cached_tokens) == (generate_reference_tokens(reference, corrupted), 0)
        assert report.transfers[-1].status == "bad_checksum"


@pytest.mark.parametrize("fault", ["index", "blocks", "smaller"])
async def test_corrupted_files_only_cause_cache_misses(directory, reference, tmp_path, fault):
    prompts = make_prompts(3)
    async with run_offload_node(directory, disk=100, path=tmp_path) as node:
        await asyncio.gather(*map(node.generate, prompts))
    simulate_crash(node)
    (cache_directory,) = tmp_path.iterdir()
    if fault == "index":
        data = bytearray((cache_directory / "index").read_bytes())
        data[200::97] = bytes(len(data[200::97]))
        (cache_directory / "index").write_bytes(data)
    elif fault == "blocks":
        os.truncate(cache_directory / "blocks", 30 * 16384 + 5)
    async with run_offload_node(directory, disk=25 if fault == "smaller" else 100, path=tmp_path) as node:
        results = [await node.generate(prompt) for prompt in prompts]
        assert [tokens for tokens, _ in results] == [
            generate_reference_tokens(reference, prompt) for prompt in prompts
        ]
        assert sum(report.cached_tokens for _, report in results) < 960


async def test_full_disk_only_causes_cache_misses(directory, reference, tmp_path, monkeypatch):
    allocate = os.posix_fallocate

    def up_to_30_blocks(descriptor, offset, size):
        if offset >= 30 * 16384:
            raise OSError(errno.ENOSPC, "No space left on device")
        allocate(descriptor, offset, size)

    monkeypatch.setattr(os, "posix_fallocate", up_to_30_blocks)
    async with run_offload_node(directory, host=0, disk=1000, path=tmp_path) as node:
        for prompt in make_prompts(6):
            assert (await node.generate(prompt))[0] == generate_reference_tokens(reference, prompt)
        await node.wait_until_idle()
        statuses = [t.status for t in node.offloads if t.destination_tier == "disk"]
        assert "failed" in statuses
        assert statuses[-1] == "ok"


async def test_aborts_during_loads_leak_no_blocks(directory, reference, tmp_path):
    async with run_offload_node(directory, host=60, disk=300, path=tmp_path) as node:
        prompts = make_prompts(8)
        for prompt in prompts:
            await node.generate(prompt)
        for num_yields in range(60):
            request_id = node.send_request(prompts[num_yields % 8], max_tokens=300)
            for _ in range(num_yields):
                await asyncio.sleep(0)
            node.channels[0].send(AbortRequest(request_id))
        assert (await node.generate(prompts[0]))[0] == generate_reference_tokens(reference, prompts[0])


async def test_store_failure_only_causes_cache_misses(directory, reference):
    async with run_offload_node(directory) as node:
        prompts = make_prompts(5)
        await asyncio.gather(*map(node.generate, prompts))
        node.workers[0].offload_manager.backend.store._channel.close()
        results = await asyncio.gather(*map(node.generate, prompts))
        assert [tokens for tokens, _ in results] == [
            generate_reference_tokens(reference, prompt) for prompt in prompts
        ]


async def test_no_request_waits_for_the_host_tier_to_be_pinned(directory, monkeypatch):
    start, may_pin = HostBuffer.__init__, threading.Event()

    def start_unpinned(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.num_pinned_slots = 0

    def pin(self, count):
        may_pin.wait(60)
        self.num_pinned_slots = len(self.slots)

    monkeypatch.setattr(HostBuffer, "__init__", start_unpinned)
    monkeypatch.setattr(HostBuffer, "pin_slots", pin)
    async with run_offload_node(directory) as node:
        prompts = [prompt for prompt in make_prompts(6) for _ in range(2)]  # Each is reused immediately.
        try:
            await asyncio.wait_for(asyncio.gather(*map(node.generate, prompts)), 30)
            assert not node.offloads
        finally:
            may_pin.set()
        await asyncio.sleep(0.3)
        for prompt in prompts + prompts[:1]:
            _, report = await node.generate(prompt)
        assert (report.cached_tokens, get_routes(report)) == (320, {("host", "restore", "UCX", "ok")})


async def test_a_worker_that_awaits_kv_does_not_pin(directory, monkeypatch):
    start, pins = HostBuffer.__init__, []

    def start_unpinned(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.num_pinned_slots = 0

    async def load_slowly(self, *args):
        await asyncio.sleep(0.1)  # Let a running `pin_slots` call finish.
        before = len(pins)
        await asyncio.sleep(0.4)
        awaited.append(len(pins) - before)
        return await load(self, *args)

    load, awaited = RemotePrefillLoader.load, []
    monkeypatch.setattr(RemotePrefillLoader, "load", load_slowly)
    monkeypatch.setattr(HostBuffer, "__init__", start_unpinned)
    monkeypatch.setattr(HostBuffer, "pin_slots", lambda self, count: pins.append(time.sleep(0.01)))
    async with run_offload_node(directory, roles=("prefill", "decode")) as node:
        await asyncio.sleep(0.3)
        await node.generate(make_prompts(1)[0])
    assert pins and awaited == [0]


async def test_preempted_prefill_resumes_after_a_stale_offload_hit(directory, reference):
    """This happens after a role switch, when decoding sequences have priority over the prefill."""
    async with run_offload_node(directory, roles=("decode", "decode"), blocks=128) as node:
        (prompt,), prefill_worker, pool = make_prompts(1), node.workers[0], node.pools[0]
        node.prefill, scheduler = prefill_worker.info, prefill_worker.engine.scheduler
        schedule, stored = scheduler.schedule, compute_block_hashes(ROOT_HASH, array("i", prompt), 16)[:12]

        def preempt_once():
            if (
                scheduler.running
                and scheduler.running[0].num_computed_tokens
                and not scheduler.num_preemptions
            ):
                scheduler._preempt(scheduler.running[0])
                for key in stored:
                    pool.evict(key)
                prefill_worker.offload_manager.backend.store.cached_hashes.update(stored)
            return schedule()

        scheduler.schedule = preempt_once
        prefill_worker.engine.step = delay_step(prefill_worker.engine.step)
        tokens, report = await asyncio.wait_for(node.generate(prompt), 20)
        assert tokens == generate_reference_tokens(reference, prompt)
        assert scheduler.num_preemptions == 1 and report.remote_tokens == len(prompt) - 1


def delay_step(step):
    """Delay `step`, so that the decode worker has pulled each chunk before the next step."""

    async def delayed_step():
        await asyncio.sleep(0.05)
        async for result in step():
            yield result

    return delayed_step
