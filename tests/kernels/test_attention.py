import random
from array import array

import pytest
import torch

from kvferry_kernels.attention import ops as attention
from kvferry_kernels.attention import triton_backend
from kvferry_kernels.attention.shared_prefix import DEFAULT_ATTENTION_OPTIONS, QuerySpan, find_kv_ranges
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.linear.weights import FP8_DTYPE
from kvferry_kernels.math_utils import ceil_div
from kvferry_kernels.triton_utils.launch import is_hopper
from tests.support.tensors import assert_rows_close

BLOCK_SIZE = 16


def make_prefix_forest(rng, num_sequences, max_branch_blocks=24):
    """Return spans whose block tables branch from each other at random depths, and the block count."""
    spans, lengths = [], []
    for _ in range(num_sequences):
        table = []
        if spans and rng.random() < 0.8:
            other = rng.choice(spans)
            num_cached_blocks = other.start // BLOCK_SIZE
            table = list(
                other.block_table[: rng.choice([num_cached_blocks, rng.randint(0, num_cached_blocks)])]
            )
        start = len(table) * BLOCK_SIZE + rng.randint(0, max_branch_blocks * BLOCK_SIZE)
        length = rng.choice([1, 1, 1, 3, rng.randint(2, 70)])
        num_new_blocks = ceil_div(start + length, BLOCK_SIZE) - len(table)
        table += range(sum(lengths), sum(lengths) + num_new_blocks)
        lengths.append(num_new_blocks)
        spans.append(QuerySpan(table, start, length))
    ids = rng.sample(range(sum(lengths)), sum(lengths))
    shuffled = [span._replace(block_table=array("i", [ids[b] for b in span.block_table])) for span in spans]
    return shuffled, len(ids)


def compute_reference_attention(q, cache, spans, scale, options=DEFAULT_ATTENTION_OPTIONS):
    out, double_cache = [], cache.double()
    for span, queries in zip(spans, q.double().split([s.length for s in spans]), strict=True):
        end = span.start + span.length
        kv = double_cache[list(span.block_table)].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :end]
        k, v = kv.repeat_interleave(q.shape[1] // cache.shape[2], 1)
        scores = torch.einsum("thd,hkd->htk", queries, k) * scale
        if options.cap:
            scores = options.cap * (scores / options.cap).tanh()
        distance = torch.arange(span.start, end)[:, None] - torch.arange(end)
        masked = (distance < 0) | (distance >= (options.window or end))
        out.append(
            torch.einsum("htk,hkd->thd", scores.masked_fill(masked.to(q.device), -torch.inf).softmax(-1), v)
        )
    return torch.cat(out).flatten(1)


def make_case(seed, heads, kv_heads, dim, dtype, kv_dtype, num_sequences, max_branch_blocks=24):
    spans, blocks = make_prefix_forest(random.Random(seed), num_sequences, max_branch_blocks)
    layers = torch.randn(blocks, 2, 2, kv_heads, BLOCK_SIZE, dim)
    for span in spans:
        layers[span.block_table[-1], ..., (span.start + span.length - 1) % BLOCK_SIZE + 1 :, :] = torch.nan
    return spans, layers.to(kv_dtype), torch.randn(sum(s.length for s in spans), heads, dim).to(dtype)


@pytest.mark.parametrize("seed", range(50))
def test_kv_ranges_cover_each_key_once(seed):
    spans, _ = make_prefix_forest(random.Random(seed), 20)
    kv_ranges = find_kv_ranges(spans, BLOCK_SIZE, 64)
    for i, span in enumerate(spans):
        span_ranges = sorted(
            (kv_range for kv_range in kv_ranges if i in kv_range.span_indices),
            key=lambda kv_range: kv_range.begin,
        )
        assert [kv_range.begin for kv_range in span_ranges] == [
            0,
            *(kv_range.end for kv_range in span_ranges[:-1]),
        ]
        assert span_ranges[-1].end == span.start + span.length
        assert all(
            kv_range.block_table[: kv_range.end // BLOCK_SIZE]
            == span.block_table[: kv_range.end // BLOCK_SIZE]
            for kv_range in span_ranges
        )


def test_nested_prefixes_are_each_read_once():
    def make_span(*ranges):
        table = array("i", [b for r in ranges for b in r])
        return QuerySpan(table, len(table) * BLOCK_SIZE - 1, 1)

    root, left = range(32), range(100, 120)
    spans = [
        make_span(root, left, [200]),
        make_span(root, left, [201]),
        make_span(root, [202]),
        make_span(range(300, 340)),
    ]
    shared = [
        (r.begin, r.end, r.span_indices) for r in find_kv_ranges(spans, BLOCK_SIZE) if len(r.span_indices) > 1
    ]
    assert shared == [(0, 512, [0, 1, 2]), (512, 832, [0, 1])]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_backend_matches_reference(seed, dtype):
    spans, layers, q = make_case(seed, 6, 2, 32, dtype, dtype, 12)
    metadata = attention.create_metadata_builder(layers[:, 1], 6, dtype, len(q)).build(spans)
    out = attention.paged_attention(q, LayerCache(layers[:, 1], None, metadata), 0.3)
    assert_rows_close(out, compute_reference_attention(q, layers[:, 1], spans, 0.3))


@pytest.fixture(params=["portable", "hopper"])
def use_hopper_kernel(request):
    if request.param == "hopper" and not is_hopper():
        pytest.skip("Gluon kernels have no interpreter")
    return request.param == "hopper"


@pytest.mark.parametrize("shape", [(8, 2, 128), (3, 1, 64), (1, 1, 80)], ids=str)
def test_kernel_matches_reference(device, use_hopper_kernel, dtype, shape):
    check_kernel(device, use_hopper_kernel, *shape, dtype, dtype)


@pytest.mark.parametrize("shape", [(8, 2, 128), (7, 1, 64)], ids=str)
def test_kernel_reads_fp8(device, use_hopper_kernel, shape):
    dtype = torch.float16 if device.type == "cpu" else torch.bfloat16
    check_kernel(device, use_hopper_kernel, *shape, dtype, FP8_DTYPE, 0.12 if use_hopper_kernel else None)


@pytest.mark.parametrize("seed", range(2))
def test_consecutive_decodes_reuse_the_layout(device, use_hopper_kernel, seed, monkeypatch):
    dtype, searches = torch.float16, []
    monkeypatch.setattr(
        triton_backend, "find_kv_ranges", lambda *args: searches.append(1) or find_kv_ranges(*args)
    )
    rng, root = random.Random(seed), [*range(20)]
    tables = [root + [*range(20, 32)], root + [32, 33], [34, 35]]
    starts = [(len(table) - 2) * BLOCK_SIZE + rng.choice([11, 12, 13]) for table in tables]
    cache = torch.randn(36, 2, 1, BLOCK_SIZE, 64).to(device, dtype)
    backend = triton_backend.TritonAttentionBackend(cache, 8, dtype, 3, use_hopper_kernel)
    for step in range(7):
        spans = [QuerySpan(array("i", t), start + step, 1) for t, start in zip(tables, starts, strict=True)]
        q = torch.randn(3, 8, 64).to(device, dtype)
        out = attention.paged_attention(q, LayerCache(cache, None, backend.build(spans)), 0.125)
        assert_rows_close(out, compute_reference_attention(q, cache, spans, 0.125))
    assert len(searches) == 1 + len({start % BLOCK_SIZE for start in starts})


@pytest.mark.parametrize("shape", [(8, 2, 128), (3, 1, 64), (40, 1, 32)], ids=str)
@pytest.mark.parametrize("fp8", [False, True])
def test_single_token_kernel_matches_reference(device, dtype, shape, fp8):
    heads, kv_heads, dim = shape
    table = random.Random(0).sample(range(256), 256)
    cache = torch.randn(256, 2, 2, kv_heads, BLOCK_SIZE, dim).to(device, FP8_DTYPE if fp8 else dtype)[:, 1]
    backend, q = (
        triton_backend.TritonAttentionBackend(cache, heads, dtype, 1, False),
        torch.randn(1, heads, dim).to(device, dtype),
    )
    ends = [4033, 4032] if device.type == "cuda" or (dim, dtype, fp8) == (64, torch.float16, False) else []
    for position in [*ends, 200, 65, 64, 1, 0]:
        cache[table[position // BLOCK_SIZE], :, :, position % BLOCK_SIZE + 1 :] = torch.nan
        spans = [QuerySpan(array("i", table[: position // BLOCK_SIZE + 1]), position, 1)]
        metadata = backend.build(spans)
        assert metadata in backend.get_capture_metadata(1) and metadata.is_single_token == (position <= 4032)
        out = attention.paged_attention(q, LayerCache(cache, None, metadata), 0.1)
        assert_rows_close(out, compute_reference_attention(q, cache, spans, 0.1))


def check_kernel(device, use_hopper_kernel, heads, kv_heads, dim, dtype, kv_dtype, tolerance=None):
    sizes = [(1, 24), (5, 24)] if device.type == "cpu" else [(1, 24), (1, 400), (6, 24), (9, 200), (70, 24)]
    for seed, size in enumerate(sizes):
        spans, layers, q = make_case(seed, heads, kv_heads, dim, dtype, kv_dtype, *size)
        cache, q = layers.to(device)[:, 1], q.to(device)
        metadata = triton_backend.TritonAttentionBackend(
            cache, heads, dtype, len(q), use_hopper_kernel
        ).build(spans)
        expected = compute_reference_attention(q, cache, spans, dim**-0.5)
        for _ in range(2):  # All layers reuse the same metadata.
            assert_rows_close(
                attention.paged_attention(q, LayerCache(cache, None, metadata), dim**-0.5),
                expected,
                tolerance,
            )
