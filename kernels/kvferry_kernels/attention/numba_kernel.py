"""The Numba attention kernel. It reads pages in place, with one query row per SIMD lane."""

from typing import Any

import numpy as np
import torch
from numba import prange

from kvferry_kernels.numba_utils import DTYPE_TAGS, launch, simd
from kvferry_kernels.numba_utils.launch import ThreadScratch, jit_kernel, jit_parallel_kernel
from kvferry_kernels.numba_utils.simd import FULL_TILE, LANES, NARROW, TILE_ROWS, WIDE

MAX_WORK_ITEM_ROWS = len(WIDE) * LANES
_TILE_KEYS = 64
_MASKED_SCORE = -1e30
_LOG2_E = 1.4426950408889634
_F32 = np.float32(0)


def paged_attention(
    q: torch.Tensor, cache: torch.Tensor, tables: tuple[Any, ...], scale: float
) -> torch.Tensor:
    """Run the kernel. `tables` is a `numba_backend.WorkTables`."""
    q = q.contiguous()
    num_tokens, heads, dim = q.shape
    out = q.new_empty(num_tokens, heads * dim)
    strides_and_sizes = *cache.stride()[:3], cache.shape[3], heads, dim
    addresses = q.data_ptr(), cache.data_ptr(), out.data_ptr()
    thread_scratch = launch.prepare_threads(
        4 * ((2 * dim + _TILE_KEYS + 4) * MAX_WORK_ITEM_ROWS + _TILE_KEYS * dim)
    )
    _paged_attention_kernel(
        *tables, addresses, strides_and_sizes, scale * _LOG2_E, thread_scratch, DTYPE_TAGS[q.dtype]
    )
    return out


@jit_parallel_kernel
def _paged_attention_kernel(
    work_items: Any,
    blocks: Any,
    partials: Any,
    partials_by_token: Any,
    token_offsets: Any,
    partial_outputs: Any,
    addresses: Any,
    strides_and_sizes: Any,
    scale: float,
    thread_scratch: ThreadScratch,
    dtype_tag: Any,
) -> None:
    q, cache, out = addresses
    num_threads, scratch, stride = thread_scratch
    block_stride, value_stride, head_stride, block_size, heads, dim = strides_and_sizes
    for thread in prange(num_threads):
        strides = block_stride, value_stride, head_stride, block_size, heads, dim
        _run_work_items(
            np.int64(thread),
            num_threads,
            work_items,
            blocks,
            partials,
            partial_outputs,
            q,
            cache,
            strides,
            scale,
            scratch + np.int64(thread) * stride,
            dtype_tag,
        )
    for thread in prange(num_threads):
        _merge_partials(
            np.int64(thread),
            num_threads,
            partials_by_token,
            token_offsets,
            partial_outputs,
            out,
            heads,
            dtype_tag,
        )


@jit_kernel
def _run_work_items(
    thread: int,
    num_threads: int,
    work_items: Any,
    blocks: Any,
    partials: Any,
    partial_outputs: Any,
    q: int,
    cache: int,
    strides_and_sizes: Any,
    scale: float,
    scratch: int,
    dtype_tag: Any,
) -> None:
    for job in range(thread, len(partial_outputs) * len(work_items), num_threads):
        head, work_item = job // len(work_items), work_items[job % len(work_items)]
        if work_item[4] > LANES:
            _run_work_item(
                work_item,
                head,
                blocks,
                partials,
                partial_outputs,
                q,
                cache,
                strides_and_sizes,
                scale,
                scratch,
                dtype_tag,
                WIDE,
            )
        else:
            _run_work_item(
                work_item,
                head,
                blocks,
                partials,
                partial_outputs,
                q,
                cache,
                strides_and_sizes,
                scale,
                scratch,
                dtype_tag,
                NARROW,
            )


@jit_kernel
def _run_work_item(
    work_item: Any,
    head: int,
    blocks: Any,
    partials: Any,
    partial_outputs: Any,
    q: int,
    cache: int,
    strides_and_sizes: Any,
    scale: float,
    scratch: int,
    dtype_tag: Any,
    width: Any,
) -> None:
    table_offset, begin, end, first_row, num_rows = work_item
    block_stride, value_stride, head_stride, block_size, heads, dim = strides_and_sizes
    itemsize, lanes, group = simd.itemsize(dtype_tag), LANES * len(width), heads // len(partial_outputs)
    vector_bytes, per_word, token_bytes = 4 * lanes, 4 // itemsize, dim * itemsize
    queries = scratch  # Each scratch array is [..., lane].
    outputs = queries + dim * vector_bytes
    scores = outputs + dim * vector_bytes
    limits = scores + _TILE_KEYS * vector_bytes
    values = limits + 4 * vector_bytes  # [key word, channel]

    latest_start, earliest_end = 0, end  # Keys in this range need no mask.
    for lane in range(lanes):
        row = first_row + min(lane, num_rows - 1)
        token, start, stop = partials[row // group]
        query = q + (token * heads + head * group + row % group) * token_bytes
        for word in range(dim // per_word):
            simd.store_scalar(queries, word * lanes + lane, _F32, simd.load_scalar(query, word, _F32))
        simd.store_scalar(limits, lane, _F32, start - begin)
        simd.store_scalar(limits + vector_bytes, lane, _F32, min(stop, end) - begin)
        latest_start, earliest_end = max(latest_start, start), min(earliest_end, stop)
    zero, masked, factor = simd.splat(0, width), simd.splat(_MASKED_SCORE, width), simd.splat(scale, width)
    zero_tile, row_max, row_sum = simd.zero_tile(FULL_TILE, width), masked, zero
    for channel in range(dim):
        simd.store(outputs + channel * vector_bytes, zero)

    def get_key_address(key: int) -> Any:
        page = blocks[table_offset + key // block_size] * block_stride + head * head_stride
        return cache + page * itemsize + key % block_size * token_bytes

    for first in range(begin, end, _TILE_KEYS):  # an online softmax over tiles of keys
        count, new_row_max = min(_TILE_KEYS, end - first), row_max
        for key in range(first, first + count, TILE_ROWS):
            keys, tile = get_key_address(key), zero_tile
            prefetch_address = get_key_address(min(key + 2 * TILE_ROWS, (end - 1) // TILE_ROWS * TILE_ROWS))
            for word in range(dim // per_word):
                simd.prefetch(
                    prefetch_address + word // 2 * 8 * TILE_ROWS + word % 2 * value_stride * itemsize
                )
                tile = simd.mac_rows(
                    tile,
                    keys + 4 * word,
                    token_bytes,
                    simd.load(queries + word * vector_bytes, width),
                    dtype_tag,
                )
            for i in range(TILE_ROWS):
                score = tile[i] * factor
                if key < latest_start or key + TILE_ROWS > earliest_end:
                    key_index = simd.splat(key + i - begin, width)
                    score = simd.where_less(key_index, simd.load(limits + vector_bytes, width), score, masked)
                    score = simd.where_less(key_index, simd.load(limits, width), masked, score)
                simd.store(scores + (key - first + i) * vector_bytes, score)
                new_row_max = simd.where_less(score, new_row_max, new_row_max, score)
            _pack_values(
                values + (key - first) * token_bytes,
                keys + value_stride * itemsize,
                end - key,
                dim,
                dtype_tag,
            )

        decay, row_max, words = (
            simd.exp2(row_max - new_row_max),
            new_row_max,
            (count + per_word - 1) // per_word,
        )
        row_sum = row_sum * decay
        for word in range(words):
            weights = simd.exp2(simd.load(scores + per_word * word * vector_bytes, width) - row_max)
            row_sum = row_sum + weights
            if per_word == 2:
                odd_weights = simd.exp2(simd.load(scores + (2 * word + 1) * vector_bytes, width) - row_max)
                row_sum, weights = row_sum + odd_weights, simd.pack_bf16(weights, odd_weights)
            simd.store(scores + word * vector_bytes, weights)
        for channel in range(0, dim, TILE_ROWS):
            tile = zero_tile
            for word in range(words):
                tile = simd.mac_rows(
                    tile,
                    values + 4 * (word * dim + channel),
                    4,
                    simd.load(scores + word * vector_bytes, width),
                    dtype_tag,
                )
            for i in range(TILE_ROWS):
                output_address = outputs + (channel + i) * vector_bytes
                simd.store(output_address, simd.load(output_address, width) * decay + tile[i])

    simd.store(limits, row_max)
    simd.store(limits + vector_bytes, row_sum)
    for lane in range(num_rows):
        result = partial_outputs[head, first_row + lane]
        weight_sum = max(simd.load_scalar(limits + vector_bytes, lane, _F32), np.float32(1))
        for channel in range(dim):
            result[channel] = simd.load_scalar(outputs, channel * lanes + lane, _F32) / weight_sum
        result[dim] = simd.load_scalar(limits, lane, _F32) + np.log2(weight_sum)


@jit_kernel
def _pack_values(target: int, source: int, num_valid: int, dim: int, dtype_tag: Any) -> None:
    """Copy up to `TILE_ROWS` values, in pairs if bfloat16. Those after `num_valid` may be NaN."""
    per_word, token_bytes = 4 // simd.itemsize(dtype_tag), dim * simd.itemsize(dtype_tag)
    for key in range(0, min(num_valid, TILE_ROWS), per_word):
        low = source + key * token_bytes
        high = low + token_bytes if key + 1 < num_valid else low
        for channel in range(0, dim, LANES):
            offset = channel * simd.itemsize(dtype_tag)
            words = (
                simd.interleave(low + offset, high + offset)
                if per_word == 2
                else simd.load(low + offset, NARROW)
            )
            simd.store(target + key * token_bytes + 4 * channel, words)


@jit_kernel
def _merge_partials(
    thread: int,
    num_threads: int,
    partials_by_token: Any,
    token_offsets: Any,
    partial_outputs: Any,
    out: int,
    heads: int,
    dtype_tag: Any,
) -> None:
    group, dim = heads // len(partial_outputs), partial_outputs.shape[2] - 1
    sums = np.empty(dim, np.float32)
    for token in range(thread, len(token_offsets) - 1, num_threads):
        token_partials = partials_by_token[token_offsets[token] : token_offsets[token + 1]]
        for head in range(heads):
            rows, row_max, weight_sum = (
                partial_outputs[head // group],
                np.float32(_MASKED_SCORE),
                np.float32(0),
            )
            for partial in token_partials:
                row_max = max(row_max, rows[partial * group + head % group, dim])
            sums[:] = 0
            for partial in token_partials:
                row = rows[partial * group + head % group]
                weight = np.exp2(row[dim] - row_max)
                weight_sum += weight
                for channel in range(dim):
                    sums[channel] += weight * row[channel]
            for channel in range(dim):
                simd.store_scalar(
                    out, (token * heads + head) * dim + channel, dtype_tag, sums[channel] / weight_sum
                )
