"""Measure worker selection in a large cluster, block hashing, and index updates through Redis.

python -m benchmarks.router
"""

import asyncio
import gc
import random
import statistics
import time
from array import array

from kvferry.core.config import WorkerInfo
from kvferry.core.hashing import HASH_BYTES, compute_block_hashes, split_hashes
from kvferry.core.index_store import IndexPublisher
from kvferry.core.math_utils import ceil_div
from kvferry.core.messages import KVCacheEvents, WorkerStats
from kvferry.router.hash_cache import BlockHashCache
from kvferry.router.index_subscriber import IndexSubscriber
from kvferry.router.placement import WorkerSelector, WorkerState
from kvferry.router.prefix_index import PrefixIndex
from tests.support.redis_server import RedisServer
from tests.support.waiting import wait_until

BLOCK_SIZE = 64
PROMPT_TOKENS = 32_768
rng = random.Random(0)


def generate_hashes(count):
    return split_hashes(rng.randbytes(count * HASH_BYTES))


def make_workers(count, block_size=BLOCK_SIZE):
    """Return `count` workers, eight per node, followed by each node's offload store."""
    model = {"identity": b"", "block_size": block_size, "max_model_len": 1 << 20, "vocab_size": 1}
    workers = []
    for index in range(count + ceil_div(count, 8)):
        role, name = "store" if index >= count else "prefill" if index % 4 == 3 else "decode", str(index)
        store = str(count + index // 8) if index < count else None
        info = WorkerInfo(
            id=name, role=role, epoch=1, pid=0, address=("", 0), device=name, store=store, **model
        )
        workers.append(WorkerState(index, info, is_alive=True))
        workers[-1].update_stats(WorkerStats(running=rng.randrange(64), prefill_tokens_per_s=40_000))
    return workers


def report_latency(name, operation, inputs, clean_up=lambda result: None):
    times = []
    for item in inputs:
        start_s = time.thread_time()
        result = operation(item)
        times.append((time.thread_time() - start_s) * 1e6)
        clean_up(result)
    percentiles = statistics.quantiles(times, n=100)
    print(f"{name}: median {percentiles[49]:.0f} us, p99 {percentiles[98]:.0f} us")


def benchmark_selection(block_size, num_workers=1000):
    """Every worker has one shared 16k-token prefix active, and conversations that continue in its store."""
    workers = make_workers(num_workers, block_size)
    index, num_prefix_blocks = PrefixIndex(len(workers)), PROMPT_TOKENS // block_size // 2
    selector, shared, prompts = WorkerSelector(workers, index, "auto"), generate_hashes(num_prefix_blocks), []
    roles = [[worker for worker in workers if worker.info.role == role] for role in ("decode", "prefill")]
    for worker in workers[:num_workers]:
        index.update_blocks(worker.index, shared, [])
        selector.select_workers([worker], [], shared, PROMPT_TOKENS // 2)
        for _ in range(1024 // num_prefix_blocks):
            suffix = generate_hashes(num_prefix_blocks)
            index.update_blocks(worker.index, suffix[: num_prefix_blocks // 2], [])
            index.update_blocks(int(worker.info.store), suffix[num_prefix_blocks // 2 :], [])
            prompts.append(shared + suffix)

    def clean_up(placement):
        selector.finish_request(placement)
        selector.release_reservations(placement)

    gc.freeze()
    report_latency(
        f"place 32k tokens in blocks of {block_size}, {num_workers} workers, {len(index):,} blocks",
        lambda hashes: selector.select_workers(*roles, hashes, PROMPT_TOKENS),
        (split_hashes(b"".join(rng.choice(prompts))) for _ in range(2000)),
        clean_up,
    )


def benchmark_hashing():
    cache, history = BlockHashCache(BLOCK_SIZE), array("i", range(PROMPT_TOKENS - 200))
    prompts = [history + array("i", [turn] * 200) for turn in range(500)]
    report_latency(
        "hash 32k tokens, all new", lambda tokens: compute_block_hashes(b"", tokens, BLOCK_SIZE), prompts
    )
    report_latency("hash 32k tokens, 200 new", lambda tokens: cache.get_block_hashes(b"", tokens), prompts)


async def benchmark_index_updates(url, num_workers=8, rounds=250, batch=256):
    """The publishers and the subscriber share this process, so its CPU time covers both."""
    workers, index = make_workers(num_workers)[:num_workers], PrefixIndex(num_workers)
    empty = KVCacheEvents(worker_id="", epoch=1, stored=[], removed=[])
    publishers = [IndexPublisher(url, "run", worker.info.id, 1, lambda: empty) for worker in workers]
    tasks = [
        asyncio.create_task(component.run())
        for component in (*publishers, IndexSubscriber(url, "run", index, workers))
    ]
    batches = [generate_hashes(batch) for _ in range(rounds * num_workers)]
    total = len(batches) * batch
    await asyncio.sleep(0.5)
    start_s, cpu = time.perf_counter(), time.process_time()
    for number, stored in enumerate(batches):
        publishers[number % num_workers].publish(
            KVCacheEvents(worker_id="", epoch=1, stored=stored, removed=[])
        )
        if number % num_workers == 0:
            await asyncio.sleep(0.004)
    await wait_until(lambda: len(index) == total)
    wall, cpu = time.perf_counter() - start_s, time.process_time() - cpu
    print(f"block events through Redis: {total / wall:,.0f} a second, {cpu / total * 1e6:.1f} us of CPU each")
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


if __name__ == "__main__":
    benchmark_selection(BLOCK_SIZE, num_workers=2)
    benchmark_selection(BLOCK_SIZE)
    benchmark_selection(16)
    benchmark_hashing()
    with RedisServer() as redis:
        asyncio.run(benchmark_index_updates(redis.url))
