"""SIMD vectors of one or more registers for Numba, and the intrinsics that the kernels need.

Each lane is a 32-bit word: one float32, or two bfloat16 that one instruction multiplies pairwise and sums.
A `width` is a tuple with one item per register, because a tuple's length is part of its Numba type.
A tile's `height` is passed in the same way.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Numba keys its cache by the same features, so a kernel compiled for other sizes is never loaded.
LANES = 16 if "+avx512f" in get_host_cpu_features() else 8  # per register
TILE_ROWS = LANES // 2  # vectors per tile; at three registers each, a tile uses 3/4 of the registers
NARROW, WIDE = (0,), (0, 0, 0)
FULL_TILE = (0,) * TILE_ROWS
PREFETCH_DISTANCE_BYTES = 2048  # for weights, because the hardware prefetcher stops at page boundaries
_F32, _I32, _I16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_F32_VECTOR, _I32_VECTOR = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
_F32_VECTOR_NAME = f"v{LANES}f32"
_EXP2_COEFFICIENTS = (1.5353e-4, 1.339887e-3, 9.618437e-3, 5.5503325e-2, 0.24022648, 0.69314718, 1.0)


class VectorType(types.Type):
    def __init__(self, registers: int) -> None:
        super().__init__(f"Vector({registers})")
        self.registers = registers


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.ArrayType(_F32_VECTOR, vector.registers))


class _BFloat16Type(ir.FloatType):
    """llvmlite has no name for this type."""

    def __str__(self) -> str:
        return "bfloat"


def _make_intrinsic(result: Any, arguments: tuple[Any, ...], build: Callable[..., Any]) -> Any:
    """Return an intrinsic's signature and code generator. `build` takes an IR builder and the arguments."""
    return result(*arguments), lambda context, b, _, values: build(b, *values) or context.get_dummy_value()


def _map_registers(b: Any, operation: Callable[..., Any], *vectors: Any) -> Any:
    """Apply `operation` register by register."""
    registers = zip(*(cgutils.unpack_tuple(b, vector) for vector in vectors), strict=True)
    return cgutils.pack_array(b, [operation(*operands) for operands in registers])


def _call_llvm(b: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), values, **flags)


def _splat(b: Any, scalar: Any) -> Any:
    return b.shuffle_vector(
        b.insert_element(_F32_VECTOR(0.0), scalar, _I32(0)), _F32_VECTOR(0.0), _I32_VECTOR(0)
    )


def _get_pointer(b: Any, address: Any, element_type: Any, index: Any) -> Any:
    return b.gep(
        b.inttoptr(address, element_type.as_pointer()), [_I32(index) if isinstance(index, int) else index]
    )


def _round_to_bf16(b: Any, value: Any, word: Any) -> Any:
    """Return the bits of the float32 `value`, with the nearest bfloat16 (ties to even) in the upper half."""
    bits = b.bitcast(value, word)
    return b.add(bits, b.add(b.and_(b.lshr(bits, word(16)), word(1)), word(0x7FFF)))


def _mac(b: Any, dtype_tag: Any, x: Any, total: Any, y: Any) -> Any:
    if dtype_tag == types.float32:
        return _call_llvm(b, f"llvm.fma.{_F32_VECTOR_NAME}", _F32_VECTOR, x, y, total)
    halves = (b.bitcast(words, ir.VectorType(object.__new__(_BFloat16Type), 2 * LANES)) for words in (x, y))
    return _call_llvm(b, "llvm.x86.avx512bf16.dpbf16ps.512", _F32_VECTOR, total, *halves)


@intrinsic
def itemsize(_: Any, dtype_tag: Any) -> Any:
    """Return the size of an element in bytes."""
    return _make_intrinsic(types.int64, (dtype_tag,), lambda b, _: ir.IntType(64)(dtype_tag.bitwidth // 8))


@intrinsic
def load_scalar(_: Any, address: Any, index: Any, dtype_tag: Any) -> Any:
    """Load element `index` of the array at `address` as a float32."""

    def build(b: Any, start: Any, offset: Any, zero: Any) -> Any:
        value = b.load(_get_pointer(b, start, zero.type, offset))
        return value if dtype_tag == types.float32 else b.bitcast(b.shl(b.zext(value, _I32), _I32(16)), _F32)

    return _make_intrinsic(types.float32, (types.int64, types.int64, dtype_tag), build)


@intrinsic
def store_scalar(_: Any, address: Any, index: Any, dtype_tag: Any, value: Any) -> Any:
    def build(b: Any, start: Any, offset: Any, zero: Any, x: Any) -> None:
        x = x if dtype_tag == types.float32 else b.trunc(b.lshr(_round_to_bf16(b, x, _I32), _I32(16)), _I16)
        b.store(x, _get_pointer(b, start, zero.type, offset))

    return _make_intrinsic(types.none, (types.int64, types.int64, dtype_tag, types.float32), build)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def build(b: Any, start: Any) -> None:
        _call_llvm(
            b, "llvm.prefetch.p0", ir.VoidType(), _get_pointer(b, start, _I32, 0), *map(_I32, (0, 3, 1))
        )

    return _make_intrinsic(types.none, (types.int64,), build)


@intrinsic
def splat(_: Any, value: Any, width: Any) -> Any:
    def build(b: Any, x: Any, _: Any) -> Any:
        return cgutils.pack_array(b, [_splat(b, x)] * len(width))

    return _make_intrinsic(VectorType(len(width)), (types.float32, width), build)


@intrinsic
def zero_tile(_: Any, height: Any, width: Any) -> Any:

    def build(b: Any, *_: Any) -> Any:
        return cgutils.pack_array(b, [cgutils.pack_array(b, [_F32_VECTOR(0.0)] * len(width))] * len(height))

    return _make_intrinsic(types.UniTuple(VectorType(len(width)), len(height)), (height, width), build)


@intrinsic
def load(_: Any, address: Any, width: Any) -> Any:
    def build(b: Any, start: Any, _: Any) -> Any:
        return cgutils.pack_array(
            b, [b.load(_get_pointer(b, start, _F32_VECTOR, i), align=2) for i in range(len(width))]
        )

    return _make_intrinsic(VectorType(len(width)), (types.int64, width), build)


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    def build(b: Any, start: Any, v: Any) -> None:
        for i, register in enumerate(cgutils.unpack_tuple(b, v)):
            b.store(register, _get_pointer(b, start, _F32_VECTOR, i), align=4)

    return _make_intrinsic(types.none, (types.int64, vector), build)


@intrinsic
def pack_bf16(_: Any, low: Any, high: Any) -> Any:
    """Round `low` and `high` to bfloat16, and pack them into the two halves of each word."""

    def build(b: Any, x: Any, y: Any) -> Any:
        halves = (
            b.lshr(_round_to_bf16(b, x, _I32_VECTOR), _I32_VECTOR(16)),
            b.and_(_round_to_bf16(b, y, _I32_VECTOR), _I32_VECTOR(-1 << 16)),
        )
        return b.bitcast(b.or_(*halves), _F32_VECTOR)

    return _make_intrinsic(
        low, (low, high), lambda b, *vectors: _map_registers(b, partial(build, b), *vectors)
    )


@intrinsic
def unpack_bf16(_: Any, vector: Any) -> Any:
    """Return the two vectors that `pack_bf16` packed."""

    def build(b: Any, v: Any) -> Any:
        low = _map_registers(
            b, lambda x: b.bitcast(b.shl(b.bitcast(x, _I32_VECTOR), _I32_VECTOR(16)), _F32_VECTOR), v
        )
        high = _map_registers(
            b, lambda x: b.bitcast(b.and_(b.bitcast(x, _I32_VECTOR), _I32_VECTOR(-1 << 16)), _F32_VECTOR), v
        )
        return cgutils.pack_array(b, [low, high])

    return _make_intrinsic(types.UniTuple(vector, 2), (vector,), build)


@intrinsic
def interleave(_: Any, low: Any, high: Any) -> Any:
    """Pack the bfloat16 arrays at the addresses `low` and `high` into one register, like `pack_bf16`."""

    def build(b: Any, *addresses: Any) -> Any:
        halves = (
            b.load(_get_pointer(b, start, ir.VectorType(_I16, LANES), 0), align=2) for start in addresses
        )
        order = ir.VectorType(_I32, 2 * LANES)([i + LANES * half for i in range(LANES) for half in range(2)])
        return cgutils.pack_array(b, [b.bitcast(b.shuffle_vector(*halves, order), _F32_VECTOR)])

    return _make_intrinsic(VectorType(1), (types.int64, types.int64), build)


@intrinsic
def mac(_: Any, total: Any, x: Any, y: Any, dtype_tag: Any) -> Any:
    """Return `total` plus the wordwise products of `x` and `y`."""
    return _make_intrinsic(
        total,
        (total, x, y, dtype_tag),
        lambda b, t, p, q, _: _map_registers(b, partial(_mac, b, dtype_tag), p, t, q),
    )


@intrinsic
def mac_rows(_: Any, tile: Any, address: Any, stride: Any, vector: Any, dtype_tag: Any) -> Any:
    """Apply `mac` to each row of `tile`, with the word at `address + row * stride` in every lane."""

    def build(b: Any, rows: Any, start: Any, step: Any, v: Any, _: Any) -> Any:
        for row in range(len(tile)):
            word = _splat(b, b.load(_get_pointer(b, b.add(start, b.mul(step, step.type(row))), _F32, 0)))
            rows = b.insert_value(
                rows, _map_registers(b, partial(_mac, b, dtype_tag, word), b.extract_value(rows, row), v), row
            )
        return rows

    return _make_intrinsic(tile, (tile, types.int64, types.int64, vector, dtype_tag), build)


@intrinsic
def where_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    def build(b: Any, *vectors: Any) -> Any:
        return _map_registers(
            b,
            lambda p, q, if_true, if_false: b.select(b.fcmp_ordered("<", p, q), if_true, if_false),
            *vectors,
        )

    return _make_intrinsic(x, (x,) * 4, build)


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Sum the lanes of one register."""

    def build(b: Any, v: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.{_F32_VECTOR_NAME}"
        return _call_llvm(b, name, _F32, _F32(0), b.extract_value(v, 0), fastmath=["reassoc"])

    return _make_intrinsic(types.float32, (VectorType(1),), build)


@intrinsic
def exp2(_: Any, vector: Any) -> Any:
    """Return 2**x for lanes x <= 0, and 0 for x < -125."""

    def build(b: Any, x: Any) -> Any:
        integer = _call_llvm(b, f"llvm.roundeven.{_F32_VECTOR_NAME}", _F32_VECTOR, x)
        fraction, power = b.fsub(x, integer), _F32_VECTOR(_EXP2_COEFFICIENTS[0])
        for term in _EXP2_COEFFICIENTS[1:]:
            power = _mac(b, types.float32, power, _F32_VECTOR(term), fraction)
        scale = b.bitcast(
            b.shl(b.add(b.fptosi(integer, _I32_VECTOR), _I32_VECTOR(127)), _I32_VECTOR(23)), _F32_VECTOR
        )
        return b.select(b.fcmp_ordered("<", x, _F32_VECTOR(-125.0)), _F32_VECTOR(0.0), b.fmul(power, scale))

    return _make_intrinsic(vector, (vector,), lambda b, v: _map_registers(b, partial(build, b), v))


def _register_operator(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda _: lambda x, y: x if isinstance(x, VectorType) and x == y else None)
    lower_builtin(operation, VectorType, VectorType)(
        lambda _, b, __, values: _map_registers(b, getattr(b, instruction), *values)
    )


for _operation, _instruction in (operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul"):
    _register_operator(_operation, _instruction)
