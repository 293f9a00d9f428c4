"""Time one layer's kernels at the shapes of Qwen3-Next and Gemma, relative to this GPU's roofline.

    python benchmarks/hybrids.py [--tiny]

The lower bounds are computed as in `kernels.py`. A gated delta step must read and write each state, read
its projections and write its output. `--tiny` is a dry run for a CPU.
"""

import argparse
from array import array
from collections.abc import Iterator

import torch
from floors import time_call_us
from rich.console import Console
from rich.table import Table

from kernels import BenchmarkCase
from kvferry.core.math_utils import ceil_div
from kvferry.device.runtime import get_local_device
from kvferry_kernels.attention.ops import create_metadata_builder, paged_attention
from kvferry_kernels.attention.shared_prefix import DEFAULT_ATTENTION_OPTIONS, AttentionOptions, QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.gated_delta.ops import (
    GatedDeltaShape,
    GatedDeltaWeights,
    create_delta_metadata_builder,
    gated_delta_rule,
)

LAYERS = 4
BLOCK_SIZE = 1024
# (num_sequences, query_len, context_len)
STEPS = [(1, 1, 8192), (128, 1, 8192), (16, 6, 8192), (1, 512, 8192), (1, 8192, 0)]
ATTENTION = {  # (num_heads, num_kv_heads, head_dim, options)
    "Qwen3-Next attention": (16, 2, 256, DEFAULT_ATTENTION_OPTIONS),
    "Gemma 2 9B window": (16, 8, 256, AttentionOptions(4096, 50.0)),
    "Gemma 3 27B window": (32, 16, 128, AttentionOptions(1024)),
}


def make_random_tensor(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=get_local_device())


def build_gated_delta_case(num_sequences: int, query_len: int, context_len: int) -> BenchmarkCase:
    shape = GatedDeltaShape(16, 2, 128, 128, 4)
    end_block = (context_len + query_len) // BLOCK_SIZE + 1
    tables = [array("i", [-1] * end_block) for _ in range(num_sequences)]
    for index, table in enumerate(tables):
        table[max(context_len - 1, 0) // BLOCK_SIZE] = table[(context_len + query_len - 1) // BLOCK_SIZE] = (
            index
        )
    kv_cache = make_random_tensor(
        num_sequences, LAYERS, shape.key_heads, shape.state_size, dtype=torch.float32
    )
    builder = create_delta_metadata_builder(
        kv_cache[:, 0], shape, torch.bfloat16, BLOCK_SIZE, num_sequences * query_len
    )
    metadata = builder.build([QuerySpan(table, context_len, query_len) for table in tables])
    qkvz, ba = (
        make_random_tensor(num_sequences * query_len, sum(shape.qkv_sizes) + shape.qkv_sizes[2]),
        make_random_tensor(num_sequences * query_len, 2 * shape.num_value_heads),
    )
    vectors = (
        make_random_tensor(size, dtype=torch.float32)
        for size in (shape.num_value_heads, shape.num_value_heads, shape.value_dim)
    )
    weights = GatedDeltaWeights(make_random_tensor(sum(shape.qkv_sizes), 1, shape.taps), *vectors, 1e-6)
    return (
        "gated delta",
        lambda i: gated_delta_rule(qkvz, ba, weights, shape, LayerCache(kv_cache[:, i], ba, metadata)),
        2 * kv_cache[:, 0].nbytes + qkvz.nbytes + qkvz[:, : shape.qkv_sizes[2]].nbytes,
        6 * num_sequences * query_len * shape.key_heads * shape.recurrent_state_size,
    )


def build_attention_case(name: str, num_sequences: int, query_len: int, context_len: int) -> BenchmarkCase:
    heads, kv_heads, dim, options = ATTENTION[name]
    window, block_size = options.window or context_len + query_len, 64 if options.window else BLOCK_SIZE
    first_block, end_block = (
        max(context_len - window + 1, 0) // block_size,
        ceil_div(context_len + query_len, block_size),
    )
    num_blocks = end_block - first_block
    spans = [
        QuerySpan(
            array("i", [-1] * first_block + [*range(i * num_blocks, (i + 1) * num_blocks)]),
            context_len,
            query_len,
        )
        for i in range(num_sequences)
    ]
    kv_cache, q = (
        make_random_tensor(num_sequences * num_blocks, LAYERS, 2, kv_heads, block_size, dim),
        make_random_tensor(num_sequences * query_len, heads, dim),
    )
    metadata = create_metadata_builder(kv_cache[:, 0], heads, q.dtype, len(q), options).build(spans)
    num_query_key_pairs = sum(
        min(position + 1, window) for position in range(context_len, context_len + query_len)
    )
    return (
        name,
        lambda i: paged_attention(q, LayerCache(kv_cache[:, i], q, metadata), dim**-0.5),
        num_sequences * (min(context_len, window - 1) + query_len) * kv_cache[0, 0].nbytes // block_size,
        num_sequences * num_query_key_pairs * 4 * heads * dim,
    )


def iter_cases(steps: list[tuple[int, int, int]]) -> Iterator[tuple[tuple[int, int, int], BenchmarkCase]]:
    yield from ((step, build_gated_delta_case(*step)) for step in steps)
    yield from ((step, build_attention_case(name, *step)) for name in ATTENTION for step in steps)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    buffer, square = (
        make_random_tensor(1 << (20 if tiny else 30)),
        make_random_tensor(*[256 if tiny else 8192] * 2),
    )
    bytes_per_us = buffer.nbytes / time_call_us(lambda _: buffer.sum(), 2)
    flops_per_us = 2 * len(square) ** 3 / time_call_us(lambda _: square @ square.T, 12)
    device = torch.cuda.get_device_name() if buffer.is_cuda else "CPU"
    title = f"{device}: {bytes_per_us / 1e3:.0f} GB/s, {flops_per_us / 1e6:.0f} TFLOP/s"
    table = Table("layer", "step", "µs", "of roofline", title=title)
    for step, (name, run, num_bytes, flops) in iter_cases([(2, 1, 70), (1, 40, 0)] if tiny else STEPS):
        step_us, bound_us = time_call_us(run, LAYERS), max(num_bytes / bytes_per_us, flops / flops_per_us)
        table.add_row(name, "{} x {} after {}".format(*step), f"{step_us:.1f}", f"{bound_us / step_us:.0%}")
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
