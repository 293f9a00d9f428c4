"""Tests of the gated delta rule against its token-by-token definition, with state cached between steps."""

import random
from array import array

import pytest
import torch
from torch.nn import functional

from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.gated_delta.common import GatedDeltaShape, GatedDeltaWeights
from kvferry_kernels.gated_delta.ops import gated_delta_rule
from kvferry_kernels.gated_delta.torch_backend import TorchDeltaBackend
from kvferry_kernels.gated_delta.triton_backend import TritonDeltaBackend
from tests.support.tensors import assert_rows_close

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
PADDING = 3


def compute_reference(rows, weights, shape):
    """Return the outputs of one whole sequence, from `rows` of [qkvz | b | a]."""
    heads = shape.num_value_heads
    qkv, z, b, a = rows.double().split([sum(shape.qkv_sizes), shape.qkv_sizes[2], heads, heads], 1)
    padded = functional.pad(qkv.T, (shape.taps - 1, 0))
    conv_out = functional.silu(functional.conv1d(padded, weights.conv.double(), groups=len(padded))).T
    q, k, v = conv_out.split(shape.qkv_sizes, 1)
    q, k = (x.unflatten(1, (-1, shape.key_dim)).repeat_interleave(shape.group, 1) for x in (q, k))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decay = (-weights.a_log.exp() * functional.softplus(a + weights.dt_bias)).exp()
    state, results = torch.zeros(heads, shape.value_dim, shape.key_dim).double(), []
    for t, values in enumerate(v.view(len(v), heads, -1, 1)):
        state = state * decay[t, :, None, None]
        state += b[t, :, None, None].sigmoid() * (values - state @ k[t, :, :, None]) * k[t, :, None]
        results.append((state @ q[t, :, :, None])[..., 0] / shape.key_dim**0.5)
    normed = torch.rms_norm(
        torch.stack(results), (shape.value_dim,), weights.norm_weight.double(), weights.eps
    )
    return normed.flatten(1) * functional.silu(z)


class StepRunner:
    """Runs spans of sequences, and checks each output and that exactly the expected blocks are written."""

    def __init__(self, shape, block_size, dtype, device=None):
        self.shape, self.block_size, self.dtype, self.device = shape, block_size, dtype, device
        heads = shape.num_value_heads
        conv = torch.randn(sum(shape.qkv_sizes), 1, shape.taps).to(dtype) / 2
        self.weights = GatedDeltaWeights(
            conv, torch.randn(heads), torch.linspace(-7, 0, heads), torch.rand(shape.value_dim) + 0.5, 1e-6
        )
        self.cache = torch.full((64, 2, shape.key_heads, shape.state_size), torch.nan, device=device)[:, 1]
        self.backend = (
            TritonDeltaBackend(device, dtype, block_size, 4096)
            if device
            else TorchDeltaBackend(block_size, shape.taps)
        )

    def make_rows(self, count):
        return torch.randn(
            count, sum(self.shape.qkv_sizes) + self.shape.qkv_sizes[2] + 2 * self.shape.num_value_heads
        )

    def run(self, *items):
        """Run one step. An item is (the sequence's rows up to the span's end, table, start, draft count)."""
        spans = [
            QuerySpan(array("i", table), start, len(rows) - start, drafts)
            for rows, table, start, drafts in items
        ]
        inputs = torch.cat([rows[start:] for rows, _, start, _ in items]).to(self.dtype)
        count, before = len(inputs), self.cache.clone()
        inputs = (
            functional.pad(inputs, (0, 0, 0, PADDING), value=torch.nan).to(self.device)
            if self.device
            else inputs
        )
        qkvz, ba = (part.contiguous() for part in inputs.tensor_split([-2 * self.shape.num_value_heads], 1))
        weights = GatedDeltaWeights(*(w.to(self.device) for w in self.weights[:4]), self.weights.eps)
        layer = LayerCache(self.cache, None, self.backend.build(spans))
        out = gated_delta_rule(qkvz, ba, weights, self.shape, layer)
        expected = [
            compute_reference(rows.to(self.dtype), self.weights, self.shape)[start:]
            for rows, _, start, _ in items
        ]
        assert_rows_close(out[:count], torch.cat(expected), TOLERANCE[self.dtype])
        assert not out[count:].any()
        size = self.block_size
        expected_blocks = {
            s.block_table[p // size]
            for s in spans
            for p in range(s.start, s.start + s.length - s.num_draft_tokens)
        } - {-1}
        changed = (before.view(torch.int32) != self.cache.view(torch.int32)).flatten(1).any(1)
        assert set(changed.nonzero().flatten().tolist()) == expected_blocks


def check_snapshots_and_drafts(runner):
    size = runner.block_size
    a, b = runner.make_rows(2 * size + 24), runner.make_rows(size + 8)
    runner.run((a[: 2 * size + 5], [-1, 0, 1], 0, 0), (b[:1], [2], 0, 0))
    branch = torch.cat([a[: 2 * size], runner.make_rows(2)])
    rejected = torch.cat([a[: 2 * size + 6], runner.make_rows(3)])
    runner.run(
        (rejected, [-1, 0, 1], 2 * size + 5, 3), (b[: size - 1], [2], 1, 0), (branch, [-1, 0, 3], 2 * size, 1)
    )
    runner.run((a, [-1, 0, 1], 2 * size + 6, 5), (b[: size + 1], [2, 4], size - 1, 0))
    runner.run((a, [-1, -1, 1], len(a) - 5, 0), (b, [2, 4], size + 1, 0), (b[: size + 2], [2, 5], size, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_backend(dtype):
    check_snapshots_and_drafts(StepRunner(GatedDeltaShape(2, 3, 16, 32, 4), 48, dtype))


def test_triton_backend(device, dtype):
    if device.type == "cpu" and dtype != torch.float32:
        pytest.skip("the interpreter takes seconds for each type")
    shapes = [GatedDeltaShape(2, 2, 32, 16, 3)]
    if dtype.itemsize == 2:
        shapes += [GatedDeltaShape(1, 2, 16, 64, 4), GatedDeltaShape(4, 3, 128, 128, 4)]
    for shape in shapes:
        check_snapshots_and_drafts(StepRunner(shape, 24 if device.type == "cpu" else 200, dtype, device))


@pytest.mark.parametrize("use_triton", [False, True])
def test_repeated_token_is_numerically_stable(device, use_triton):
    """Equal keys, beta near 1 and no decay give the worst-conditioned triangular system."""
    runner = StepRunner(GatedDeltaShape(1, 1, 16, 16, 4), 256, torch.float16, device if use_triton else None)
    rows = runner.make_rows(1).repeat(130, 1)
    rows[:, -2] = 9
    runner.run((rows, [0], 0, 0))


@pytest.mark.parametrize("seed", range(6))
def test_random_splits_into_steps(device, seed):
    rng = random.Random(seed)
    runner = StepRunner(
        GatedDeltaShape(1, 2, 16, 16, rng.randint(2, 5)),
        16,
        torch.float32,
        device if device.type == "cuda" else None,
    )
    rows, num_computed = [runner.make_rows(120) for _ in range(3)], [0, 0, 0]
    for _ in range(5):
        items = []
        for i in rng.sample(range(3), rng.randint(1, 3)):
            end, drafts = num_computed[i] + rng.choice([1, 1, 2, 15, 24]), rng.choice([0, 0, 1, 20])
            allocated = {(num_computed[i] - 1) // 16, (end - 1) // 16, rng.randrange(8)}
            table = [10 * i + block if block in allocated else -1 for block in range(10)]
            items.append(
                (torch.cat([rows[i][:end], runner.make_rows(drafts)]), table, num_computed[i], drafts)
            )
            num_computed[i] = end
        runner.run(*items)
