"""A fast, position-sensitive checksum of whole blocks. It detects corruption, and is not cryptographic."""

from functools import cache

import torch

from kvferry_kernels.kv_ops import triton_checksum as gpu


def compute_block_checksums(kv_cache: torch.Tensor, blocks: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """Return, for each of `blocks` in `kv_cache` [block, byte], the int64 sum of its words times odd weights.

    For slices that start `offset` bytes into a larger block, the checksums sum to that block's checksum.
    """
    words = kv_cache.view(torch.int32)
    if kv_cache.is_cuda:
        return gpu.compute_block_checksums(words, blocks, offset // 4)
    weights = _get_word_weights(offset // 4, words.shape[1])
    return torch.stack([torch.dot(words[block].long(), weights) for block in blocks.tolist()])


@cache
def _get_word_weights(first: int, count: int) -> torch.Tensor:
    hashed = torch.arange(first + 1, first + count + 1, dtype=torch.int32) * 0x2C1B3C6D
    return ((hashed ^ (hashed >> 15)) | 1).long()
