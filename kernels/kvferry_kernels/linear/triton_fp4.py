"""Software decoding of NVFP4 for GPUs without that type."""

import triton
import triton.language as tl

UNPACK_SCALE = tl.constexpr(256.0)  # Multiply the result of `unpack_fp4` by this to get the true value.


@triton.jit
def unpack_fp4(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Decode bytes [..., n], with FP8 `scales` that broadcast to them, to float32 [..., 2n].

    Shifted to the boundary of a float32's exponent and mantissa, a code's three low bits encode its value
    divided by 2^126; the subnormal code becomes a subnormal float. Results are exact in both 16-bit types.
    """
    words, factors = codes.to(tl.int32), scales.to(tl.float32) * 2.0**118
    return tl.interleave(_decode_top_nibble(words << 28) * factors, _decode_top_nibble(words << 24) * factors)


@triton.jit
def _decode_top_nibble(words: tl.tensor) -> tl.tensor:
    return ((words >> 6) & -0x7E400000).to(tl.float32, bitcast=True)  # the sign, and bits 24 to 22
