"""Codes and scales become exact pairs of 16-bit floats, `shortfall` times too small.

A code's bits, put at the bottom of a 16-bit float's exponent, are its value times 2^-126 in bf16 or 2^-14 in fp16.
The scale makes up for as much of that as its own range allows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Uint32

from cute_kernels.core import ptx
from cute_kernels.formats.float8 import E4M3
from cute_kernels.gemm.panel import LINE
from cute_kernels.gemm.tile import STEP
from cute_kernels.gemm.weights.format import Decode, Locate, Plane, WeightFormat
from cute_kernels.runtime.device import Architecture

# The bits of 2^119 and of 2^7.
_BOOSTS = {cutlass.BFloat16: 0x7B00, cutlass.Float16: 0x5800}


@dataclass(frozen=True)
class Nvfp4(WeightFormat):
    # Whether the global scale comes as its reciprocal.
    inverse: bool = False

    planes = Plane(STEP // 2, LINE), Plane(STEP // 16)
    has_global_scale = True
    shortfall = 2.0**7

    def row_of(self, group: Int32) -> Int32:
        return (group & 1) * 4 + (group >> 1)

    def load(self, locate: Locate, dtype: Any, architecture: Architecture) -> Decode:
        codes = ptx.load_shared(locate(0, 0), 16)
        scales = _scale_pair(ptx.load_shared(locate(1, 0), 2)[0], dtype, architecture)
        return lambda vector: [
            ptx.scale_pair(pair, scales, vector // 2, dtype) for pair in _code_pairs(codes[vector], dtype)
        ]

    def in_order(self, pairs: Sequence[Uint32]) -> list[Uint32]:
        return [ptx.permute_bytes(pairs[at], pairs[at + 2], halves) for at in (0, 1) for halves in (0x5410, 0x7632)]

    def multiplier(self, global_scale: Float32) -> Float32:
        return ptx.divide(1.0, global_scale) if self.inverse else global_scale


def _scale_pair(two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Uint32:
    if architecture.converts_fp8:
        pair = ptx.unpack_e4m3(two_bytes, dtype)
    else:
        low, high = E4M3.decode(two_bytes, 2)
        pair = ptx.pack_pair(low, high, dtype)
    return ptx.scale_pair(pair, Uint32(_BOOSTS[dtype]), 0, dtype)


def _code_pairs(word: Uint32, dtype: Any) -> list[Uint32]:
    """Of a word's eight codes, pair i holds codes i and i + 4."""
    if dtype is cutlass.BFloat16:
        # A blend parts the signs of a byte's two codes from their magnitudes, and leaves the upper code in its place.
        spread = ptx.blend(word << 8, word << 2, 0x88008800), ptx.blend(word, word >> 6, 0x88008800)
        return [each << shift & Uint32(0x81C081C0) for each in spread for shift in (4, 0)]
    # A code lies within the upper byte of an fp16, so four are spread at once.
    even, odd = ptx.blend(word << 4, word << 1, 0x80808080), ptx.blend(word, word >> 3, 0x80808080)
    return [each & Uint32(0x8E008E00) for each in (even << 8, odd << 8, even, odd)]
