"""The tensor-parallel tests that need only one GPU. Without a GPU, they run on the CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvferry.device.runtime import DeviceEvent, get_local_device
from kvferry.distributed.process_group import ProcessGroup, RendezvousStore
from kvferry.kv_cache.layout import FullAttentionSpec, KVCacheLayout
from kvferry.kv_cache.sharding import shard_layout
from kvferry.kv_transfer.nixl_agent import NixlAgent
from kvferry.kv_transfer.rank_worker import ChecksumJob, PullJob, RankTransferWorker, RemoteShard
from tests.support.family_registry import FAMILIES
from tests.support.standalone_model import StandaloneModel

DEVICE, HOST = get_local_device(), "127.0.0.1"
TOKENS = [3 + 7 * index % 300 for index in range(70)]


class ThreadProcessGroup(ProcessGroup):
    """A group of ranks that are threads. They run one at a time, holding `lock`, on one stream."""

    def __init__(self, rank, lock, barrier, tensors):
        self.rank, self.lock, self._barrier, self._tensors = rank, lock, barrier, tensors

    def all_reduce(self, tensor):
        self._tensors[self.rank] = tensor.clone()
        self.lock.release()
        self._barrier.wait()
        total = sum(self._tensors)
        self._barrier.wait()
        self.lock.acquire()
        return tensor.copy_(total)


@pytest.mark.parametrize("family", FAMILIES if DEVICE.type == "cuda" else ["qwen3_moe", "qwen3_next"])
def test_kernels_accept_sharded_shapes(tmp_path, family):
    FAMILIES[family](tmp_path, family)
    settings = {"dtype": "float32", "expert_parallel": family.startswith("qwen3_")}
    unsharded = StandaloneModel(tmp_path, DEVICE, **settings)
    lock, barrier, tensors = threading.Lock(), threading.Barrier(2, timeout=600), [None, None]
    groups = [ThreadProcessGroup(rank, lock, barrier, tensors) for rank in range(2)]
    models = [
        StandaloneModel(tmp_path, DEVICE, process_group=group, rank=group.rank, ranks=2, **settings)
        for group in groups
    ]
    assert {model.digest for model in models} == {unsharded.digest}

    def compute_logits(model):
        with lock:
            return model.compute_logits(TOKENS)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(compute_logits, models))
    for logits in results:
        torch.testing.assert_close(logits, unsharded.compute_logits(TOKENS), atol=2e-3, rtol=0)


def test_blocks_are_resharded_through_staging():
    full_layout = KVCacheLayout([FullAttentionSpec(8, 4, 64)] * 3, torch.bfloat16, 16)
    source_layout, target_layout = shard_layout(full_layout, 4), shard_layout(full_layout, 2)
    sources = torch.randint(256, (4, 16, source_layout.block_bytes), dtype=torch.uint8, device=DEVICE)
    agents, blocks, targets = (
        [NixlAgent(buffer, HOST) for buffer in sources],
        [9, 2, 3, 4, 15, 0],
        [5, 6, 1, 7, 8, 3],
    )
    checksums = [
        RankTransferWorker(a, HOST, source_layout, r).submit(ChecksumJob(blocks), None).result().checksums
        for r, a in enumerate(sources)
    ]
    job = PullJob(
        [RemoteShard(agent.export_region(), each) for agent, each in zip(agents, checksums, strict=True)],
        blocks,
        targets,
        [0] * 6,
    )
    buffer = sources.new_zeros(16, target_layout.block_bytes)  # It is so small that staging takes two rounds.
    result = RankTransferWorker(buffer, HOST, target_layout, 1).submit(job, DeviceEvent(DEVICE)).result()
    assert (
        result.stats.succeeded
        and result.checksums_match
        and result.num_bytes == len(blocks) * target_layout.block_bytes
    )
    for view, *parts in zip(
        target_layout.get_layer_views(buffer), *map(source_layout.get_layer_views, sources[2:]), strict=True
    ):
        assert view[targets].view(torch.int16).equal(torch.cat(parts, 2)[blocks].view(torch.int16))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="NCCL needs a GPU")
def test_nccl_starts_from_the_rendezvous_store_and_is_captured_in_a_graph():
    x = torch.ones(8, device=DEVICE)
    group = ProcessGroup(0, 1, RendezvousStore(lambda entry: None), DEVICE, HOST)
    try:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
            group.all_reduce(x.mul_(2))
        graph.replay()
        assert x.tolist() == [2.0] * 8
        del graph
    finally:
        torch.distributed.destroy_process_group()
