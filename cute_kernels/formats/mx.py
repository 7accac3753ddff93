"""MXFP4 and MXFP8, told apart by `packing`: blocks of 32 with a power-of-two scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Uint8, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.core.numbers import fragment_of, narrow, widen, words
from cute_kernels.formats import e2m1
from cute_kernels.formats.blocks import BlockEncoder, ByteScaleDecoder, Encoded, zero_unless
from cute_kernels.formats.float8 import E4M3, decode_e8m0
from cute_kernels.runtime.device import Architecture

# By packing: the largest exponent, the mantissa's bits and the largest value of an element.
_ELEMENTS = {2: (2, 1, e2m1.LARGEST), 1: (8, E4M3.mantissa_bits, E4M3.largest)}


def _limited(chunk: cute.Tensor, top: Float32) -> list[Float32]:
    if chunk.element_type is not cutlass.BFloat16:
        return [ptx.limit_magnitude(value, top) for value in widen(chunk)]
    # `top` is a bf16 value, so pairs can be limited as they lie.
    tops = words(narrow([top, top], cutlass.BFloat16))[0]
    pairs = fragment_of([ptx.limit_bf16_magnitudes(pair, tops) for pair in words(chunk)], Uint32)
    return widen(cute.recast_tensor(pairs, cutlass.BFloat16))


@dataclass(frozen=True)
class Encode(BlockEncoder):
    packing: int
    scale_layout: str
    scale_rule: str
    block = 32

    def gains_from_registers(self) -> bool:
        return self.packing == 1

    def encode(
        self, chunks: Sequence[cute.Tensor], largest: Sequence[Float32], architecture: Architecture
    ) -> list[Encoded]:
        return [self._encode(chunk, own, architecture) for chunk, own in zip(chunks, largest, strict=True)]

    def _encode(self, chunk: cute.Tensor, largest: Float32, architecture: Architecture) -> Encoded:
        exponent, finite = self._exponent(largest), largest < math.inf
        factor = (254 - exponent << 23).bitcast(Float32)
        if self.packing == 1:
            codes = E4M3.encode(widen(chunk), factor, architecture)
        elif architecture.converts_fp8:
            # Six times the scale, or infinity if that is out of range.
            top = ptx.multiply((exponent + 1 << 23).bitcast(Float32), e2m1.LARGEST / 2)
            values = widen(chunk) if self.scale_rule == "rceil" else _limited(chunk, top)
            # Exact even where it is subnormal, being a power of two.
            factor = ptx.multiply(factor, e2m1.PRESCALE)
            codes = e2m1.encode_prescaled([ptx.multiply(value, factor) for value in values])
        else:
            codes = e2m1.encode(widen(chunk), factor)
        return zero_unless(finite, codes), select(finite, exponent, Int32(0xFF)).to(Uint8)

    def _exponent(self, largest: Float32) -> Int32:
        top_exponent, mantissa_bits, top = _ELEMENTS[self.packing]
        if self.scale_rule == "rceil":
            wanted = ptx.divide(largest, top)
            return select(wanted > 2.0**-127, wanted.bitcast(Int32) + 0x7FFFFF >> 23, Int32(0))
        half_step = 1 << 22 - mantissa_bits if self.scale_rule == "even" else 0
        return Int32(cutlass.max((largest.bitcast(Int32) + half_step >> 23) - top_exponent, 0))


@dataclass(frozen=True)
class Decode(ByteScaleDecoder):
    packing: int = 1
    block = 32

    def factor(self, scale: Uint8) -> Float32:
        return decode_e8m0(scale.to(Uint32))

    def values(self, word: Uint32, count: int) -> list[Float32]:
        return (E4M3 if self.packing == 1 else e2m1).decode(word, count)
