"""Shards KV blocks across tensor-parallel ranks, and converts between different `tp_size` values.

Every rank of a worker uses the same block ids. The block size and the groups are those of the unsharded
model, so block `i` of a sequence holds the same tokens of the same layers for any `tp_size`.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from kvferry.core.errors import StartupError
from kvferry.core.math_utils import ceil_div
from kvferry.kv_cache.layout import KVCacheLayout, LayerOffset, align_bytes


class StateSplit(NamedTuple):
    """Describes a state as `num_rows` rows of bytes, each divided evenly into `num_parts`."""

    num_rows: int
    num_parts: int


@dataclass(frozen=True, kw_only=True)
class ShardedKVCacheLayout(KVCacheLayout):
    full_layout: KVCacheLayout
    tp_size: int

    @cached_property
    def layer_offsets(self) -> list[LayerOffset]:
        group_bytes: Counter[int] = Counter()
        offsets = []
        for (group, start, end), split in zip(self.full_layout.layer_offsets, self.splits, strict=True):
            size = (end - start) // split.num_parts
            offsets.append(LayerOffset(group, group_bytes[group], group_bytes[group] + size))
            group_bytes[group] += align_bytes(size)
        return offsets

    @cached_property
    def splits(self) -> list[StateSplit]:
        splits = []
        for full_spec, shard_spec in zip(self.full_layout.specs, self.specs, strict=True):
            shard_shape = shard_spec.get_block_format(self)[0]
            full_shape = full_spec.get_block_format(self)[0]
            axis = next((i for i, size in enumerate(shard_shape) if size != full_shape[i]), 0)
            split = StateSplit(prod(shard_shape[:axis]), full_shape[axis] // shard_shape[axis])
            if self.tp_size % split.num_parts or prod(shard_shape) * split.num_parts != prod(full_shape):
                raise StartupError(f"{full_spec} cannot be divided among {self.tp_size} ranks")
            splits.append(split)
        return splits

    @cached_property
    def num_unique_shards(self) -> int:
        """The number of distinct shards of a block. Adjacent ranks hold replicas of one shard."""
        counts = {split.num_parts for split in self.splits}
        return next(n for n in range(1, self.tp_size + 1) if not any(n % count for count in counts))

    @property
    def is_uniform_full_attention(self) -> bool:
        """The features that read KV directly run only on rank 0, so they require `tp_size` 1."""
        return self.tp_size == 1 and self.full_layout.is_uniform_full_attention

    def get_shard_index(self, rank: int) -> int:
        return rank * self.num_unique_shards // self.tp_size

    def get_identity_string(self) -> str:
        return self.full_layout.get_identity_string()


def get_tp_size(layout: KVCacheLayout | None) -> int:
    return layout.tp_size if isinstance(layout, ShardedKVCacheLayout) else 1


def count_unique_shards(layout: KVCacheLayout | None) -> int:
    return layout.num_unique_shards if isinstance(layout, ShardedKVCacheLayout) else 1


def shard_layout(layout: KVCacheLayout, tp_size: int) -> ShardedKVCacheLayout:
    """Return the layout of one of `tp_size` ranks. `layout` may be unsharded, or sharded for any size."""
    full_layout = layout.full_layout if isinstance(layout, ShardedKVCacheLayout) else layout
    specs = [spec.shard(tp_size) for spec in full_layout.specs] if tp_size > 1 else full_layout.specs
    return ShardedKVCacheLayout(
        specs,
        full_layout.dtype,
        full_layout.block_size,
        full_layout.value_bits,
        full_layout=full_layout,
        tp_size=tp_size,
    )


class StridedRegion(NamedTuple):
    """Rows of `width` bytes that begin at byte `start` of a block, viewed from byte `column` of each row."""

    start: int
    width: int
    column: int

    def view(self, blocks: torch.Tensor, num_rows: int, num_columns: int) -> torch.Tensor:
        table = blocks[:, self.start : self.start + num_rows * self.width].view(
            len(blocks), num_rows, self.width
        )
        return table[..., self.column : self.column + num_columns]


class ReshardCopy(NamedTuple):
    """The bytes that a source rank's block and a target rank's block have in common."""

    num_rows: int
    source: StridedRegion
    target: StridedRegion
    num_columns: int

    def copy(self, staged: torch.Tensor, kv_cache_buffer: torch.Tensor, blocks: torch.Tensor) -> None:
        size = self.num_rows, self.num_columns
        self.target.view(kv_cache_buffer, *size).index_copy_(0, blocks, self.source.view(staged, *size))

    def get_adjacent(self, num_rows: int) -> "ReshardCopy":
        source, target = (
            region._replace(start=region.start + self.num_rows * region.width)
            for region in (self.source, self.target)
        )
        return ReshardCopy(num_rows, source, target, self.num_columns)


def plan_reshard_copies(
    source: ShardedKVCacheLayout, target: ShardedKVCacheLayout, rank: int
) -> dict[tuple[int, int], list[ReshardCopy]]:
    """Return the copies that fill a block of target rank `rank`, by source rank and group."""
    plan: dict[tuple[int, int], list[ReshardCopy]] = {}
    for index, (start, end) in enumerate(offset[1:] for offset in target.full_layout.layer_offsets):
        source_split, target_split = source.splits[index], target.splits[index]
        num_rows = max(source_split.num_rows, target_split.num_rows)
        source_width, target_width = (
            (end - start) // num_rows // split.num_parts for split in (source_split, target_split)
        )
        first_column = rank * target_split.num_parts // target.tp_size * target_width
        num_replicas = source.tp_size // source_split.num_parts
        for part in range(first_column // source_width, ceil_div(first_column + target_width, source_width)):
            base = part * source_width
            left, right = max(first_column, base), min(first_column + target_width, base + source_width)
            # Choose the nearest rank that has this part, which distributes the reads over its replicas.
            nearest = min(
                max(rank * source.tp_size // target.tp_size, part * num_replicas),
                (part + 1) * num_replicas - 1,
            )
            reshard_copy = ReshardCopy(
                num_rows,
                StridedRegion(source.layer_offsets[index].start, source_width, left - base),
                StridedRegion(target.layer_offsets[index].start, target_width, left - first_column),
                right - left,
            )
            copies = plan.setdefault((nearest, target.layer_offsets[index].group), [])
            if copies and reshard_copy == copies[-1].get_adjacent(
                num_rows
            ):  # Adjacent identical layers share one copy.
                reshard_copy = copies[-1]._replace(num_rows=copies.pop().num_rows + num_rows)
            copies.append(reshard_copy)
    return plan
