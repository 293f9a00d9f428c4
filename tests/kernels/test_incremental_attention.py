import random
from array import array

import pytest
import torch

from kvferry_kernels.attention.incremental import IncrementalAttention
from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.attention.torch_backend import TorchAttentionBackend
from kvferry_kernels.attention.triton_backend import TritonAttentionBackend
from kvferry_kernels.kv_ops import checksum
from kvferry_kernels.kv_ops import triton_checksum as gpu_checksum
from kvferry_kernels.math_utils import ceil_div
from tests.kernels.test_attention import BLOCK_SIZE, compute_reference_attention
from tests.support.tensors import assert_rows_close


@pytest.mark.parametrize(("tokens", "start"), [(1, 0), (3, 14), (70, 5)])
@pytest.mark.parametrize("use_triton", [False, True])
def test_passes_in_any_order_match_reference(device, dtype, tokens, start, use_triton):
    device = device if use_triton else "cpu"
    table = random.Random(0).sample(range(30), 30)
    history, tail = table[:25], table[25 : 25 + ceil_div(start + tokens, BLOCK_SIZE)]
    cache, q = (
        torch.randn(30, 2, 2, BLOCK_SIZE, 64).to(device, dtype),
        torch.randn(tokens, 4, 64).to(device, dtype),
    )
    cache[tail[-1], ..., (start + tokens - 1) % BLOCK_SIZE + 1 :, :] = torch.nan
    backend = (
        TritonAttentionBackend(cache, 4, dtype, tokens)
        if use_triton
        else TorchAttentionBackend(cache, 4, dtype)
    )
    attention = IncrementalAttention(q, 0.2, backend)
    attention.attend_blocks(cache, history[:0:-1])
    attention.attend_blocks(cache, tail, start)
    attention.attend_blocks(cache, history[:1])
    span = QuerySpan(array("i", history + tail), len(history) * BLOCK_SIZE + start, tokens)
    assert_rows_close(attention.get_output(), compute_reference_attention(q, cache, [span], 0.2))


def test_block_matching_the_last_query_scores_highest(device):
    cache, q = torch.randn(6, 2, 2, BLOCK_SIZE, 64, device=device), torch.randn(2, 4, 64, device=device)
    cache[4, 0, 1, 7], cache[2, 0, 1, 7] = q[1, 3], q[0, 3]
    scores = IncrementalAttention(q, 0.2, None).score_blocks(cache, torch.tensor([2, 5, 4, 0], device=device))
    assert scores.argmax() == 2


def test_slice_checksums_sum_to_the_block_checksum(device):
    kv_cache = torch.randint(256, (2, 3 * 4096), dtype=torch.uint8)
    block_checksum, slices = (
        checksum.compute_block_checksums(kv_cache, torch.tensor([1])),
        kv_cache.view(6, -1),
    )
    assert block_checksum == sum(
        checksum.compute_block_checksums(slices, torch.tensor([3 + i]), i * 4096) for i in range(3)
    )
    words, index = slices.view(torch.int32).to(device), torch.arange(3, 6, device=device)
    assert (
        block_checksum
        == sum(
            gpu_checksum.compute_block_checksums(words, index[i : i + 1], i * 1024) for i in range(3)
        ).cpu()
    )
