"""Time each GPU kernel at Qwen3-8B's shapes, relative to this GPU's measured roofline.

    python benchmarks/kernels.py [--fp8] [--kv auto turboquant_k8v4]

A kernel's lower bound is the larger of its bytes divided by the bandwidth of a large read, and its FLOPs
divided by the throughput of a large bf16 matmul. Each is timed in a CUDA graph, over enough layers that the
L2 cache cannot hold its weights or its KV cache.
"""

import argparse
import random
import statistics
from array import array
from collections.abc import Callable, Iterator
from itertools import chain, count
from typing import get_args

import torch
from rich.console import Console
from rich.table import Table

from kvferry.core.config import KvCacheDtype
from kvferry_kernels.attention import ops as attention
from kvferry_kernels.attention.shared_prefix import QuerySpan, find_kv_ranges
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops import checksum, rope, turboquant
from kvferry_kernels.linear import ops as linear
from kvferry_kernels.linear.triton_activation import act_norm_quantize
from kvferry_kernels.linear.weights import FP8_DTYPE
from kvferry_kernels.sampling import ops as sampling

HIDDEN, INNER, HEADS, KV_HEADS, DIM, VOCAB, LAYERS = 4096, 12288, 32, 8, 128, 151936, 12
# (name, function of the layer index, bytes, FLOPs)
BenchmarkCase = tuple[str, Callable[[int], object], float, float]


def time_kernel_us(run: Callable[[int], object], layers: int = LAYERS, repeats: int = 7) -> float:
    run(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for layer in range(layers):
            run(layer)
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return (
        statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:], strict=False)) * 1e3 / layers
    )


def make_random_tensor(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def make_batches(block_size: int) -> dict[str, list[QuerySpan]]:
    rng = random.Random(0)

    def make_batch(*groups: tuple[int, list[tuple[int, int]]]) -> list[QuerySpan]:
        """Each group is a shared prefix length, and (private length, new tokens) for each sequence."""
        ids, spans = count(), []
        for shared, members in groups:
            prefix = [next(ids) for _ in range(shared // block_size)]
            for private, new in members:
                private_blocks = [next(ids) for _ in range((private + new) // block_size + 2)]
                spans.append(QuerySpan(array("i", prefix + private_blocks), shared + private, new))
        return spans

    def make_decodes(num_sequences: int, low: int, high: int) -> list[tuple[int, int]]:
        return [(rng.randint(low, high), 1) for _ in range(num_sequences)]

    agents = [(16384, make_decodes(21, 600, 2800)) for _ in range(4)]
    return {
        "1 decode at 1k": make_batch((0, [(1150, 1)])),
        "1 decode at 24k": make_batch((0, [(24600, 1)])),
        "128 decodes at 1k": make_batch((0, make_decodes(128, 1050, 1300))),
        "128 decodes, 1k prefill": make_batch((0, [*make_decodes(128, 1050, 1300), (0, 1050)])),
        "84 decodes under 4 x 16k": make_batch(*agents),
        "the same, 426 prefill": make_batch((16384, [*agents[0][1], (1400, 426)]), *agents[1:]),
        "8k prefill at 0": make_batch((0, [(0, 8192)])),
        "8k prefill at 16k": make_batch((0, [(16384, 8192)])),
    }


def count_attention_work(spans: list[QuerySpan], block_size: int, token_bytes: int) -> tuple[float, float]:
    keys = sum(kv_range.end - kv_range.begin for kv_range in find_kv_ranges(spans, block_size))
    pairs = sum(span.length * (span.start + (span.length + 1) / 2) for span in spans)
    return keys * token_bytes, pairs * 4 * HEADS * DIM


def make_random_kv_cache(kv: KvCacheDtype, block_size: int) -> torch.Tensor:
    blocks = 240_000 // block_size
    if kv not in turboquant.VALUE_BITS:
        return make_random_tensor(blocks, LAYERS, 2, KV_HEADS, block_size, DIM).to(
            FP8_DTYPE if kv == "fp8" else torch.bfloat16
        )
    kv_format = turboquant.TurboQuantFormat(DIM, turboquant.VALUE_BITS[kv])
    pages = torch.empty(
        LAYERS,
        1,
        KV_HEADS,
        block_size,
        kv_format.words_per_token,
        dtype=turboquant.STORAGE_DTYPE,
        device="cuda",
    )
    slots = torch.arange(LAYERS * block_size, device="cuda")
    kv_format.quantize_and_store(pages, slots, make_random_tensor(len(slots), 2, KV_HEADS, DIM))
    return pages.repeat(blocks, 1, 1, 1, 1, 1)


def iter_cache_cases(kv: KvCacheDtype, block_size: int = 64) -> Iterator[BenchmarkCase]:
    kv_cache = make_random_kv_cache(kv, block_size)
    backend = attention.create_metadata_builder(kv_cache[:, 0], HEADS, torch.bfloat16, 8192)
    slots = torch.arange(8192, device="cuda", dtype=torch.int32)
    for name, spans in make_batches(block_size).items():
        q, metadata = make_random_tensor(sum(span.length for span in spans), HEADS, DIM), backend.build(spans)
        yield (
            f"attention: {name}",
            lambda i, q=q, metadata=metadata: attention.paged_attention(
                q, LayerCache(kv_cache[:, i], slots, metadata), DIM**-0.5
            ),
            *count_attention_work(spans, block_size, kv_cache[0, 0].nbytes // block_size),
        )
    qkv, norm_weight, angles = (
        make_random_tensor(8192, (HEADS + 2 * KV_HEADS) * DIM),
        make_random_tensor(DIM),
        make_random_tensor(8192, DIM).float(),
    )
    yield (
        "rope and store: 8192",
        lambda i: rope.apply_rope_and_cache(
            qkv, HEADS, angles, slots, LayerCache(kv_cache[:, i], slots, None), norm_weight, norm_weight, 1e-6
        ),
        2 * qkv.nbytes,
        0,
    )
    blocks = kv_cache.flatten(1).view(torch.uint8)
    yield (
        "checksum",
        lambda i: checksum.compute_block_checksums(blocks, slots[:2048]),
        blocks[:2048].nbytes,
        0,
    )


def iter_other_cases(fp8: bool) -> Iterator[BenchmarkCase]:
    def make_weight(rows: int, depth: int) -> linear.LinearWeight:
        data = make_random_tensor(rows, depth) / 256
        return linear.LinearWeight(*linear.quantize_fp8_per_row(data)) if fp8 else linear.LinearWeight(data)

    mlps, norm = (
        [(make_weight(2 * INNER, HIDDEN), make_weight(HIDDEN, INNER)) for _ in range(LAYERS)],
        linear.NormWeight(make_random_tensor(HIDDEN), 1e-6),
    )
    for tokens in 1, 16, 128, 8192:
        x, size = make_random_tensor(tokens, HIDDEN), 3 * INNER * HIDDEN
        yield (
            f"MLP: {tokens}",
            lambda i, x=x: linear.add_gated_mlp(x, norm, *mlps[i]),
            size * (1 if fp8 else 2),
            2 * tokens * size,
        )

    yield "norm: 8192", lambda i: act_norm_quantize(x, norm), 2 * x.nbytes, 0
    slots = torch.arange(128, device="cuda", dtype=torch.int32)
    logits, settings = (
        make_random_tensor(LAYERS, 128, VOCAB),
        torch.tensor([[1, 0, 0.9, 0]] * 128, device="cuda"),
    )
    yield "draw: 128", lambda i: sampling.sample_tokens(logits[i], settings, slots, None), logits[0].nbytes, 0
    yield (
        "top-p cutoff: 128",
        lambda i: sampling.compute_logit_thresholds(logits[i], settings),
        logits[0].nbytes,
        0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fp8", action="store_true", help="FP8 weights and KV")
    parser.add_argument(
        "--kv",
        nargs="+",
        choices=get_args(KvCacheDtype),
        help="time only the KV cache kernels, for these cache dtypes",
    )
    args = parser.parse_args()
    cases = chain(iter_cache_cases("fp8" if args.fp8 else "auto"), iter_other_cases(args.fp8))
    if args.kv:
        cases = ((f"{kv} {name}", *rest) for kv in args.kv for name, *rest in iter_cache_cases(kv))
    large_tensor, square = make_random_tensor(1 << 30), make_random_tensor(8192, 8192)
    bytes_per_us = large_tensor.nbytes / time_kernel_us(lambda i: large_tensor.sum(), 2)
    flops_per_us = 2 * 8192**3 / time_kernel_us(lambda i: square @ square.T)
    title = f"{torch.cuda.get_device_name()}: {bytes_per_us / 1e3:.0f} GB/s, {flops_per_us / 1e6:.0f} TFLOP/s"
    table = Table("kernel", "µs", "GB/s", "TFLOP/s", "of ceiling", title=title)
    for name, run, size, flops in cases:
        time = time_kernel_us(run)
        lower_bound = max(size / bytes_per_us, flops / flops_per_us)
        table.add_row(
            name,
            f"{time:.1f}",
            f"{size / time / 1e3:.0f}",
            f"{flops / time / 1e6:.0f}",
            f"{lower_bound / time:.0%}",
        )
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
