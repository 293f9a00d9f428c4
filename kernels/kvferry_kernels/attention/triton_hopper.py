"""The Hopper attention kernel, in Triton's Gluon dialect. It processes the work items of `tiling`.

Each SM runs one program. Its producer warp takes work items from the queues and copies their pages into
shared memory, prefetching across items. Two consumer warp groups of 64 query rows each overlap one tile's
softmax with the previous tile's matmul. Some programs start on wide items and the others on narrow items,
so that the tensor cores and memory are busy concurrently. For narrow items alone, two programs per SM with
one warp group each are faster.

With an FP8 cache, the queries are quantized to FP8 too. The tensor cores cannot read FP8 values in their
stored layout, so a third warp group upcasts them to float16.
"""

# Kernels extend tuples, and Triton does not allow annotating them.
# mypy: disable-error-code="assignment"

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvferry_kernels.attention import tiling
from kvferry_kernels.linear import tensors
from kvferry_kernels.triton_utils.launch import get_num_sms, pdl_launch_dependents, pdl_wait
from kvferry_kernels.triton_utils.pipeline import (
    allocate_pipeline,
    consumer_release,
    consumer_wait,
    pop_scalar,
    producer_acquire,
    push_scalar,
)

WARP_GROUP_ROWS = gl.constexpr(64)
_SWIZZLE_BYTES = 128

# Two Gluon builtins have different names in Triton 3.6 and 3.9.
_async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


def is_supported(cache: torch.Tensor, group: int, dtype: torch.dtype) -> bool:
    _, _, _, block_size, dim = cache.shape
    is_shape_supported = dim in (64, 128) and block_size in (16, 32, 64) and group <= 16
    return is_shape_supported and dtype.itemsize == 2 and cache.stride(0) % (block_size * dim) == 0


class HopperAttentionKernel:
    def get_tile_shapes(self) -> list[tuple[int, int]]:
        return [(2 * WARP_GROUP_ROWS.value, 1), (WARP_GROUP_ROWS.value, 2)]

    def launch(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        buffers: tiling.AttentionWorkspace,
        out: torch.Tensor,
        scale: float,
        queues: tuple[int, ...],
    ) -> None:
        num_blocks, _, kv_heads, block_size, dim = cache.shape
        # A page is one head's keys or values in one block. It is copied in strips of channels.
        page_stride = cache.stride(0) // (block_size * dim)
        shape = [(num_blocks - 1) * page_stride + 2 * kv_heads, block_size, dim]
        box = [1, block_size, min(dim, _SWIZZLE_BYTES // cache.itemsize)]
        pages = TensorDescriptor(
            cache, shape, [block_size * dim, dim, 1], box, _make_swizzled_layout(dim, 8 * cache.itemsize, 3)
        )
        num_consumers = 2 if tiling.WIDE_QUEUE in queues else 1
        paged_attention_hopper_kernel[(get_num_sms() * 2 // num_consumers,)](
            q, pages, *buffers, out, scale, page_stride, q.shape[1], kv_heads, dim, num_consumers,
            len(queues), num_warps=4, maxnreg=None if num_consumers == 2 else 128, launch_pdl=True,
        )  # fmt: skip


@gluon.constexpr_function
def _make_swizzled_layout(dim: int, bits: int, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(dim * bits // 8, 128), bits, rank)


@gluon.jit
def paged_attention_hopper_kernel(
    q_ptr: gl.tensor,
    pages: gl.tensor,
    layout_ptr: gl.tensor,
    partials_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    out_ptr: gl.tensor,
    scale: gl.tensor,
    PAGE_STRIDE: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    DIM: gl.constexpr,
    CONSUMERS: gl.constexpr,
    QUEUES: gl.constexpr,
) -> None:
    PAGE: gl.constexpr = pages.block_shape[1]
    FP8: gl.constexpr = pages.dtype.is_fp8()
    KEYS: gl.constexpr = 64 * CONSUMERS
    STORED: gl.constexpr = _make_swizzled_layout(DIM, pages.dtype.primitive_bitwidth)
    keys = allocate_pipeline(pages.dtype, [3, KEYS, DIM], STORED, CONSUMERS)
    values = allocate_pipeline(
        gl.float16 if FP8 else pages.dtype,
        [1 + CONSUMERS, KEYS, DIM],
        _make_swizzled_layout(DIM, 16),
        CONSUMERS,
    )
    loaded_values = allocate_pipeline(pages.dtype, [3, KEYS, DIM], STORED, 1) if FP8 else values
    jobs = allocate_pipeline(gl.int32, [4, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]), CONSUMERS + FP8)
    rows = gl.allocate_shared_memory(
        q_ptr.dtype.element_ty, [CONSUMERS, WARP_GROUP_ROWS, DIM], _make_swizzled_layout(DIM, 16)
    )
    consumer_args = jobs, keys, values, rows, layout_ptr, q_ptr, out_ptr, partials_ptr, lse_ptr, scale
    hopper.fence_async_shared()
    producer_args = jobs, keys, loaded_values, layout_ptr, pages
    # The two trailing lists are the warp counts and register counts of all partitions but the first.
    if CONSUMERS == 2 and FP8:
        gl.warp_specialize([
            (_run_consumer, (consumer_args, HEADS, KV_HEADS, PAGE, gl.constexpr(0))),
            (_run_consumer, (consumer_args, HEADS, KV_HEADS, PAGE, gl.constexpr(1))),
            (_run_producer, (producer_args, PAGE_STRIDE, KV_HEADS, CONSUMERS, QUEUES)),
            (_upcast_values, (jobs, loaded_values, values, layout_ptr, KV_HEADS)),
        ], [4, 1, 4], [208, 40, 56])  # fmt: skip
    elif CONSUMERS == 2:
        gl.warp_specialize([
            (_run_consumer, (consumer_args, HEADS, KV_HEADS, PAGE, gl.constexpr(0))),
            (_run_consumer, (consumer_args, HEADS, KV_HEADS, PAGE, gl.constexpr(1))),
            (_run_producer, (producer_args, PAGE_STRIDE, KV_HEADS, CONSUMERS, QUEUES)),
        ], [4, 1], [232, 40])  # fmt: skip
    elif FP8:
        gl.warp_specialize([
            (_run_consumer, (consumer_args, HEADS, KV_HEADS, PAGE, gl.constexpr(0))),
            (_run_producer, (producer_args, PAGE_STRIDE, KV_HEADS, CONSUMERS, QUEUES)),
            (_upcast_values, (jobs, loaded_values, values, layout_ptr, KV_HEADS)),
        ], [1, 2], [64, 64])  # fmt: skip
    else:
        gl.warp_specialize([
            (_run_consumer, (consumer_args, HEADS, KV_HEADS, PAGE, gl.constexpr(0))),
            (_run_producer, (producer_args, PAGE_STRIDE, KV_HEADS, CONSUMERS, QUEUES)),
        ], [1], [40])  # fmt: skip


@gluon.jit
def _run_producer(
    producer_args: gl.tuple,
    PAGE_STRIDE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    CONSUMERS: gl.constexpr,
    QUEUES: gl.constexpr,
) -> None:
    """Push each job as its work item's offset * KV_HEADS + its KV head, and then -1 as a sentinel."""
    jobs, keys, values, layout_ptr, pages = producer_args
    PAGE: gl.constexpr = pages.block_shape[1]
    KEYS: gl.constexpr = keys[0].shape[1]
    all_pages = layout_ptr + gl.load(layout_ptr + tiling.PAGES_OFFSET)
    wide_first = (
        gl.program_id(0) < gl.load(layout_ptr + tiling.WIDE_QUEUE + 3) if QUEUES == 2 else CONSUMERS == 2
    )
    tile = 0
    num_jobs = 0
    for queue_index in range(QUEUES):
        queue = layout_ptr + gl.where(
            wide_first == (queue_index == 0), tiling.WIDE_QUEUE, tiling.NARROW_QUEUE
        )
        first, count = gl.load(queue), gl.load(queue + 1) * KV_HEADS
        job = count
        if count > 0:
            job = gl.program_id(0) if QUEUES == 1 else _fetch_next_job(queue, QUEUES)
        while job < count:
            work_item, kv_head = first + job // KV_HEADS * tiling.WORK_ITEM_INTS, job % KV_HEADS
            push_scalar(jobs, num_jobs, work_item * KV_HEADS + kv_head)
            num_jobs += 1
            blocks, end = all_pages + gl.load(layout_ptr + work_item + 2), gl.load(layout_ptr + work_item + 5)
            for start in range(gl.load(layout_ptr + work_item + 3), end, KEYS):
                ids = ()
                for i in gl.static_range(KEYS // PAGE):
                    ids += (gl.load(blocks + gl.minimum(start + i * PAGE, end - 1) // PAGE) * PAGE_STRIDE,)
                pdl_wait(True)
                _copy_tile(keys, tile, pages, ids, kv_head, end - start)
                _copy_tile(values, tile, pages, ids, KV_HEADS + kv_head, end - start)
                tile += 1
            job = _fetch_next_job(queue, QUEUES)
    push_scalar(jobs, num_jobs, -1)


@gluon.jit
def _fetch_next_job(queue: gl.tensor, QUEUES: gl.constexpr) -> gl.tensor:
    """With one queue, a program's first job is its id, so it needs no atomic before the PDL wait."""
    pdl_wait(True)
    return gl.atomic_add(queue + 2, 1, sem="relaxed") + (gl.num_programs(0) if QUEUES == 1 else 0)


@gluon.jit
def _copy_tile(
    target: gl.tuple, tile: gl.tensor, pages: gl.tensor, ids: gl.tuple, offset: gl.tensor, length: gl.tensor
) -> None:
    """Copy one tile's pages without reading uninitialized memory, which may contain NaN.

    A page that `length` truncates is read from a negative offset, which TMA fills with zeros, so its keys
    are at the end of the page.
    """
    PAGE: gl.constexpr = pages.block_shape[1]
    STRIP: gl.constexpr = pages.block_shape[2]
    slot, full = producer_acquire(target, tile)
    STRIPS: gl.constexpr = slot.shape[1] // STRIP
    mbarrier.expect(full, slot.numel * pages.dtype.primitive_bitwidth // 8)
    boxes = _reinterpret(slot, pages.dtype, [STRIPS * len(ids), 1, PAGE, STRIP], pages.layout)
    for i in gl.static_range(len(ids)):
        shift = gl.minimum(length - (i + 1) * PAGE, 0)
        for strip in gl.static_range(STRIPS):
            box = boxes.index(strip * len(ids) + i)
            _async_load(pages, [ids[i] + offset, shift, strip * STRIP], full, box)


@gluon.jit
def _upcast_values(
    jobs: gl.tuple, fp8_values: gl.tuple, fp16_values: gl.tuple, layout_ptr: gl.tensor, KV_HEADS: gl.constexpr
) -> None:
    KEYS: gl.constexpr = fp16_values[0].shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [gl.num_warps(), 1], [1, 0])
    tile = 0
    num_jobs = 1
    job = pop_scalar(jobs, 0)
    while job >= 0:
        work_item = layout_ptr + job // KV_HEADS
        for _ in range(gl.load(work_item + 3), gl.load(work_item + 5), KEYS):
            source = consumer_wait(fp8_values, tile)
            target, full = producer_acquire(fp16_values, tile)
            for row in gl.static_range(0, KEYS, KEYS // 2):
                target.slice(row, KEYS // 2).store(source.slice(row, KEYS // 2).load(LAYOUT).to(gl.float16))
            hopper.fence_async_shared()
            mbarrier.arrive(full)
            consumer_release(fp8_values, tile)
            tile += 1
        job = pop_scalar(jobs, num_jobs)
        num_jobs += 1


@gluon.jit
def _run_consumer(
    consumer_args: gl.tuple,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    PAGE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    jobs, keys, values, buffers, layout_ptr, q_ptr, out_ptr, partials_ptr, lse_ptr, base_scale = consumer_args
    buffer = buffers.index(CONSUMER)  # holds the queries, and later the outputs
    DIM: gl.constexpr = buffer.shape[1]
    KEYS: gl.constexpr = keys[0].shape[1]
    GROUP: gl.constexpr = HEADS // KV_HEADS
    SCORES: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, KEYS, 256 // keys[0].dtype.primitive_bitwidth]
    )
    RESULTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, RESULTS, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    all_rows = layout_ptr + gl.load(layout_ptr + tiling.ROWS_OFFSET)
    lanes = CONSUMER * WARP_GROUP_ROWS + gl.arange(0, WARP_GROUP_ROWS, gl.SliceLayout(1, MEMORY))
    score_lanes = CONSUMER * WARP_GROUP_ROWS + gl.arange(0, WARP_GROUP_ROWS, BY_ROW)
    channels = gl.arange(0, DIM, gl.SliceLayout(0, MEMORY))[None, :]
    zero_scores = gl.zeros([WARP_GROUP_ROWS, KEYS], gl.float32, SCORES)
    tile = 0
    num_jobs = 1
    job = pop_scalar(jobs, 0)
    if job < 0:
        _wait_for_queries()
    # Loop-invariant code motion would keep each mask column's index in a register, and cause spills.
    while tl.condition(job >= 0, disable_licm=True):
        work_item, first_head = layout_ptr + job // KV_HEADS, job % KV_HEADS * GROUP
        rows, height = all_rows + 3 * gl.load(work_item), gl.load(work_item + 1) * GROUP
        begin, unmasked, end = gl.load(work_item + 3), gl.load(work_item + 4), gl.load(work_item + 5)
        if height <= CONSUMER * WARP_GROUP_ROWS:
            _wait_for_queries()
            for _ in range(begin, end, KEYS):
                consumer_wait(keys, tile)
                consumer_release(keys, tile)
                consumer_wait(values, tile)
                consumer_release(values, tile)
                tile += 1
        else:
            mask = lanes < height
            q_offsets = (
                gl.load(rows + lanes // GROUP * 3, mask, 0) * HEADS + first_head + lanes % GROUP
            ) * DIM
            limit = gl.load(rows + score_lanes // GROUP * 3 + 1, score_lanes < height, 0) + 1
            _wait_for_queries()
            queries = gl.load(q_ptr + q_offsets[:, None] + channels, mask[:, None], 0.0)
            if keys[0].dtype.is_fp8():
                q_scale = gl.maximum(gl.max(gl.abs(queries.to(gl.float32)), 1), 1e-12) / tensors.FP8_MAX
                q = _reinterpret(buffer, keys[0].dtype, [WARP_GROUP_ROWS, DIM], keys[0].layout)
                q.store((queries * (1 / q_scale)[:, None]).to(q.dtype))
                scale = base_scale * gl.convert_layout(q_scale, BY_ROW)
            else:
                q = buffer
                q.store(queries)
                scale = gl.full([WARP_GROUP_ROWS], base_scale, gl.float32, BY_ROW)
            hopper.fence_async_shared()
            # Zero weights in unused rows draw less power.
            row_max = gl.where(score_lanes < height, -1e30, 1e30)
            acc = gl.zeros([WARP_GROUP_ROWS, DIM], gl.float32, RESULTS)

            scores = hopper.warpgroup_mma(
                q, consumer_wait(keys, tile).permute((1, 0)), zero_scores, use_acc=False
            )
            consumer_release(keys, tile)
            scores, row_max, decay = _online_softmax(
                scores, row_max, scale, begin, unmasked, end, limit, PAGE
            )
            row_sum = gl.sum(scores, 1)
            weights = gl.convert_layout(scores.to(values[0].dtype), WEIGHTS)
            for start in tl.range(begin + KEYS, end, KEYS, disable_licm=True):
                k, v = consumer_wait(keys, tile + 1).permute((1, 0)), consumer_wait(values, tile)
                next_scores = hopper.warpgroup_mma(q, k, zero_scores, use_acc=False, is_async=True)
                next_acc = hopper.warpgroup_mma(weights, v, acc, is_async=True)
                scores = hopper.warpgroup_mma_wait(1, deps=[next_scores])
                consumer_release(keys, tile + 1)
                scores, row_max, decay = _online_softmax(
                    scores, row_max, scale, start, unmasked, end, limit, PAGE
                )
                row_sum = row_sum * decay + gl.sum(scores, 1)
                # This wait returns immediately, but prevents ptxas from hoisting the next one.
                consumer_wait(values, tile)
                acc, weights, scores, row_sum = hopper.warpgroup_mma_wait(
                    0, deps=[next_acc, weights, scores, row_sum]
                )
                consumer_release(values, tile)
                acc *= gl.convert_layout(decay, gl.SliceLayout(1, RESULTS))[:, None]
                weights = gl.convert_layout(scores.to(values[0].dtype), WEIGHTS)
                tile += 1
            first_partial = gl.load(rows + lanes // GROUP * 3 + 2, mask, -1)
            lse_partial = gl.load(rows + score_lanes // GROUP * 3 + 2, score_lanes < height, -1)
            split = gl.load(work_item + 6)
            acc = hopper.warpgroup_mma(weights, consumer_wait(values, tile), acc)
            consumer_release(values, tile)
            tile += 1

            row_sum = gl.maximum(row_sum, 1e-30)  # All keys of this work item may be masked for a row.
            buffer.store(
                (acc * gl.convert_layout(1 / row_sum, gl.SliceLayout(1, RESULTS))[:, None]).to(buffer.dtype)
            )
            partial_offsets = ((first_partial + split) * HEADS + first_head + lanes % GROUP) * DIM
            target = gl.where(first_partial < 0, out_ptr + q_offsets, partials_ptr + partial_offsets)
            gl.store(gl.multiple_of(target[:, None] + channels, [16, 16]), buffer.load(MEMORY), mask[:, None])
            lse_offsets = (lse_partial + split) * HEADS + first_head + score_lanes % GROUP
            gl.store(lse_ptr + lse_offsets, row_max + gl.log2(row_sum), lse_partial >= 0)
        job = pop_scalar(jobs, num_jobs)
        num_jobs += 1


@gluon.jit
def _wait_for_queries() -> None:
    pdl_wait(True)
    pdl_launch_dependents(True)


@gluon.jit
def _online_softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    scale: gl.tensor,
    start: gl.tensor,
    unmasked: gl.tensor,
    end: gl.tensor,
    limit: gl.tensor,
    PAGE: gl.constexpr,
) -> gl.tuple:
    """Return one tile's weights, the new running maximum, and the factor that rescales earlier sums."""
    KEYS: gl.constexpr = scores.shape[1]
    if start + KEYS > unmasked:
        # Mask by each row's `limit`. The keys of a truncated page are shifted to its end; see `_copy_tile`.
        full_pages_end = end // PAGE * PAGE
        keys = start + gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
        shifted = keys - (full_pages_end + PAGE - end)
        keys = gl.where(
            keys < full_pages_end,
            keys,
            gl.where((shifted >= full_pages_end) & (shifted < end), shifted, 1 << 30),
        )
        scores = gl.where(keys[None, :] < limit[:, None], scores, float("-inf"))
    new_row_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    return (
        gl.exp2(scores * scale[:, None] - new_row_max[:, None]),
        new_row_max,
        gl.exp2(row_max - new_row_max),
    )
