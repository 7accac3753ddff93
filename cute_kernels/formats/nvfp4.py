"""NVFP4: blocks of 16 E2M1 codes with an E4M3 scale, under one fp32 global scale."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Uint8, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select, when
from cute_kernels.core.numbers import elements, magnitude, pairwise, quotient, reciprocal_of_moderate, widen
from cute_kernels.core.operands import Role
from cute_kernels.formats import e2m1
from cute_kernels.formats.blocks import BlockEncoder, ByteScaleDecoder, Encoded, larger_or_nan, zero_unless
from cute_kernels.formats.float8 import E4M3
from cute_kernels.runtime.device import Architecture

_NAN_SCALE_BYTE = 0x7F
_SEARCH_STEPS = (-1, 1, 4, 5)


def global_scale_of(largest: Float32) -> Float32:
    scale = ptx.larger(ptx.divide(largest, e2m1.LARGEST * E4M3.largest), 2.0**-120)
    return select(largest != 0.0, scale, Float32(1.0))


def _least_error_scale(values: Sequence[Float32], first: Float32, inverse_g: Float32) -> Float32:
    """Errors are in units of the global scale, and are added pairwise, as the reference adds them."""
    sizes = [magnitude(value) for value in values]
    targets = [ptx.multiply(size, inverse_g) for size in sizes]

    def error_of(scale: Float32) -> Float32:
        factor = ptx.divide(inverse_g, scale)
        nearest = [e2m1.nearest(ptx.multiply(size, factor)) for size in sizes]
        misses = [ptx.fma(value, -scale, target) for value, target in zip(nearest, targets, strict=True)]
        return pairwise(operator.add, [ptx.multiply(miss, miss) for miss in misses])

    best, least, first_byte = first, error_of(first), Int32(E4M3.byte_of_normal(first))
    for step in _SEARCH_STEPS:
        scale = E4M3.normal_of_byte(Uint32(cutlass.min(cutlass.max(first_byte + step, 0x08), 0x7E)))
        error = error_of(scale)
        best, least = select(error < least, scale, best), ptx.smaller(error, least)
    return best


def _encode(block: cute.Tensor, largest: Float32, g: Float32, inverse_g: Float32, search: bool) -> Encoded:
    """The format's definition, step by step."""
    wanted, values = ptx.divide(ptx.divide(largest, e2m1.LARGEST), g), widen(block)
    scale = E4M3.round_normal(ptx.smaller(ptx.larger(wanted, E4M3.smallest_normal), E4M3.largest))
    if search:
        scale = _least_error_scale(values, scale, inverse_g)
    codes, finite = e2m1.encode(values, ptx.divide(inverse_g, scale)), largest < math.inf
    return zero_unless(finite, codes), select(finite, E4M3.byte_of_normal(scale), Uint32(_NAN_SCALE_BYTE))


def _is_ordinary(largest: Float32, g: Float32) -> Any:
    """Whether neither the scale (464 rounds down to 448) nor a code saturates, and no step can underflow."""
    return (largest <= g * (e2m1.LARGEST * 463)) & (g > 2.0**-80) & (g < 2.0**80)


def _encode_ordinary(block: cute.Tensor, largest: Float32, g: Float32, inverse_g: Float32) -> Encoded:
    """The same bytes in well under half the instructions, which is what lets a fused norm keep up with memory."""
    wanted = quotient(quotient(largest, e2m1.LARGEST, 1 / e2m1.LARGEST), g, inverse_g)
    scale = E4M3.round_normal(ptx.larger(wanted, E4M3.smallest_normal))
    factor = quotient(ptx.multiply(inverse_g, e2m1.PRESCALE), scale, ptx.approximate("rcp", scale))
    return e2m1.encode_prescaled([ptx.multiply(value, factor) for value in widen(block)]), E4M3.byte_of_normal(scale)


@dataclass(frozen=True)
class Encode(BlockEncoder):
    scale_layout: str
    scale_rule: str
    block = 16
    packing = 2

    def roles(self) -> tuple[Role, ...]:
        return *super().roles(), Role.WHOLE

    def encode(
        self, chunks: Sequence[cute.Tensor], largest: Sequence[Float32], architecture: Architecture, g: Float32
    ) -> list[Encoded]:
        search = self.scale_rule == "mse"
        results = [cute.make_rmem_tensor(3, Uint32) for _ in chunks]

        def encode_with(encode: Callable[..., Encoded], inverse_g: Float32, *options: bool) -> None:
            for result, chunk, own_largest in zip(results, chunks, largest, strict=True):
                (result[0], result[1]), result[2] = encode(chunk, own_largest, g, inverse_g, *options)

        ordinary = (
            architecture.converts_fp8 and not search and _is_ordinary(functools.reduce(larger_or_nan, largest), g)
        )
        when(
            ordinary,
            lambda: encode_with(_encode_ordinary, reciprocal_of_moderate(g)),
            lambda: encode_with(_encode, ptx.divide(1.0, g), search),
        )
        return [(codes, byte.to(Uint8)) for *codes, byte in map(elements, results)]


@dataclass(frozen=True)
class Decode(ByteScaleDecoder):
    inverse_global_scale: bool
    block = 16
    packing = 2

    def roles(self) -> tuple[Role, ...]:
        return *super().roles(), Role.WHOLE

    def prepared(self, global_scale: Float32) -> tuple[Float32]:
        return (ptx.divide(1.0, global_scale) if self.inverse_global_scale else global_scale,)

    def factor(self, scale: Uint8, g: Float32) -> Float32:
        return ptx.multiply(E4M3.decode(scale.to(Uint32), 1)[0], g)

    def values(self, word: Uint32, count: int) -> list[Float32]:
        return e2m1.decode(word, count)
