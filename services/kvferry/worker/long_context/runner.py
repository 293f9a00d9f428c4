"""The forward pass of one sequence whose full blocks are in the offload tiers.

The newest tokens are written to a few device blocks, the tail. Each layer attends to the tail, then to its
slices in the staging cache, and then to the other slices as they are loaded. The engine's steps run whenever
this pass awaits.
"""

import asyncio
from typing import Protocol

import numpy as np
import torch

from kvferry.core.math_utils import ceil_div
from kvferry.device.runtime import DeviceEvent, copy_to_device
from kvferry.executor.model_runner import ModelRunner
from kvferry.models.interfaces import ModelOutput, SupportsExternalAttention
from kvferry.scheduler.output import ScheduledRequest
from kvferry.worker.long_context.staging_cache import IntArray, StagingCache
from kvferry_kernels.attention.incremental import IncrementalAttention
from kvferry_kernels.batch import ForwardBatch, LayerCache
from kvferry_kernels.kv_ops.checksum import compute_block_checksums

_TAIL_DIVISOR = 4  # The tail uses at most 1/4 of the blocks.
_FETCH_DIVISOR = 8  # One load fills at most 1/8 of the staging cache.
_STEPS_PER_PASS = 4  # One attention call reads at most as many keys as this many steps write.


class KVSliceSource(Protocol):
    """Slice `block_index * num_layers + layer_index` is that layer's part of that block of the sequence."""

    def __len__(self) -> int:
        """Return the number of blocks."""

    async def load_slices(self, slices: IntArray, slots: IntArray) -> None: ...

    def verify_checksums(self, checksums: IntArray) -> None:
        """Raise an exception unless `checksums` match the stored checksums of the blocks."""


class OffloadedAttentionRunner:
    """Runs a sequence of up to `max_blocks` blocks in the device blocks `blocks`, at least two."""

    def __init__(
        self, runner: ModelRunner, source: KVSliceSource, blocks: list[int], max_blocks: int, step_tokens: int
    ) -> None:
        self._runner = runner
        self._source = source
        self._block_size, self._num_layers = runner.layout.block_size, len(runner.kv_caches)
        self._step_tokens = step_tokens
        step_blocks = ceil_div(step_tokens, self._block_size)
        self.tail_blocks = blocks[: max(min(step_blocks + 1, len(blocks) // _TAIL_DIVISOR), 1)]
        staging_slots = np.add.outer(
            np.array(blocks[len(self.tail_blocks) :]) * self._num_layers, np.arange(self._num_layers)
        )
        self._staging_cache = StagingCache(staging_slots.ravel(), max_blocks * self._num_layers)
        self._pass_size = _STEPS_PER_PASS * step_blocks
        self._fetch_size = max(min(staging_slots.size // _FETCH_DIVISOR, self._pass_size), 1)
        self._slice_bytes = runner.kv_cache_buffer.view(len(runner.kv_cache_buffer) * self._num_layers, -1)
        self._cache = self._slice_bytes.view(runner.layout.dtype).unflatten(1, runner.kv_caches[0].shape[1:])
        self._checksums = np.zeros(
            (max_blocks, self._num_layers), np.int64
        )  # Of each slice, at its last load.
        self._pending_load: tuple[IntArray, torch.Tensor, torch.Tensor] | None = None

    def get_max_step_end(self, start: int) -> int:
        """Return the maximum end position of a step that starts at token `start`."""
        return min(start + self._step_tokens, (len(self._source) + len(self.tail_blocks)) * self._block_size)

    def recycle_tail_blocks(self, count: int) -> None:
        """Reuse the first `count` tail blocks, whose content has been appended to the source."""
        self.tail_blocks = self.tail_blocks[count:] + self.tail_blocks[:count]

    async def execute_model(self, chunk: ScheduledRequest) -> ModelOutput:
        """Run the forward pass of `chunk`. Return only after all KV that it read has been verified."""
        runner, model, block_size = self._runner, self._runner.model, self._block_size
        assert isinstance(model, SupportsExternalAttention)
        start = chunk.start - len(self._source) * block_size
        tokens = [*chunk.token_ids, *chunk.draft_token_ids]
        offsets = np.arange(start, start + len(tokens))
        token_ids, positions, slots = (
            copy_to_device(np.array(values, np.int32), runner.device)
            for values in (
                tokens,
                offsets + len(self._source) * block_size,
                np.array(self.tail_blocks)[offsets // block_size] * block_size + offsets % block_size,
            )
        )
        batch = ForwardBatch(positions, [LayerCache(cache, slots, None) for cache in runner.kv_caches])
        tail_blocks = self.tail_blocks[: offsets[-1] // block_size + 1]

        async def compute_attention(layer_index: int, query: torch.Tensor, scale: float) -> torch.Tensor:
            attention = IncrementalAttention(query, scale, runner.metadata_builders[0])
            attention.attend_blocks(runner.kv_caches[layer_index], tail_blocks, start)
            await self._attend_offloaded_blocks(attention, layer_index)
            return attention.get_output()

        output = await model.forward_with_external_attention(
            model.embed_tokens(token_ids), batch, compute_attention
        )
        await self._finish_pending_load()
        self._source.verify_checksums(self._checksums[: len(self._source)].sum(1))
        return output

    async def _attend_offloaded_blocks(self, attention: IncrementalAttention, layer: int) -> None:
        cached_slots, missing_slices = self._staging_cache.lookup(
            np.arange(len(self._source)) * self._num_layers + layer
        )
        for offset in range(0, len(cached_slots), self._pass_size):
            attention.attend_blocks(self._cache, cached_slots[offset : offset + self._pass_size].tolist())
            await asyncio.sleep(0)
        for offset in range(0, len(missing_slices), self._fetch_size):
            slices = missing_slices[offset : offset + self._fetch_size]
            await self._finish_pending_load()
            staging_slots = self._staging_cache.allocate_slots(slices)
            await self._source.load_slices(slices, staging_slots)
            attention.attend_blocks(self._cache, staging_slots.tolist())
            index = copy_to_device(staging_slots.astype(np.int32), self._runner.device)
            checksums = compute_block_checksums(self._slice_bytes, index, layer * self._slice_bytes.shape[1])
            self._pending_load = slices, checksums, attention.score_blocks(self._cache, index)
        await asyncio.sleep(0)

    async def _finish_pending_load(self) -> None:
        """Wait for all queued device work, then record the checksums and scores of the last load."""
        slices, *tensors = self._pending_load or (None,)
        results = await DeviceEvent(self._runner.device, *tensors).wait()
        if slices is not None:
            self._checksums.flat[slices] = results[0]
            self._staging_cache.set_scores(slices, results[1])
        self._pending_load = None
