"""The TurboQuant KV format: affine 8-bit keys, and rotated values in 3 or 4 bits.

A value vector is multiplied by fixed signs and a Hadamard matrix, which makes its channels nearly
Gaussian, and each channel is rounded to a Lloyd-Max level. Attention is linear in the values, so it runs on
the rotated values and only its output needs the inverse rotation. Each key or value has one scale, so a
kernel can multiply raw codes and apply the scale to the score or the attention weight.

A layer's cache is int16 [block, 1, head, token, word]. The last two axes only give the size of a
page, which holds these sections, each for all of its tokens:

  key step, key minimum, value scale    three float32
  key codes                             dim / 2 words
  value codes, or their low two bits    dim / 4 words, or dim / 8
  their third bit                       none, or dim / 16

Word i of n holds channels i, i + n and so on, so a shift and a mask extract consecutive channels.
"""

import random
from functools import cache
from typing import NamedTuple

import torch

STORAGE_DTYPE = torch.int16
HEAD_DIMS = (64, 128, 256)
VALUE_BITS = {"turboquant_k8v4": 4, "turboquant_k8v3": 3}
# Code i represents ax + bx^3 + cx^5, at x = (i - the middle code) / 8. That is cheaper on a GPU than
# a table, and its squared error on a normal variable is within 0.2% of that of the exact levels.
LEVEL_COEFFICIENTS_3BIT = (3.92543, 2.45160, 14.30405)
LEVEL_COEFFICIENTS_4BIT = (2.10153, 0.06646, 0.96901)
EPSILON = 1e-30


class TurboQuantTables(NamedTuple):
    rotation: torch.Tensor  # orthogonal up to a factor that makes its entries powers of two
    inverse: torch.Tensor
    levels: torch.Tensor
    thresholds: torch.Tensor


class TurboQuantFormat(NamedTuple):
    dim: int
    value_bits: int

    @property
    def section_sizes(self) -> list[int]:
        """The words per token in each section."""
        values = [self.dim // 4] if self.value_bits == 4 else [self.dim // 8, self.dim // 16]
        return [6, self.dim // 2, *values]

    @property
    def words_per_token(self) -> int:
        return sum(self.section_sizes)

    def get_tables(self, device: torch.device, dtype: torch.dtype = torch.float32) -> TurboQuantTables:
        return _build_tables(self, device, dtype)

    def quantize_and_store(self, cache: torch.Tensor, slots: torch.Tensor, kv: torch.Tensor) -> None:
        """Quantize `kv` [token, key or value, head, channel], and write it to `slots` of `cache`."""
        keys, values = kv.float().unbind(1)
        minimum, maximum = keys.aminmax(dim=-1, keepdim=True)
        step = (maximum - minimum) / 255
        key_codes = ((keys - minimum) / step.clamp_min(EPSILON) + 0.5).int()

        tables = self.get_tables(cache.device)
        values = values @ tables.rotation
        mean_square = values.square().mean(-1, keepdim=True)
        codes = torch.bucketize(
            values * mean_square.clamp_min(EPSILON).rsqrt(), tables.thresholds, out_int32=True
        )
        # Rounding shrinks a vector. This scale restores the length of its projection onto the original.
        scale = mean_square / (values * tables.levels[codes]).mean(-1, keepdim=True).clamp_min(EPSILON)
        nibbles = _pack_bits(codes, 4, 4)
        planes = [nibbles]
        if self.value_bits == 3:
            planes = [_pack_bits(nibbles & 0x3333, 2, 2), _pack_bits(nibbles >> 2 & 0x1111, 4, 1)]

        parts = (
            torch.cat([step, minimum, scale], -1).view(STORAGE_DTYPE),
            _pack_bits(key_codes, 2, 8),
            *planes,
        )
        block_size = cache.shape[3]
        for section, part in zip(self._split_sections(cache), parts, strict=True):
            section[slots // block_size, :, slots % block_size] = part.to(STORAGE_DTYPE)

    def dequantize(self, cache: torch.Tensor) -> torch.Tensor:
        """Return an unquantized float32 cache, whose values are still rotated."""
        scales, key_words, nibbles, *third_bits = self._split_sections(cache)
        step, minimum, scale = scales.view(torch.float32).split(1, -1)
        if third_bits:
            nibbles = _unpack_bits(nibbles, 2, 2, 0x3333) | _unpack_bits(third_bits[0], 4, 1, 0x1111) << 2
        codes = _unpack_bits(nibbles, 4, 4, 15).int()
        levels = self.get_tables(cache.device).levels.index_select(0, codes.view(-1)).view(codes.shape)
        keys = _unpack_bits(key_words, 2, 8, 255).float().mul_(step).add_(minimum)
        return torch.stack([keys, levels.mul_(scale)], 1)

    def apply_inverse_rotation(self, out: torch.Tensor) -> torch.Tensor:
        """Undo the rotation in attention's output, [token, head * channel]."""
        return (out.reshape(-1, self.dim) @ self.get_tables(out.device, out.dtype).inverse).view(out.shape)

    def _split_sections(self, cache: torch.Tensor) -> list[torch.Tensor]:
        """Return a view [block, head, token, word] of each section."""
        block_size = cache.shape[3]
        sections = cache[:, 0].flatten(2).split([block_size * words for words in self.section_sizes], 2)
        return [section.unflatten(2, (block_size, -1)) for section in sections]


_FORMATS_BY_SIZE = {
    f.words_per_token: f
    for f in (TurboQuantFormat(dim, bits) for dim in HEAD_DIMS for bits in VALUE_BITS.values())
}


def get_turboquant_format(cache: torch.Tensor) -> TurboQuantFormat | None:
    """Return the format of `cache`, or None if it is not TurboQuant. Each format has a unique size."""
    return _FORMATS_BY_SIZE[cache.shape[4]] if cache.dtype == STORAGE_DTYPE else None


def get_cache_format(cache: torch.Tensor) -> tuple[int, int]:
    """Return the head size of `cache`, and the bits per value code, which is 0 unless it is TurboQuant."""
    return get_turboquant_format(cache) or (cache.shape[4], 0)


@cache
def _build_tables(kv_format: TurboQuantFormat, device: torch.device, dtype: torch.dtype) -> TurboQuantTables:
    rng, order = random.Random(0), kv_format.dim.bit_length() - 1
    matrix = torch.ones(1, 1)
    for _ in range(order):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    # Stored blocks depend on these signs, and only `random()` is stable across Python versions.
    matrix *= torch.tensor([[1.0 if rng.random() < 0.5 else -1.0] for _ in range(kv_format.dim)])
    factor = 2 ** (order // 2)

    a, b, c = LEVEL_COEFFICIENTS_4BIT if kv_format.value_bits == 4 else LEVEL_COEFFICIENTS_3BIT
    x = (torch.arange(2**kv_format.value_bits) - (2**kv_format.value_bits - 1) / 2) / 8
    levels = a * x + b * x**3 + c * x**5
    tables = matrix / factor, matrix.T * (factor / kv_format.dim), levels, (levels[1:] + levels[:-1]) / 2
    return TurboQuantTables(*(table.contiguous().to(device, dtype) for table in tables))


def _pack_bits(x: torch.Tensor, parts: int, shift: int) -> torch.Tensor:
    """Split the last axis into `parts` chunks, and pack chunk i at bit offset i * `shift`."""
    return torch.stack([part << i * shift for i, part in enumerate(x.chunk(parts, -1))]).sum(0)


def _unpack_bits(words: torch.Tensor, parts: int, shift: int, mask: int) -> torch.Tensor:
    return torch.cat([words >> i * shift & mask for i in range(parts)], -1)
