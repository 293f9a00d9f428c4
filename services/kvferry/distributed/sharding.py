"""How a model's heads, MLP widths and experts are sharded across tensor-parallel ranks.

Everything else, including the residual stream, is replicated. With one rank, every shard is the whole
dimension and nothing here launches a kernel.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch

from kvferry.core.errors import StartupError
from kvferry.core.math_utils import ceil_div
from kvferry.distributed.process_group import ProcessGroup
from kvferry.distributed.shard_spec import ShardSpec
from kvferry_kernels.linear.weights import FP4_GROUP_SIZE, FP8_GROUP_SIZE


@dataclass(frozen=True)
class TensorParallelGroup:
    rank: int = 0
    world_size: int = 1
    expert_parallel: bool = False
    process_group: ProcessGroup | None = None  # None with one rank, or if only the shards are needed.

    def get_num_local_heads(self, num_heads: int, exact: bool = False) -> int:
        """Return this rank's number of heads. Unless `exact` is set, a head may be replicated."""
        if num_heads % self.world_size and (exact or self.world_size % num_heads):
            raise StartupError(
                f"the model's {num_heads} heads cannot be divided among {self.world_size} ranks: "
                "choose another --tensor-parallel-size"
            )
        return max(num_heads // self.world_size, 1)

    def shard_heads(self, num_heads: int, *head_sizes: int) -> ShardSpec:
        """Return this rank's shard of a dimension that has `num_heads` heads for each of `head_sizes`."""
        if self.world_size == 1:
            return ShardSpec.from_size(num_heads * sum(head_sizes))
        first_head = self.rank * num_heads // self.world_size
        end_head = first_head + self.get_num_local_heads(num_heads)
        offsets = accumulate((num_heads * size for size in head_sizes[:-1]), initial=0)
        ranges = (
            range(offset + first_head * size, offset + end_head * size)
            for offset, size in zip(offsets, head_sizes, strict=True)
        )
        return ShardSpec(num_heads * sum(head_sizes), tuple(ranges))

    def shard_dimension(self, width: int) -> ShardSpec:
        """Return this rank's shard of `width`. Sizes may differ, so that no quantization group is split."""
        units = [unit for unit in (FP8_GROUP_SIZE, FP4_GROUP_SIZE, 1) if width >= unit * self.world_size]
        if not units:
            raise StartupError(f"a width of {width} cannot be divided among {self.world_size} ranks")
        (span,) = ShardSpec.for_rank(ceil_div(width, units[0]), self.rank, self.world_size).ranges
        return ShardSpec(width, (range(span.start * units[0], min(span.stop * units[0], width)),))

    def shard_experts(self, num_experts: int, width: int) -> tuple[range, ShardSpec]:
        """Return the ids of this rank's experts, and its shard of their `width`."""
        if not self.expert_parallel:
            return range(num_experts), self.shard_dimension(width)
        if num_experts < self.world_size:
            raise StartupError(
                f"--enable-expert-parallel: {num_experts} experts are too few for {self.world_size} ranks"
            )
        (expert_ids,) = ShardSpec.for_rank(num_experts, self.rank, self.world_size).ranges
        return expert_ids, ShardSpec.from_size(width)

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum the contiguous `tensor` over the ranks, in place."""
        if self.world_size == 1:
            return tensor
        assert self.process_group is not None
        return self.process_group.all_reduce(tensor)

    def all_gather(self, tensor: torch.Tensor, shard: ShardSpec) -> torch.Tensor:
        """Return all columns, given this rank's `shard` of them in `tensor`."""
        if self.world_size == 1:
            return tensor
        assert self.process_group is not None
        return self.process_group.all_gather(tensor, shard)


SINGLE_RANK_GROUP = TensorParallelGroup()
