"""Conversions between register fragments and fp32."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cutlass
import torch
from cutlass import Float32, Int32, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.runtime.device import Architecture

T = TypeVar("T")

# FP8 travels as bytes, since sm_80 has no such type.
ELEMENT_TYPES = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.float64: cutlass.Float64,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
    torch.uint8: cutlass.Uint8,
    torch.float8_e4m3fn: cutlass.Uint8,
    torch.float8_e5m2: cutlass.Uint8,
    torch.float8_e8m0fnu: cutlass.Uint8,
}


def pairwise(combine: Callable[[T, T], T], values: Sequence[T]) -> T:
    """Combine neighbours, then neighbouring results, and so on."""
    while len(values) > 1:
        paired = len(values) // 2 * 2
        values = [*map(combine, values[0:paired:2], values[1:paired:2]), *values[paired:]]
    return values[0]


def halving(combine: Callable[[T, T], T], values: Sequence[T]) -> T:
    """Combine the first half with the second, and so on. The count is a power of two."""
    while len(values) > 1:
        half = len(values) // 2
        values = list(map(combine, values[:half], values[half:]))
    return values[0]


def elements(fragment: cute.Tensor) -> list[Any]:
    return [fragment[index] for index in range(cute.size(fragment))]


def words(fragment: cute.Tensor) -> list[Uint32]:
    if cute.size(fragment) * fragment.element_type.width == 16:
        return [cute.recast_tensor(fragment, cutlass.Uint16)[0].to(Uint32)]
    return elements(cute.recast_tensor(fragment, Uint32))


def bytes_of(values: Sequence[Uint32]) -> cute.Tensor:
    return cute.recast_tensor(fragment_of(values, Uint32), cutlass.Uint8)


def fragment_of(values: Sequence[Any], dtype: Any) -> cute.Tensor:
    fragment = cute.make_rmem_tensor(len(values), dtype)
    for index, value in enumerate(values):
        fragment[index] = value
    return fragment


def widen(fragment: cute.Tensor) -> list[Float32]:
    if fragment.element_type is cutlass.BFloat16 and cute.size(fragment) % 2 == 0:
        # One instruction a value, where the DSL's conversion takes two for the upper half of a word.
        return [half.bitcast(Float32) for word in words(fragment) for half in (word << 16, word & Uint32(0xFFFF0000))]
    return [value.to(Float32) for value in elements(fragment)]


def afresh(fragment: cute.Tensor) -> cute.Tensor:
    """An equal fragment that the compiler cannot see through, so that it widens twice and keeps half the registers."""
    if fragment.element_type.width != 16 or cute.size(fragment) % 2:
        return fragment
    zero, copy = Uint32(cute.arch.block_idx()[1]), cute.make_fragment_like(fragment)
    for index, word in enumerate(words(fragment)):
        cute.recast_tensor(copy, Uint32)[index] = word ^ zero
    return copy


def narrow(values: Sequence[Float32], dtype: Any) -> cute.Tensor:
    fragment = cute.make_rmem_tensor(len(values), dtype)
    fragment.store(fragment_of(values, Float32).load().to(dtype))
    return fragment


def reciprocal_of_moderate(value: Float32) -> Float32:
    """What `rcp.rn` does far from the ends of the range, without its call for the rest, which costs registers."""
    estimate = ptx.approximate("rcp", value)
    return ptx.fma(estimate, -ptx.fma(value, estimate, -1.0), estimate)


def quotient(a: Float32, b: Float32 | float, reciprocal: Float32 | float) -> Float32:
    """The correctly rounded `a / b` for a positive `b` in three instructions, while nothing overflows or underflows.

    `reciprocal` is `1 / b` correctly rounded, or merely within a few ulps if `b` has only a few significant bits.
    """
    estimate = ptx.multiply(a, reciprocal)
    # With the remainder's sign this way round, a negative zero stays negative.
    return ptx.fma(ptx.fma(estimate, b, -a), -reciprocal, estimate)


def exp(value: Float32) -> Float32:
    """Its relative error grows with the argument, to 1e-6 at about 16."""
    return ptx.approximate("ex2", value * math.log2(math.e))


def ordered_key(value: Float32) -> Uint32:
    """Ordered as the values are, with both zeros alike and NaN above all. No value has the key 0."""
    bits = select(value == 0.0, Uint32(0), value.bitcast(Uint32))
    ordered = bits ^ (Uint32(Int32(bits) >> 31) | Uint32(0x80000000))
    return select(value == value, ordered, 0xFFFFFFFF)


def value_of_key(key: Uint32) -> Float32:
    return (key ^ select(key >> 31 != 0, Uint32(0x80000000), 0xFFFFFFFF)).bitcast(Float32)


def magnitude(value: Float32) -> Float32:
    return cute.math.abs(value)


def largest_magnitude(fragment: cute.Tensor, architecture: Architecture) -> Float32:
    """NaN if any value is NaN."""
    dtype = fragment.element_type
    if dtype.width == 16 and architecture.compares_pairs:
        pair = pairwise(lambda a, b: ptx.larger_magnitudes(a, b, dtype), words(fragment))
        fragment = cute.make_rmem_tensor(2, dtype)
        cute.recast_tensor(fragment, Uint32)[0] = pair
    return pairwise(lambda a, b: ptx.larger(magnitude(a), magnitude(b), spread_nan=True), widen(fragment))
