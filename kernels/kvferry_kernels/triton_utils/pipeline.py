"""Bounded queues in shared memory between the warps of one Gluon program.

A pipeline is (slots, a full barrier per slot, an empty barrier per slot). The producer and each consumer
keep their own count of the items that they have processed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def allocate_barriers(SIZE: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(SIZE):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def allocate_pipeline(
    DTYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, CONSUMERS: gl.constexpr
) -> gl.tuple:
    return (
        gl.allocate_shared_memory(DTYPE, SHAPE, LAYOUT),
        allocate_barriers(SHAPE[0], 1),
        allocate_barriers(SHAPE[0], CONSUMERS),
    )


@gluon.jit
def producer_acquire(pipeline: gl.tuple, count: gl.tensor) -> gl.tuple:
    """Wait for the slot of item `count`, and return it with the barrier to signal after writing it."""
    slots, full, empty = pipeline
    mbarrier.wait(empty.index(count % slots.shape[0]), count // slots.shape[0] & 1 ^ 1)
    return slots.index(count % slots.shape[0]), full.index(count % slots.shape[0])


@gluon.jit
def consumer_wait(pipeline: gl.tuple, count: gl.tensor) -> gl.shared_memory_descriptor:
    slots, full, _ = pipeline
    mbarrier.wait(full.index(count % slots.shape[0]), count // slots.shape[0] & 1)
    return slots.index(count % slots.shape[0])


@gluon.jit
def consumer_release(pipeline: gl.tuple, count: gl.tensor) -> None:
    slots, _, empty = pipeline
    mbarrier.arrive(empty.index(count % slots.shape[0]))


@gluon.jit
def push_scalar(pipeline: gl.tuple, count: gl.tensor, value: gl.tensor) -> None:
    slot, full = producer_acquire(pipeline, count)
    slot.store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    mbarrier.arrive(full)


@gluon.jit
def pop_scalar(pipeline: gl.tuple, count: gl.tensor) -> gl.tensor:
    value = gl.max(consumer_wait(pipeline, count).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    consumer_release(pipeline, count)
    return value
