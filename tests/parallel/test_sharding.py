"""Sharding of weights and of KV cache blocks, without a process group."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

from kvferry.core.config import ModelConfig
from kvferry.core.errors import StartupError
from kvferry.device.runtime import get_local_device
from kvferry.distributed.sharding import TensorParallelGroup
from kvferry.kv_cache.block_table import FULL_RETENTION, KVRetention
from kvferry.kv_cache.layout import FullAttentionSpec, KVCacheLayout
from kvferry.kv_cache.sharding import plan_reshard_copies, shard_layout
from kvferry.models.spec import load_model_spec
from tests.chaos.model import save_plain_model


@dataclass(frozen=True)
class FakeCacheSpec:
    """An [outer, head, channel] cache. With fewer heads than ranks, a head is replicated."""

    outer: int
    heads: int
    channels: int
    retention: KVRetention

    def get_block_format(self, layout):
        return (self.outer, self.heads, self.channels), torch.int16

    def shard(self, ranks):
        return replace(self, heads=max(self.heads // ranks, 1))


@pytest.mark.parametrize("seed", range(40))
def test_resharding_gives_each_rank_its_own_heads(seed):
    rng, device = random.Random(seed), get_local_device()
    sizes, heads = rng.choice([((1, 2, 4, 8), (1, 2, 4, 16)), ((1, 2, 3, 6), (1, 6, 12))])
    specs = [
        FakeCacheSpec(
            rng.randint(1, 3),
            rng.choice(heads),
            rng.choice([3, 8]),
            rng.choice([FULL_RETENTION, KVRetention(8)]),
        )
        for _ in range(3)
    ]
    unsharded = KVCacheLayout(rng.choices(specs, k=6), torch.int16, 4)
    generator = torch.Generator().manual_seed(seed)
    states = [
        torch.randint(1, 999, (2, *s.get_block_format(unsharded)[0]), generator=generator)
        for s in unsharded.specs
    ]

    def make_blocks(layout, rank, group):
        buffer = torch.zeros(2, layout.block_bytes, dtype=torch.uint8, device=device)
        for view, offset, state in zip(
            layout.get_layer_views(buffer), layout.layer_offsets, states, strict=True
        ):
            if offset.group == group:
                view.copy_(state.narrow(2, rank * state.shape[2] // layout.tp_size, view.shape[2]))
        return buffer

    source, target = (shard_layout(unsharded, ranks) for ranks in rng.sample(sizes, 2))
    assert source.groups == target.groups == unsharded.groups
    for rank in range(target.tp_size):
        buffers = torch.zeros(len(unsharded.groups), 2, target.block_bytes, dtype=torch.uint8, device=device)
        for (source_rank, group), copies in plan_reshard_copies(source, target, rank).items():
            for block_copy in copies:
                block_copy.copy(
                    make_blocks(source, source_rank, group),
                    buffers[group],
                    torch.tensor([1, 0], device=device),
                )
        assert all(
            buffer.flip(0).equal(make_blocks(target, rank, group)) for group, buffer in enumerate(buffers)
        )


def test_layers_with_equal_specs_share_one_copy():
    unsharded = KVCacheLayout([FullAttentionSpec(32, 8, 128)] * 36, torch.bfloat16, 64)
    plan = plan_reshard_copies(shard_layout(unsharded, 8), shard_layout(unsharded, 2), 1)
    assert {key: len(copies) for key, copies in plan.items()} == {(rank, 0): 1 for rank in range(4, 8)}


@pytest.mark.parametrize("width, tp_size, unit", [(768, 4, 128), (151936, 8, 128), (320, 3, 16), (7, 2, 1)])
def test_shards_are_aligned_to_scale_groups(width, tp_size, unit):
    spans = [TensorParallelGroup(rank, tp_size).shard_dimension(width).ranges[0] for rank in range(tp_size)]
    assert [index for span in spans for index in span] == list(range(width))
    assert all(span and span.start % unit == 0 for span in spans)


def test_indivisible_sizes_are_rejected(tmp_path):
    with pytest.raises(StartupError, match="4 heads cannot be divided among 8 ranks"):
        load_model_spec(ModelConfig(path=str(save_plain_model(tmp_path)), ranks=8), torch.device("cpu"))
    with pytest.raises(StartupError, match="2 heads cannot be divided among 3 ranks"):
        TensorParallelGroup(0, 3).shard_heads(2, 64)
    with pytest.raises(StartupError, match="3 experts are too few for 4 ranks"):
        TensorParallelGroup(0, 4, expert_parallel=True).shard_experts(3, 64)
