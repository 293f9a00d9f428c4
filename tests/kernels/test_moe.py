"""Tests of the mixture-of-experts kernels against the torch implementations."""

from dataclasses import fields, is_dataclass, replace
from unittest.mock import patch

import pytest
import torch

from kvferry_kernels.linear import ops as linear
from kvferry_kernels.linear import triton_backend as gpu_linear
from kvferry_kernels.linear import triton_grouped_matmul
from kvferry_kernels.linear.weights import FP8_DTYPE, LinearWeight, NormWeight, dequantize
from kvferry_kernels.math_utils import ceil_div
from kvferry_kernels.moe import ops as moe
from kvferry_kernels.moe import triton_backend as gpu_moe
from kvferry_kernels.moe import triton_routing as gpu_routing
from kvferry_kernels.moe.routing import MoeRoutingConfig, MoeWeights, select_experts
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs
from tests.support.tensors import assert_rows_close

WEIGHT_FORMATS = [
    "unquantized",
    "per-channel",
    "block-scaled",
    "nvfp4",
    "per-channel weight-only",
    "block-scaled weight-only",
]
ON_GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if ON_GPU else torch.float16


def copy_to_device(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if isinstance(value, tuple):
        return tuple(copy_to_device(part, device) for part in value)
    if is_dataclass(value):
        return replace(
            value, **{f.name: copy_to_device(getattr(value, f.name), device) for f in fields(value) if f.init}
        )
    return value


def make_weight(rows, columns, weight_format):
    if weight_format == "nvfp4":
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = (torch.rand(rows, columns // 16) * 448).to(FP8_DTYPE)
        return LinearWeight(codes, (torch.rand(rows) + 0.5) / (800 * columns**0.5), None, scales)
    data = (torch.randn(rows, columns) / columns**0.5).to(HALF)
    if weight_format == "unquantized":
        return LinearWeight(data)
    data, scale = linear.quantize_fp8_per_row(data)
    if "block-scaled" in weight_format:
        scale = scale[:, None] * (torch.rand(rows, ceil_div(columns, 128)) + 0.5)
    return LinearWeight(data, scale, is_weight_only="weight-only" in weight_format)


def make_experts(
    routing, count, local_experts, hidden=16, intermediate=16, weight_format="unquantized", shared=None
):
    router = (torch.randn(count + (shared == "gated"), hidden) / hidden**0.5 * 64).round().to(HALF) / 64
    router[:, 0] = torch.arange(len(router)) / 4096  # Signed sums of a row are exact, and never tie.
    bias = torch.randn(count) / 4 - 0.5 if routing.sigmoid else None
    mlp = (
        (make_weight(2 * 16, hidden, weight_format), make_weight(hidden, 16, weight_format))
        if shared
        else None
    )
    gate_up, down = (
        make_weight(len(local_experts) * 2 * intermediate, hidden, weight_format),
        make_weight(len(local_experts) * hidden, intermediate, weight_format),
    )
    return MoeWeights(routing, count, router, bias, local_experts, gate_up, down, mlp)


@pytest.mark.parametrize(
    ("routing", "count"),
    [
        (MoeRoutingConfig(8), 128),
        (MoeRoutingConfig(10, normalize=False), 60),
        (MoeRoutingConfig(8, True, True, 2.5, 8, 4), 256),
        (MoeRoutingConfig(3, True, False, 1.5, 5, 2), 15),
    ],
)
def test_routing(device, routing, count):
    experts, logits = make_experts(routing, count, range(2, count - 3)), torch.randn(4, count) * 2
    expert_ids, weights = select_experts(logits, experts.bias, routing)
    topk = gpu_routing.select_experts(logits.to(device), copy_to_device(experts, device))
    assert (
        topk.expert_ids.tolist()
        == (expert_ids - 2).where((expert_ids >= 2) & (expert_ids < count - 3), -1).tolist()
    )
    assert_rows_close(topk.weights, weights)


def test_padding_tokens_choose_distinct_experts(device):
    experts = make_experts(MoeRoutingConfig(3), 6, range(6))
    logits = torch.tensor([[torch.nan] * 6, [torch.inf, -torch.inf] * 3], device=device)
    for expert_ids in gpu_routing.select_experts(logits, copy_to_device(experts, device)).expert_ids.tolist():
        assert len(set(expert_ids) & set(range(6))) == 3


@pytest.mark.parametrize("tokens", [2, 9])
def test_padding_reads_no_expert(device, tokens):
    experts = make_experts(MoeRoutingConfig(2), 16, range(16))
    x, norm = torch.randn(tokens, 16).sign().to(HALF), NormWeight(torch.ones(16), 1e-6)
    slots, out = torch.arange(tokens, dtype=torch.int32), torch.zeros_like(x)
    slots[-1] = -1
    on_device = copy_to_device((x, norm, experts, out, slots), device)
    gpu_moe.fused_moe(*on_device)
    moe.fused_moe(x, norm, experts, out)
    assert_rows_close(on_device[3][:-1], out[:-1], 0.02)
    assert not on_device[3][-1].any()


def test_expert_assignments_of_a_large_batch(device):
    expert_ids = (torch.rand(1300, 6).argsort(1)[:, :5] - 1).int()
    assignments = gpu_routing.group_tokens_by_expert(expert_ids.to(device), 5, 6)
    for expert, (pairs, count) in enumerate(zip(assignments.pairs, assignments.counts, strict=True)):
        assert pairs[:count].tolist() == (expert_ids.flatten() == expert).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("tokens", [1, 2, 9, 70, 300, 2500] if ON_GPU else [1, 9])
@pytest.mark.parametrize(
    ("weight_format", "shared"),
    list(zip(WEIGHT_FORMATS, ["gated", None, None, "ungated", None, "ungated"], strict=True)),
)
def test_layer(device, monkeypatch, tokens, weight_format, shared):
    monkeypatch.setattr(gpu_linear, "is_hopper", lambda: True)
    count, hidden, intermediate = (32, 400, 272) if ON_GPU else (4, 144 if tokens > 1 else 32, 16)
    experts = make_experts(
        MoeRoutingConfig(3), count, range(1, count), hidden, intermediate, weight_format, shared
    )
    # With inputs of equal magnitude and a unit norm weight, both sides get equal logits and experts.
    x, norm = torch.randn(tokens, hidden).sign().to(HALF) * 3, NormWeight(torch.ones(hidden), 1e-6)
    out = (torch.randn(tokens, hidden) / 100).to(HALF)
    device_x, device_out = copy_to_device((x, out), device)
    gpu_moe.fused_moe(device_x, copy_to_device(norm, device), copy_to_device(experts, device), device_out)
    moe.fused_moe(x, norm, experts, out)
    assert_rows_close(device_out, out, 0.15 if experts.down.quantizes_input else 0.02)


@pytest.mark.skipif(not ON_GPU, reason="only a GPU starts a kernel before the last has ended")
@pytest.mark.parametrize("tokens", [1, 4, 64])
def test_cuda_graph_of_layers_has_no_race(device, tokens):
    """Use Qwen3-30B-A3B's dimensions, where a launch has more programs than can run concurrently."""
    experts = copy_to_device(
        make_experts(MoeRoutingConfig(8), 128, range(128), 2048, 768, "per-channel"), device
    )
    norm, start = (
        NormWeight(torch.ones(2048, device=device), 1e-6),
        torch.randn(tokens, 2048).to(device, HALF),
    )
    expected, x, graph = start.clone(), start.clone(), torch.cuda.CUDAGraph()
    with patch.dict(get_pdl_kwargs(), launch_pdl=False):
        for _ in range(8):
            gpu_moe.fused_moe(expected, norm, experts, expected)
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        for _ in range(8):
            gpu_moe.fused_moe(x, norm, experts, x)
    for _ in range(50):
        x.copy_(start)
        graph.replay()
        assert torch.equal(x, expected)


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
@pytest.mark.parametrize("tokens", [5, 20, 40, 200])
def test_each_tile_is_exact(device, weight_format, tokens):
    """The inputs are already quantized, so only the summation order differs from the reference."""
    weight, x = make_weight(3 * 40, 272, weight_format), torch.randn(3 * tokens, 272).to(HALF)
    x, scale = linear.quantize_fp8_per_row(x) if weight.quantizes_input else (x, None)
    expert_ids = torch.randint(2, (len(x), 1), dtype=torch.int32) * 2  # Expert 1 has no tokens.
    assignments = gpu_routing.group_tokens_by_expert(expert_ids.to(device), 3, 3)
    out = torch.empty(len(x), 40, device=device)
    triton_grouped_matmul.launch_grouped_matmul(
        *copy_to_device((x, scale, weight), device), None, out, False, assignments
    )
    all_outputs = (x.float() * (scale[:, None] if weight.quantizes_input else 1) @ dequantize(weight).T).view(
        len(x), 3, 40
    )
    assert_rows_close(out, all_outputs[range(len(x)), expert_ids[:, 0]], 5e-3)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS[3:5])
def test_weight_only_dense_mlp(device, tokens, weight_format):
    gate_up = replace(make_weight(2 * 16, 48, weight_format), bias=torch.randn(32).to(HALF))
    arguments = (
        torch.randn(tokens, 48).to(HALF),
        NormWeight(torch.randn(48), 0.1),
        gate_up,
        make_weight(48, 16, weight_format),
    )
    actual = gpu_linear.gated_mlp(*copy_to_device(arguments, device), None, "gelu_tanh")
    assert_rows_close(actual, linear.gated_mlp(*arguments, None, "gelu_tanh"), 0.02)
