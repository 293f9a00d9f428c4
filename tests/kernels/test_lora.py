import pytest
import torch

from kvferry_kernels.linear import lora
from kvferry_kernels.linear import triton_lora as gpu_lora
from kvferry_kernels.linear.lora_weights import LoraLayerWeights, LoraMapping
from tests.support.tensors import assert_rows_close


@pytest.mark.parametrize(
    ("rows", "depth", "widths", "rank"),
    [(1, 1100, (40,), 8), (21, 96, (136, 24, 24), 16), (260, 160, (72, 72), 24)],
)
def test_each_row_uses_its_adapter(device, dtype, rows, depth, widths, rank):
    x, y = torch.randn(rows, depth).to(dtype), torch.randn(rows, sum(widths)).to(dtype)
    lora_a = (torch.randn(3, len(widths) * rank, depth) / depth**0.5).to(dtype)
    lora_b = (torch.randn(3, sum(widths), rank) / rank**0.5).to(dtype)
    slots = torch.randint(-1, 3, (rows + 5,), dtype=torch.int32)
    slots[0], slots[64:128] = 2, -1
    expected, actual = y.clone(), y.to(device, copy=True)
    lora.add_lora(x, LoraLayerWeights(lora_a, lora_b, widths, LoraMapping(slots)), expected)
    device_weights = LoraLayerWeights(lora_a.to(device), lora_b.to(device), widths, LoraMapping())
    gpu_lora.add_lora(x.to(device), device_weights, slots.to(device), actual)
    assert_rows_close(actual, expected)
    without_adapter = slots[:rows] < 0
    assert torch.equal(actual.cpu()[without_adapter], y[without_adapter]) and not torch.equal(
        expected[0], y[0]
    )
