"""The Triton kernels of `sampling.ops`."""

import torch
import triton
import triton.language as tl

_CHUNK_SIZE = 4096
_MIN_LOGIT = tl.constexpr(-3.0e38)


def apply_token_bitmask(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    vocab_size = logits.shape[1]
    token_bitmask_kernel[(len(rows), triton.cdiv(vocab_size, _CHUNK_SIZE))](
        logits, rows, masks, vocab_size, masks.shape[1], _CHUNK_SIZE
    )


def compute_logit_thresholds(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    out = torch.empty(len(logits), dtype=torch.float32, device=logits.device)
    logit_threshold_kernel[(len(logits),)](
        logits, settings, out, logits.shape[1], 2 * _CHUNK_SIZE, num_warps=32
    )
    return out


def sample_tokens(
    logits: torch.Tensor, settings: torch.Tensor, keys: torch.Tensor, cutoff: torch.Tensor | None
) -> torch.Tensor:
    rows, vocab_size = logits.shape
    chunks = triton.cdiv(vocab_size, _CHUNK_SIZE)
    scores = torch.empty(rows, chunks, dtype=torch.float32, device=logits.device)
    ids = torch.empty_like(scores, dtype=torch.int32)
    tokens = ids.new_empty(rows)
    gumbel_sample_kernel[(rows, chunks)](
        logits, settings, keys, cutoff, scores, ids, vocab_size, _CHUNK_SIZE, num_warps=8
    )
    argmax_chunks_kernel[(rows,)](scores, ids, tokens, chunks, vocab_size, num_warps=1)
    return tokens


@triton.jit
def token_bitmask_kernel(
    logits_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    words = tl.load(masks_ptr + tl.program_id(0) * WORDS + ids // 32, ids < VOCAB)
    ptrs = logits_ptr + tl.load(rows_ptr + tl.program_id(0)).to(tl.int64) * VOCAB + ids
    allowed = (words >> (ids % 32)) & 1 == 1
    tl.store(ptrs, tl.where(allowed, tl.load(ptrs, ids < VOCAB), float("-inf")), ids < VOCAB)


@triton.jit
def _load_chunk(row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, CHUNK)
    return tl.load(row + ids, ids < VOCAB, other=float("-inf")).to(tl.float32)


@triton.jit
def logit_threshold_kernel(
    logits_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    out_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = logits_ptr + tl.program_id(0).to(tl.int64) * VOCAB
    settings = settings_ptr + tl.program_id(0) * 4
    temperature, top_k = tl.load(settings), tl.load(settings + 1)
    top_p, min_p = tl.load(settings + 2), tl.load(settings + 3)
    cutoff = tl.full((), float("-inf"), tl.float32)
    if temperature > 0:
        maxima = tl.full((CHUNK,), _MIN_LOGIT, tl.float32)
        minima = -maxima
        for start in range(0, VOCAB, CHUNK):
            x = _load_chunk(row, start, VOCAB, CHUNK)
            maxima = tl.maximum(maxima, x)
            minima = tl.where(x > _MIN_LOGIT, tl.minimum(minima, x), minima)
        max_logit, cutoff = tl.max(maxima), tl.min(minima)
        if top_k > 0:
            cutoff = _bisect_threshold(row, cutoff, max_logit, 0.0, top_k, VOCAB, CHUNK)
        if top_p < 1:
            mass, _, _ = _sum_mass_above(row, cutoff, max_logit, 1 / temperature, VOCAB, CHUNK)
            cutoff = _bisect_threshold(row, cutoff, max_logit, 1 / temperature, top_p * mass, VOCAB, CHUNK)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, max_logit + temperature * tl.log(min_p))
    tl.store(out_ptr + tl.program_id(0), cutoff)


@triton.jit
def _bisect_threshold(
    row: tl.tensor,
    low: tl.tensor,
    max_logit: tl.tensor,
    inverse_temperature: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Return the highest logit t >= `low` for which the weights of the logits >= t reach `target`."""
    high = max_logit
    while low < high:
        middle = 0.5 * low + 0.5 * high
        mass, above, below = _sum_mass_above(
            row, tl.where(middle > low, middle, high), max_logit, inverse_temperature, VOCAB, CHUNK
        )
        low = tl.where(mass >= target, above, low)
        high = tl.where(mass >= target, high, below)
    return low


@triton.jit
def _sum_mass_above(
    row: tl.tensor,
    pivot: tl.tensor,
    max_logit: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the total weight and the minimum of the logits >= `pivot`, and the maximum of the others.

    If `inverse_temperature` is 0, each logit has weight 1.
    """
    mass = tl.zeros((CHUNK,), tl.float32)
    below = tl.full((CHUNK,), _MIN_LOGIT, tl.float32)
    above = -below
    for start in range(0, VOCAB, CHUNK):
        x = _load_chunk(row, start, VOCAB, CHUNK)
        kept = x >= pivot
        mass += tl.where(kept, tl.exp((tl.maximum(x, pivot) - max_logit) * inverse_temperature), 0.0)
        above = tl.where(kept, tl.minimum(above, x), above)
        below = tl.where(kept, below, tl.maximum(below, x))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _hash_uint32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return x ^ (x >> 16)


@triton.jit
def gumbel_sample_kernel(
    logits_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    cutoff_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, start = tl.program_id(0), tl.program_id(1) * CHUNK
    x = _load_chunk(logits_ptr + row.to(tl.int64) * VOCAB, start, VOCAB, CHUNK)
    temperature = tl.load(settings_ptr + row * 4)
    if temperature > 0:
        if cutoff_ptr is not None:
            x = tl.where(x < tl.load(cutoff_ptr + row), float("-inf"), x)
        key_a, key_b = (
            tl.load(keys_ptr + 2 * row).to(tl.uint32),
            tl.load(keys_ptr + 2 * row + 1).to(tl.uint32),
        )
        bits = _hash_uint32(_hash_uint32((start + tl.arange(0, CHUNK)).to(tl.uint32) ^ key_a) + key_b)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # The winning uniforms are tiny and 1 - u would round them away, so use the series of -log(1 - u).
        series = uniform * (1 + uniform * (0.5 + uniform / 3))
        x -= temperature * tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))
    score, index = tl.max(x, 0, return_indices=True)
    offset = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores_ptr + offset, score)
    tl.store(ids_ptr + offset, start + index)


@triton.jit
def argmax_chunks_kernel(
    scores_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    CHUNKS: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    first = tl.program_id(0) * CHUNKS
    chunks = tl.arange(0, triton.next_power_of_2(CHUNKS))
    best = tl.argmax(tl.load(scores_ptr + first + chunks, chunks < CHUNKS, other=float("-inf")), 0)
    # Clamping keeps the id inside the vocabulary even if the logits are NaN.
    token = tl.load(ids_ptr + first + tl.minimum(best, CHUNKS - 1))
    tl.store(tokens_ptr + tl.program_id(0), tl.minimum(token, VOCAB - 1))
