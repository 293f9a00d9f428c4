"""The part of one tensor dimension that a rank loads."""

from dataclasses import dataclass

import torch

from kvferry.core.math_utils import ceil_div


@dataclass(frozen=True)
class ShardSpec:
    """The index `ranges` of a dimension of size `full_size`, in the order in which they are concatenated."""

    full_size: int
    ranges: tuple[range, ...]

    @staticmethod
    def from_size(size: "int | ShardSpec") -> "ShardSpec":
        """Return a shard that covers a whole dimension. A `ShardSpec` is returned unchanged."""
        return size if isinstance(size, ShardSpec) else ShardSpec(size, (range(size),))

    @staticmethod
    def for_rank(full_size: int, rank: int, world_size: int) -> "ShardSpec":
        start, stop = full_size * rank // world_size, full_size * (rank + 1) // world_size
        return ShardSpec(full_size, (range(start, stop),))

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))

    def select(self, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        parts = [tensor[(slice(None),) * dim + (slice(s.start, s.stop, s.step),)] for s in self.ranges]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def to_groups(self, group_size: int) -> "ShardSpec | None":
        """Return this shard in units of `group_size` indices, or None if it splits a group."""
        for span in self.ranges:
            ends_dimension = span.stop == self.full_size and span is self.ranges[-1]
            if span.start % group_size or (span.stop % group_size and not ends_dimension) or span.step != 1:
                return None
        spans = (range(span.start // group_size, ceil_div(span.stop, group_size)) for span in self.ranges)
        return ShardSpec(ceil_div(self.full_size, group_size), tuple(spans))
