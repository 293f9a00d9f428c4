"""Stores runs in the worker's block pool: KV rotated to position 0, in unreferenced cached blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch

from kvferry.core.math_utils import ceil_div
from kvferry.core.segments import get_run_block_hashes
from kvferry.device.runtime import copy_to_device
from kvferry.engine.engine import Engine
from kvferry.worker.long_context.staging_cache import IntArray
from kvferry.worker.segments.compatibility import get_rope_table
from kvferry_kernels.kv_ops.blend import blend_and_rotate_kv
from kvferry_kernels.kv_ops.fingerprints import write_fingerprints


class SegmentRunCache:
    def __init__(self, engine: Engine) -> None:
        self._runner = runner = engine.model_runner
        self.pool = engine.scheduler.block_pool
        self.block_size = runner.layout.block_size
        self.device = runner.device
        self._scheduler = engine.scheduler

    @cached_property
    def cache(self) -> torch.Tensor:
        """The KV cache as [block, layer, key or value, head, token, channel]."""
        layers = self._runner.kv_caches
        blocks, *shape = layers[0].shape
        return self._runner.kv_cache_buffer.view(layers[0].dtype).view(blocks, len(layers), *shape)

    @cached_property
    def _inv_freq(self) -> torch.Tensor:
        """The RoPE frequencies in radians per position, derived from the model's table."""
        table = get_rope_table(self._runner)
        assert table is not None
        cos, sin = table[1].double().chunk(2)
        return torch.atan2(sin, cos).float()

    def get_num_blocks(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.block_size)

    def get_block_hashes(self, run: bytes, num_tokens: int) -> list[bytes]:
        return get_run_block_hashes(run, self.get_num_blocks(num_tokens))

    def get_cached_blocks(self, block_hashes: list[bytes]) -> list[int] | None:
        """Return a run's blocks if all are cached. Unless they are pinned, an allocation may evict them."""
        blocks = self.pool.get_cached_blocks(block_hashes)
        return blocks if len(blocks) == len(block_hashes) else None

    def get_slots(self, blocks: Sequence[int], start: int, end: int) -> IntArray:
        block_size = self.block_size
        first_slots = np.array(blocks[start // block_size : self.get_num_blocks(end)], np.int64) * block_size
        slots: IntArray = np.add.outer(first_slots, np.arange(block_size)).ravel()[start % block_size :][
            : end - start
        ]
        return slots

    @contextmanager
    def pin_blocks(self, blocks: list[int]) -> Iterator[None]:
        self.pool.acquire(blocks)
        try:
            yield
        finally:
            self.pool.release(reversed(blocks))

    def store_run(self, run: bytes, table: Sequence[int], start: int, end: int) -> list[int] | None:
        """Cache tokens [start, end) of `table` as a run, unless admitted sequences need the blocks."""
        block_hashes = self.get_block_hashes(run, end - start)
        if len(block_hashes) > self.pool.num_available_blocks - self._scheduler.num_reserved_blocks:
            return None
        self.discard(block_hashes)
        blocks = self.pool.allocate(len(block_hashes))
        self.blend(
            self.get_slots(blocks, 0, end - start), self.get_slots(table, start, end), -np.arange(start, end)
        )
        for block, block_hash in zip(blocks, block_hashes, strict=True):
            self.pool.cache_block(block, block_hash)
        self.pool.release(reversed(blocks))
        return blocks

    def discard(self, block_hashes: list[bytes]) -> None:
        for block_hash in block_hashes:
            self.pool.evict(block_hash)

    def blend(self, targets: IntArray, bases: IntArray, shifts: IntArray, *offsets: torch.Tensor) -> None:
        """Copy the slots `bases` to `targets`, rotated by `shifts`. `offsets` are (source slots, weights)."""
        mappings = copy_to_device(np.stack([targets, bases, shifts], 1, dtype=np.int32), self.device)
        sources, weights = offsets or (mappings.new_empty(0, 0), self._inv_freq.new_empty(0, 0))
        blend_and_rotate_kv(self.cache, mappings, self._inv_freq, sources, weights)

    def convert_to_anchor(self, blocks: list[int], segment: IntArray, gap: IntArray) -> None:
        """Subtract the bases at the slots `segment` and `gap` from the run in `blocks`."""
        bases = copy_to_device(np.concatenate([segment, gap], dtype=np.int32)[:, None], self.device)
        slots = self.get_slots(blocks, 0, len(bases))
        self.blend(slots, slots, np.zeros_like(slots), bases, torch.full_like(bases, -1, dtype=torch.float32))
        write_fingerprints(
            self.cache, copy_to_device(np.array(blocks), self.device), bases[: len(segment), 0]
        )
