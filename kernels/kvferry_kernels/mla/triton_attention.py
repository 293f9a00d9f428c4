"""The GPU back end of latent attention, over all keys of a token or over those that the indexer selected.

A tile's rows are the heads of one token. Its keys are split until the work items occupy the GPU. The layout
has the header, merge and page sections of `tiling`. A work item is (token, first key, end key, page offset,
partial index); the partial index is -1 if the token is not split.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from kvferry_kernels.attention import tiling
from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.attention.triton_merge import merge_attention_states
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.mla.triton_cache import (
    apply_interleaved_rope,
    get_row_pointer,
    load_rows,
    padded_arange,
    store_rows,
)
from kvferry_kernels.triton_utils import ragged
from kvferry_kernels.triton_utils.launch import get_num_sms, get_pdl_kwargs, is_hopper, pdl_launch_and_wait

_SMALL_BATCH_TOKENS = 8  # Up to this, smaller tiles use more SMs. Graph padding never crosses it.
_SPLIT_ALIGNMENT = 64  # keys


class MlaTileConfig(NamedTuple):
    heads: int
    keys: int
    num_warps: int
    num_stages: int
    programs_per_sm: int


def choose_tile_config(num_tokens: int, heads: int, dtype: torch.dtype) -> MlaTileConfig:
    if dtype == torch.float32:
        return MlaTileConfig(16, 16, 8, 1, 2)
    if num_tokens <= _SMALL_BATCH_TOKENS or heads <= 32 or not is_hopper():
        return MlaTileConfig(16, 32, 4, 5, 2)
    return MlaTileConfig(64, 64, 8, 3, 1)


class TritonMlaMetadata(NamedTuple):
    backend: "TritonMlaBackend"
    buffers: tiling.AttentionWorkspace
    topk_slots: torch.Tensor | None


class TritonMlaBackend:
    def __init__(
        self, cache: torch.Tensor, heads: int, rank: int, topk_slots: torch.Tensor | None, dtype: torch.dtype
    ) -> None:
        self._heads, self._dtype, max_partials = heads, dtype, 2 * get_num_sms()
        buffers = tiling.AttentionWorkspace(
            cache.new_zeros(ragged.LAYOUT_BUFFER_INTS, dtype=torch.int32),
            cache.new_empty(max_partials, heads, rank, dtype=dtype),
            cache.new_empty(max_partials, heads, dtype=torch.float32),
        )
        self._metadata = TritonMlaMetadata(self, buffers, topk_slots)

    def get_capture_metadata(self, num_tokens: int) -> list[TritonMlaMetadata]:
        return [self._metadata]

    def build(self, spans: Sequence[QuerySpan]) -> TritonMlaMetadata:
        _, buffers, topk_slots = self._metadata
        span, _, keys = ragged.expand_spans(spans)
        if topk_slots is None:
            pages, first_page = ragged.concat_block_tables(spans)
        else:
            pages, first_page = keys[:0], np.zeros(len(spans), np.int64)
            keys = keys.clip(max=topk_slots.shape[1])
        target_work_items = _count_concurrent_work_items(
            choose_tile_config(len(keys), self._heads, self._dtype), self._heads
        )
        token, begin, end = ragged.split_lengths(
            keys, keys * target_work_items // keys.sum(), _SPLIT_ALIGNMENT
        )
        counts = np.bincount(token)
        partial = np.where(counts[token] > 1, (counts[token] > 1).cumsum() - 1, -1)
        split = np.flatnonzero(counts > 1)
        header = np.zeros(tiling.HEADER_INTS, np.int64)
        header[[tiling.WIDE_QUEUE + 1, tiling.NUM_MERGES]] = len(token), len(split)
        sections = {
            tiling.WIDE_QUEUE: np.stack([token, begin, end, first_page[span[token]], partial], 1),
            tiling.MERGES_OFFSET: np.stack([split, ragged.exclusive_cumsum(counts[split]), counts[split]], 1),
            tiling.PAGES_OFFSET: pages,
        }
        layout = ragged.upload_layout(buffers.layout, header, sections)
        return (
            self._metadata
            if layout is buffers.layout
            else TritonMlaMetadata(self, buffers._replace(layout=layout), topk_slots)
        )

    def attend_latents(
        self,
        q_absorbed: torch.Tensor,
        q_rotary: torch.Tensor,
        cos_sin: torch.Tensor,
        positions: torch.Tensor,
        layer: LayerCache[TritonMlaMetadata],
        scale: float,
    ) -> None:
        (num_tokens, heads, rank), (_, buffers, topk_slots), cache = (
            q_absorbed.shape,
            layer.metadata,
            layer.cache,
        )
        tile = choose_tile_config(num_tokens, heads, q_absorbed.dtype)
        max_work_items = num_tokens + _count_concurrent_work_items(tile, heads)
        mla_attention_kernel[(max_work_items * triton.cdiv(heads, tile.heads),)](
            q_absorbed, q_rotary, cos_sin, positions, cache, topk_slots, *buffers, scale / math.log(2),
            q_rotary.stride(1), cache.stride(0), cache.shape[1], heads, rank, q_rotary.shape[2],
            0 if topk_slots is None else topk_slots.shape[1], tile.heads, tile.keys, num_warps=tile.num_warps,
            num_stages=tile.num_stages, **get_pdl_kwargs(),
        )  # fmt: skip
        merge_attention_states(buffers, q_absorbed)


def _count_concurrent_work_items(tile: MlaTileConfig, heads: int) -> int:
    return tile.programs_per_sm * get_num_sms() // math.ceil(heads / tile.heads)


@triton.jit
def mla_attention_kernel(
    q_absorbed_ptr: tl.tensor,
    q_rotary_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    topk_slots_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    scale: tl.tensor,
    ROTARY_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    index = tl.program_id(0) // TILES
    count = tl.load(layout_ptr + tiling.WIDE_QUEUE + 1)
    if index >= count:
        if tl.program_id(0) == 0:  # The next kernel assumes that this one waited for all earlier ones.
            pdl_launch_and_wait(USE_PDL)
        return
    work_item = layout_ptr + tl.load(layout_ptr + tiling.WIDE_QUEUE) + 5 * index
    token, begin, end, partial = (
        tl.load(work_item),
        tl.load(work_item + 1),
        tl.load(work_item + 2),
        tl.load(work_item + 4),
    )
    pages = layout_ptr + tl.load(layout_ptr + tiling.PAGES_OFFSET) + tl.load(work_item + 3)
    heads = tl.program_id(0) % TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    rows = token.to(tl.int64) * HEADS + tl.minimum(heads, HEADS - 1)
    pdl_launch_and_wait(USE_PDL)
    q = load_rows(q_absorbed_ptr + rows * RANK, RANK)
    angles = cos_sin_ptr + tl.load(positions_ptr + token) * ROTARY
    q_rotary = apply_interleaved_rope(
        load_rows(q_rotary_ptr + rows * ROTARY_STRIDE, ROTARY), angles, ROTARY
    ).to(q.dtype)

    acc = tl.zeros((TILE_HEADS, padded_arange(RANK).shape[1]), tl.float32)
    row_max = tl.full((TILE_HEADS,), -1e30, tl.float32)
    row_sum = tl.zeros((TILE_HEADS,), tl.float32)
    for start in range(begin, end, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        # Past `end`, reload the last key, because uninitialized memory may contain NaN.
        key_indices = tl.minimum(keys, end - 1).to(tl.uint32)
        if TOP_K > 0:
            key_indices = tl.load(topk_slots_ptr + token * TOP_K + key_indices).to(tl.uint32)
            blocks = key_indices // BLOCK_SIZE
        else:
            blocks = tl.load(pages + key_indices // BLOCK_SIZE)
        key_ptrs = get_row_pointer(cache_ptr, blocks, key_indices % BLOCK_SIZE, BLOCK_STRIDE, RANK + ROTARY)[
            :, None
        ]
        latents = load_rows(key_ptrs, RANK).to(q.dtype)
        scores = (
            tl.dot(q_rotary, load_rows(key_ptrs + RANK, ROTARY).to(q.dtype).T, input_precision="ieee") * scale
        )
        scores += tl.dot(q, latents.T, input_precision="ieee") * scale
        # If one dot feeds another, Triton partitions only rows among the warps, and a second warp group
        # would repeat the first one's work. This branch hides the dependency.
        if start + TILE_KEYS > end:
            scores = tl.where(keys[None, :] < end, scores, float("-inf"))
        new_row_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_row_max[:, None]), tl.exp2(row_max - new_row_max)
        acc = tl.dot(weights.to(q.dtype), latents, acc * decay[:, None], input_precision="ieee")
        row_max, row_sum = new_row_max, row_sum * decay + tl.sum(weights, 1)

    result = acc * (1 / row_sum)[:, None]
    if partial < 0:  # No other program reads these queries.
        store_rows(q_absorbed_ptr + rows * RANK, result, heads < HEADS, RANK)
    else:
        store_rows(partials_ptr + (partial * HEADS + heads) * RANK, result, heads < HEADS, RANK)
        tl.store(lse_ptr + partial * HEADS + heads, (row_max + tl.log2(row_sum))[:, None], heads < HEADS)
