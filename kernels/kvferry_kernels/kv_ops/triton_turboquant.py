"""Device functions that write and read the page format of `turboquant`.

Codes are converted to float16 for the tensor cores by OR-ing them into the mantissa of a constant. Each
channel range of a packed word has a separate dot, so no code moves between threads.
"""

import triton
import triton.language as tl

from kvferry_kernels.kv_ops import turboquant

_LEVEL_COEFFICIENTS_3BIT = tl.constexpr(turboquant.LEVEL_COEFFICIENTS_3BIT)
_LEVEL_COEFFICIENTS_4BIT = tl.constexpr(turboquant.LEVEL_COEFFICIENTS_4BIT)
_EPSILON = tl.constexpr(turboquant.EPSILON)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def get_section_pointers(
    blocks: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tuple:
    """Return the pointers to `tokens` in each section, given the pointers `blocks`."""
    page = blocks + heads * (BLOCK_SIZE * (6 + DIM // 2 + DIM * BITS // 16))
    keys = page + 6 * BLOCK_SIZE
    values = keys + DIM // 2 * BLOCK_SIZE
    return (
        page.to(tl.pointer_type(tl.float32)) + 3 * tokens,
        (keys + tokens * (DIM // 2))[:, None],
        (values + tokens * (DIM // 4 if BITS == 4 else DIM // 8))[:, None],
        (values + DIM // 8 * BLOCK_SIZE + tokens * (DIM // 16))[:, None],
    )


@triton.jit
def quantize_and_store(
    sections: tl.tuple,
    mask: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotation_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """Quantize and store one token's `keys` and `values`, each [head, channel]."""
    DIM: tl.constexpr = keys.shape[1]
    minimum = tl.min(keys, 1)
    step = (tl.max(keys, 1) - minimum) / 255
    key_codes = ((keys - minimum[:, None]) / tl.maximum(step, _EPSILON)[:, None] + 0.5).to(tl.int32)

    # The first column of a Hadamard matrix is all ones, so that of the rotation holds the signs.
    values = _hadamard(values * tl.load(rotation_ptr + tl.arange(0, DIM) * DIM)[None, :], DIM // 2)
    mean_square = tl.sum(values * values, 1) / DIM
    normalized = values * tl.rsqrt(tl.maximum(mean_square, _EPSILON))[:, None]
    codes = tl.zeros(values.shape, tl.int32)
    for i in tl.static_range(2**BITS - 1):
        codes += normalized > tl.load(thresholds_ptr + i)
    levels = _compute_level((codes - (2**BITS - 1) / 2) / 8, BITS)
    scale = mean_square / tl.maximum(tl.sum(values * levels, 1) / DIM, _EPSILON)

    tl.store(sections[0], step, mask)
    tl.store(sections[0] + 1, minimum, mask)
    tl.store(sections[0] + 2, scale, mask)
    _store_words(sections[1], _pack_bits(key_codes, 2, 8), mask)
    nibbles = _pack_bits(codes, 4, 4)
    if BITS == 4:
        _store_words(sections[2], nibbles, mask)
    else:
        _store_words(sections[2], _pack_bits(nibbles & 0x3333, 2, 2), mask)
        _store_words(sections[3], _pack_bits(nibbles >> 2 & 0x1111, 4, 1), mask)


@triton.jit
def prepare_queries(q: tl.tensor) -> tuple[tl.tuple, tl.tuple]:
    """Return the queries for `compute_scores` and the zero accumulators for `accumulate_values`."""
    ROWS: tl.constexpr = q.shape[0]
    q = q.to(tl.float16)
    low, high = q.reshape(ROWS, 2, q.shape[1] // 2).permute(0, 2, 1).split()
    zeros = tl.zeros((ROWS, q.shape[1] // 4), tl.float32)
    return (low, high, tl.sum(q.to(tl.float32), 1)), (zeros, zeros, zeros, zeros)


@triton.jit
def compute_scores(q: tl.tuple, sections: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return the query-key dot products and the value scales."""
    # As one tile, the scales are loaded once per program instead of once per warp.
    scales = tl.load(sections[0][:, None] + tl.minimum(tl.arange(0, 4), 2)[None, :])
    even, odd = scales.reshape(scales.shape[0], 2, 2).split()
    step, value_scales = even.split()
    minimum, _ = odd.split()
    words = tl.load(sections[1] + tl.arange(0, q[0].shape[1])[None, :]).T
    # 0x6400 is 1024 in float16, where the lowest bit has the value 1.
    products = tl.dot(q[0], _extract_bits_as_fp16(words, 0, 0xFF, 0x6400))
    products = tl.dot(q[1], _extract_bits_as_fp16(words, 8, 0xFF, 0x6400), products)
    return products * step[None, :] + q[2][:, None] * (minimum - 1024 * step)[None, :], value_scales


@triton.jit
def accumulate_values(
    sums: tl.tuple, decay: tl.tensor, weights: tl.tensor, sections: tl.tuple, BITS: tl.constexpr
) -> tl.tuple:
    """Return `sums * decay + weights @ levels` for each quarter of the channels."""
    WIDTH: tl.constexpr = sums[0].shape[1]
    if BITS == 4:
        nibbles = tl.load(sections[2] + tl.arange(0, WIDTH)[None, :])
    else:
        pairs = (
            _unpack_bits(sections[2], WIDTH, 2, 2) & 0x33333333
            | (_unpack_bits(sections[3], WIDTH, 4, 1) & 0x11111111) << 2
        )
        nibbles = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    weights = weights.to(tl.float16)
    result = ()  # type: tl.tuple
    for i in tl.static_range(4):
        # 0x4800 is 8 in float16, where bit 4 has the value 1/8.
        x = _extract_bits_as_fp16(nibbles, 4 * i - 4, 0xF0, 0x4800) - (8 + (2**BITS - 1) / 16)
        result += (tl.dot(weights, _compute_level(x, BITS), sums[i] * decay[:, None]),)
    return result


@triton.jit
def concat_accumulators(sums: tl.tuple) -> tl.tensor:
    return concat_columns(concat_columns(sums[0], sums[1]), concat_columns(sums[2], sums[3]))


@triton.jit
def concat_columns(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _compute_level(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    COEFFICIENTS: tl.constexpr = _LEVEL_COEFFICIENTS_4BIT if BITS == 4 else _LEVEL_COEFFICIENTS_3BIT
    square = x * x
    return x * (COEFFICIENTS[0] + square * (COEFFICIENTS[1] + square * COEFFICIENTS[2]))


@triton.jit
def _extract_bits_as_fp16(
    words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, CONSTANT: tl.constexpr
) -> tl.tensor:
    """Return `words >> SHIFT & MASK | CONSTANT`, reinterpreted as float16."""
    if _INTERPRETED:
        words = words >> SHIFT if SHIFT >= 0 else words << -SHIFT
        return (words & MASK | CONSTANT).to(tl.float16, bitcast=True)
    else:
        code: tl.constexpr = _make_extract_bits_ptx(SHIFT, MASK, CONSTANT)
        return tl.inline_asm_elementwise(code, "=r,r", [words], tl.float16, is_pure=True, pack=2)


@triton.constexpr_function
def _make_extract_bits_ptx(shift: int, mask: int, constant: int) -> str:
    """Shift two 16-bit words with one instruction. The mask clears the bits that cross between them."""
    shift_instruction = f"{'shr' if shift >= 0 else 'shl'}.b32 $0, $1, {abs(shift)};"
    # 0xEA is the truth table of a & b | c.
    return f"{shift_instruction} lop3.b32 $0, $0, {mask * 0x10001}, {constant * 0x10001}, 0xEA;"


@triton.jit
def _hadamard(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Map each pair (a, b) at distance `STRIDE` to (a + b, a - b), and recurse with half the stride."""
    pairs = x.reshape(x.numel // (2 * STRIDE), 2, STRIDE)
    pairs = tl.sum(pairs, 1, keep_dims=True) - pairs * (2 * tl.arange(0, 2))[None, :, None]
    x = pairs.reshape(x.shape)
    if STRIDE > 1:
        x = _hadamard(x, STRIDE // 2)
    return x


@triton.jit
def _pack_bits(x: tl.tensor, PARTS: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    parts = x.reshape(x.shape[0], PARTS, x.shape[1] // PARTS)
    return tl.sum(parts << (SHIFT * tl.arange(0, PARTS))[None, :, None], 1)


@triton.jit
def _unpack_bits(ptrs: tl.tensor, WIDTH: tl.constexpr, PARTS: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """Load `WIDTH` words and invert `_pack_bits`. Each int32 holds two words, which are not yet masked."""
    columns = tl.arange(0, WIDTH // 2)[None, :]
    STORED: tl.constexpr = WIDTH // 2 // PARTS
    return tl.load(ptrs.to(tl.pointer_type(tl.int32)) + columns % STORED) >> columns // STORED * SHIFT


@triton.jit
def _store_words(ptrs: tl.tensor, words: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ptrs + tl.arange(0, words.shape[1])[None, :], words.to(tl.int16), mask[:, None])
