"""The Triton kernel of `checksum`."""

import torch
import triton
import triton.language as tl

_CHUNK_WORDS = 16384


def compute_block_checksums(words: torch.Tensor, blocks: torch.Tensor, first: int = 0) -> torch.Tensor:
    out = torch.zeros(len(blocks), dtype=torch.int64, device=words.device)
    num_words = words.shape[1]
    block_checksum_kernel[(len(blocks), triton.cdiv(num_words, _CHUNK_WORDS))](
        words, blocks, out, first, num_words, _CHUNK_WORDS, num_warps=16
    )
    return out


@triton.jit(do_not_specialize=["first"])
def block_checksum_kernel(
    words_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first: tl.tensor,
    NUM_WORDS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    block = tl.load(blocks_ptr + tl.program_id(0)).to(tl.int64)
    offsets = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    words = tl.load(words_ptr + block * NUM_WORDS + offsets, offsets < NUM_WORDS, other=0)
    hashed = (first + offsets + 1) * 0x2C1B3C6D
    weights = (hashed ^ (hashed >> 15)) | 1
    tl.atomic_add(
        out_ptr + tl.program_id(0), tl.sum(words.to(tl.int64) * weights.to(tl.int64)), sem="relaxed"
    )
