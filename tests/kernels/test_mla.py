"""Tests of the latent and sparse attention kernels against the torch back ends."""

import random
from array import array
from dataclasses import dataclass

import pytest
import torch

from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops import hidden_state, triton_hidden_state
from kvferry_kernels.linear.weights import FP8_DTYPE, NormWeight
from kvferry_kernels.mla import indexer, triton_attention, triton_cache
from kvferry_kernels.mla import ops as mla
from kvferry_kernels.mla import triton_indexer as gpu_indexer
from kvferry_kernels.triton_utils import ragged
from tests.support.mla_models import save_mla_model
from tests.support.standalone_model import StandaloneModel
from tests.support.tiny_models import compute_reference_logits

BLOCK = 16
PADDING = 2
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")


@dataclass
class Step:
    """A batch of sequences, each (cached tokens, new tokens), in shuffled blocks."""

    shape: list[tuple[int, int]]

    def __post_init__(self):
        counts = [(start + new) // BLOCK + 1 for start, new in self.shape]
        self.blocks = sum(counts)
        ids = iter(random.Random(0).sample(range(self.blocks), self.blocks))
        tables = [array("i", [next(ids) for _ in range(count)]) for count in counts]
        self.spans = [QuerySpan(table, *sizes) for table, sizes in zip(tables, self.shape, strict=True)]
        self.keys = [slots for _, _, slots in mla.TorchMlaBackend(BLOCK).build(self.spans).spans]
        self.visible_slots = [
            keys[: s.start + i + 1]
            for s, keys in zip(self.spans, self.keys, strict=True)
            for i in range(s.length)
        ]
        self.positions = torch.tensor([len(keys) - 1 for keys in self.visible_slots], dtype=torch.int32)
        self.slots = torch.tensor([keys[-1] for keys in self.visible_slots], dtype=torch.int32)
        self.tokens, self.window = len(self.visible_slots), max(map(len, self.keys))

    def make_cache(self, width, dtype, fill=torch.randn):
        """Return one layer of a two-layer cache, with NaN in every unwritten slot."""
        cache = torch.full((self.blocks, 2, BLOCK, width), torch.nan).to(dtype)[:, 1]
        slots = torch.cat(self.keys)
        mla.write_cache_rows(LayerCache(cache, slots, None), fill(len(slots), width))
        return cache

    def make_cos_sin(self, rotary):
        angles = 7 * torch.rand(self.window, rotary // 2)
        return torch.cat([angles.cos(), angles.sin()], 1)


def pad_rows(x, device, value=0):
    return torch.cat([x, x.new_full((PADDING, *x.shape[1:]), value)]).to(device)


def copy_strided(cache, device):
    return torch.stack([cache, cache], 1).to(device)[:, 1]


@pytest.mark.parametrize("q_rank, rank, rotary", [(0, 24, 8), (1536, 512, 64)])
def test_latents_and_index_keys_are_stored(device, dtype, q_rank, rank, rotary):
    step = Step([(15, 2), (0, 1)])
    x, angles = torch.randn(step.tokens, q_rank + rank + rotary).to(dtype), step.make_cos_sin(rotary)
    norm_weights = [torch.randn(size).to(dtype) for size in (q_rank, rank, rank, rank)]
    results = []
    for target_device, store, store_keys, pad in [
        ("cpu", mla.store_latents, indexer.store_index_keys, lambda x, *_: x),
        (device, triton_cache.store_latents, triton_cache.store_index_keys, pad_rows),
    ]:
        q_norm, kv_norm, key_norm, bias = (
            NormWeight(weight.to(target_device), 1e-2) for weight in norm_weights
        )
        caches = [
            torch.zeros(step.blocks, BLOCK, w, dtype=dtype, device=target_device)
            for w in (rank + rotary, rank)
        ]
        layers = [LayerCache(cache, pad(step.slots, target_device, -1), None) for cache in caches]
        rope = angles.to(target_device), pad(step.positions, target_device)
        q = store(pad(x, target_device, 1), q_norm if q_rank else None, kv_norm, *rope, layers[0])
        store_keys(pad(x[:, :rank] + 1, target_device), key_norm, bias.weight, *rope, layers[1])
        results.append([part.cpu() for part in (q[: step.tokens], *caches)])
    torch.testing.assert_close(*results, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    "shape, heads, rank, rotary, top_k, fp8",
    [
        ([(200, 1), (0, 2)], 3, 24, 8, None, False),
        ([(300, 1), (3, 1)], 20, 32, 16, 130, True),
        pytest.param([(9000, 1)], 64, 512, 64, 2048, False, marks=requires_gpu),
        pytest.param([(9000, 3), (2000, 150), (0, 9)], 64, 512, 64, 2048, False, marks=requires_gpu),
        pytest.param([(9000, 3), (2000, 40)], 64, 512, 64, 2048, True, marks=requires_gpu),
        pytest.param([(9000, 3), (2000, 40)], 8, 512, 64, 2048, False, marks=requires_gpu),
        pytest.param([(9000, 1), (70, 20), (0, 9)], 128, 512, 64, None, False, marks=requires_gpu),
    ],
)
def test_latent_attention(device, dtype, shape, heads, rank, rotary, top_k, fp8):
    step = Step(shape)
    cache, angles = step.make_cache(rank + rotary, FP8_DTYPE if fp8 else dtype), step.make_cos_sin(rotary)
    q_absorbed, q = (torch.randn(step.tokens, heads, width).to(dtype) for width in (rank, 16 + rotary))
    selected = top_k and torch.full((step.tokens, top_k), 1 << 30, dtype=torch.int32)
    for row, keys in enumerate(step.visible_slots if top_k else ()):
        selected[row, : len(keys)] = keys[torch.randperm(len(keys))[:top_k]]
    actual, device_cache = pad_rows(q_absorbed, device), copy_strided(cache, device)
    backend = triton_attention.TritonMlaBackend(
        device_cache, heads, rank, top_k and selected.to(device), dtype
    )
    layer, scale = LayerCache(device_cache, None, backend.build(step.spans)), 2 * rank**-0.5
    assert layer.metadata in backend.get_capture_metadata(len(actual))
    backend.attend_latents(
        actual,
        pad_rows(q, device)[..., 16:],
        angles.to(device),
        pad_rows(step.positions, device),
        layer,
        scale,
    )
    layer = LayerCache(cache, None, mla.TorchMlaBackend(BLOCK, selected).build(step.spans))
    layer.metadata.backend.attend_latents(q_absorbed, q[..., 16:], angles, step.positions, layer, scale)
    torch.testing.assert_close(actual[: step.tokens].cpu(), q_absorbed, atol=TOLERANCE[dtype], rtol=0)


def make_small_integers(*shape):
    """Return values whose scores are exact in any dtype and summation order, and often tie."""
    return torch.randint(-2, 3, shape).float()


def make_rising_keys(tokens, width):
    """Return keys whose scores rise or fall by chunk, which causes the most and the fewest prunes."""
    return (torch.arange(tokens) // 20 % 16)[:, None].expand(tokens, width).float()


@pytest.mark.parametrize(
    "shape, heads, dim, top_k, round_scores, fill",
    [
        ([(300, 1), (9, 6), (2, 1)], 3, 24, 12, 1 << 12, make_small_integers),
        ([(150, 5), (250, 1)], 16, 16, 16, 256, make_rising_keys),
        ([(70, 1)], 2, 16, 20, 256, torch.zeros),
        pytest.param(
            [(40000, 1), (2000, 99), (9000, 6)],
            32,
            128,
            2048,
            1 << 20,
            make_small_integers,
            marks=requires_gpu,
        ),
        pytest.param([(40000, 9), (5, 1)], 32, 128, 2048, 1 << 16, make_rising_keys, marks=requires_gpu),
    ],
)
def test_indexer_selects_top_keys(device, dtype, shape, heads, dim, top_k, round_scores, fill):
    if dim == 128 and dtype == torch.float32:
        pytest.skip("slow to compile, and no model of this width runs in float32")
    step, rotary = Step(shape), dim // 4 * 2
    cache, angles = (
        step.make_cache(dim, FP8_DTYPE if fill is make_rising_keys else dtype, fill),
        step.make_cos_sin(rotary).round(),
    )
    q, gates = (
        make_small_integers(step.tokens, heads, dim).to(dtype),
        make_small_integers(step.tokens, heads).to(dtype),
    )
    expected = torch.zeros(step.tokens + PADDING, top_k, dtype=torch.int32)
    actual, device_cache = expected.to(device, copy=True), copy_strided(cache, device)
    metadata = gpu_indexer.TritonIndexerBackend(device_cache, top_k, step.window, round_scores).build(
        step.spans
    )
    q_padded, gates_padded, positions = (pad_rows(x, device) for x in (q, gates, step.positions))
    indexer.select_topk_slots(
        q_padded, gates_padded, angles.to(device), positions, LayerCache(device_cache, None, metadata), actual
    )
    layer = LayerCache(cache, None, indexer.TorchIndexerBackend(BLOCK).build(step.spans))
    indexer.select_topk_slots(q, gates, angles, step.positions, layer, expected)
    assert (metadata.num_rounds > 1) == (fill is make_rising_keys)
    for row, keys in enumerate(step.visible_slots):
        assert sorted(actual[row, : len(keys)].tolist()) == sorted(expected[row, : len(keys)].tolist())


def test_only_steps_that_fit_the_buffers_replay_a_graph(monkeypatch):
    monkeypatch.setattr(ragged, "LAYOUT_BUFFER_INTS", 400)
    cache = torch.empty(1, BLOCK, 16)
    indexer_backend = gpu_indexer.TritonIndexerBackend(cache, 16, 8000, 8192)
    mla_backend = triton_attention.TritonMlaBackend(cache, 4, 8, None, torch.float32)
    graphs = {(*indexer_backend.get_capture_metadata(1), *mla_backend.get_capture_metadata(1))}
    for shape, fits in ([(500, 8)], True), ([(1500, 12)], False), ([(7000, 1)], False):
        spans = Step(shape).spans
        assert ((indexer_backend.build(spans), mla_backend.build(spans)) in graphs) == fits


@pytest.mark.parametrize("to_cache", [False, True])
def test_copy_rows_kernel_matches_torch(device, dtype, to_cache):
    rows, cache = torch.randn(3, 40).to(dtype), torch.randn(5, 2, 40)[:, 1]
    blocks = torch.tensor([4, -1, 0], dtype=torch.int32)
    actual = rows.to(device, copy=True), copy_strided(cache, device)
    triton_hidden_state.copy_rows(*actual, blocks.to(device), to_cache)
    hidden_state.copy_rows(rows, cache, blocks, to_cache)
    torch.testing.assert_close([part.cpu() for part in actual], [rows, cache], atol=0, rtol=0)


def test_model_on_triton_kernels_matches_transformers(tmp_path, monkeypatch, device):
    if device.type == "cuda":
        pytest.skip("on a GPU, every model test uses the kernels")
    for module, name, replacement in [
        (mla, "store_latents", triton_cache.store_latents),
        (indexer, "store_index_keys", triton_cache.store_index_keys),
        (indexer, "create_indexer_metadata_builder", gpu_indexer.TritonIndexerBackend),
    ]:
        monkeypatch.setattr(module, name, replacement)

    def create_triton_backend(cache, heads, rank, top_k, dtype, max_tokens):
        selected = torch.zeros(max_tokens, top_k, dtype=torch.int32)
        return triton_attention.TritonMlaBackend(cache, heads, rank, selected, dtype)

    monkeypatch.setattr(mla, "create_mla_metadata_builder", create_triton_backend)
    save_mla_model(tmp_path, num_hidden_layers=2, index_topk=4, index_topk_pattern="FS")
    tokens = list(range(20, 29))
    logits = StandaloneModel(tmp_path, dtype="float32").compute_logits(tokens, num_decode_steps=1)
    torch.testing.assert_close(logits, compute_reference_logits(tmp_path, tokens), atol=2e-4, rtol=0)
