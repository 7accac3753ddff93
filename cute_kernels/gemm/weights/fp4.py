"""E2M1 codes in blocks that share a scale byte. A format says what that byte means.

A code's bits, put at the bottom of a 16-bit float's exponent, are its value times 2^-126 in bf16 or 2^-14 in fp16.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
from cutlass import Float32, Int32, Int64, Uint32

from cute_kernels.core import ptx
from cute_kernels.gemm.tile import SLAB
from cute_kernels.gemm.weights.format import Decode, Locate, WeightFormat
from cute_kernels.runtime.device import Architecture

# Multiplies a pair of such small floats by the first or the second of two scales.
Scale = Callable[[Uint32, int], Uint32]
# An entry for each scale byte holds the eight magnitudes under that scale in E4M3, with their sign bits set.
TABLE_ENTRIES, ENTRY_BYTES = 256, 8
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


@dataclass(frozen=True)
class Fp4Format(WeightFormat):
    block: ClassVar[int]

    def scale(self, two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Scale:
        raise NotImplementedError

    def fp8_scale(self, entry: Uint32) -> Float32:
        """What the codes are multiplied by before they are rounded to E4M3."""
        raise NotImplementedError

    def fp8_row(self, scales: Int64, width: int, quarter: Int32) -> tuple[Any, Any]:
        """By the four threads of a row: the entry that its scale byte 0 picks, and the factor of its sums."""
        raise NotImplementedError

    def row_of(self, group: Int32) -> Int32:
        return (group & 1) * 4 + (group >> 1)

    def load(self, locate: Locate, dtype: Any, architecture: Architecture) -> Decode:
        codes = ptx.load_shared(locate(0, 0), 16)
        scale = self.scale(ptx.load_shared(locate(1, 0), 32 // self.block)[0], dtype, architecture)
        return lambda vector: [scale(pair, 8 * vector // self.block) for pair in _code_pairs(codes[vector], dtype)]

    def in_order(self, pairs: Sequence[Uint32]) -> list[Uint32]:
        return [ptx.permute_bytes(pairs[at], pairs[at + 2], halves) for at in (0, 1) for halves in (0x5410, 0x7632)]

    def _slab(self, locate: Locate) -> tuple[list[Uint32], Uint32]:
        """wgmma reads x as it lies, so a thread needs a part of every word of codes."""
        codes = [word for at in range(0, SLAB // 2, 16) for word in ptx.load_shared(locate(0, at), 16)]
        return codes, ptx.load_shared(locate(1, 0), SLAB // self.block)[0]

    def load_slab(self, locate: Locate, quarter: Int32, scale: Any, dtype: Any, architecture: Architecture) -> Decode:
        codes, scale_bytes = self._slab(locate)
        scales = [self.scale(scale_bytes >> at, dtype, architecture) for at in range(0, 8 * SLAB // self.block, 16)]
        # Each half takes the thread's byte, with its own code on top, and then copies of that code's sign.
        selector = Uint32(0xC480 + 0x1111 * quarter)
        shift, mask = (2, 0x81C081C0) if dtype is cutlass.BFloat16 else (5, 0x8E008E00)

        def decode(index: int) -> list[Uint32]:
            both, half = divmod(16 * index // self.block, 2)
            pairs = [ptx.permute_bytes(word << 4, word, selector) for word in codes[2 * index : 2 * index + 2]]
            return [scales[both](pair << shift & Uint32(mask), half) for pair in pairs]

        return decode

    def load_fp8_slab(self, locate: Locate, quarter: Int32, table: Int32) -> Decode:
        """Each 32 values of the slab give two words of E4M3."""
        codes, scale_bytes = self._slab(locate)
        places = [ptx.dot_bytes(scale_bytes, ENTRY_BYTES << 8 * at, table) for at in range(SLAB // self.block)]
        selector = Uint32(0x10 + 0x22 * quarter)

        def decode(index: int) -> list[Uint32]:
            blocks = [(32 * index + at) // self.block for at in (0, 16)]
            entries = {block: ptx.load_shared(places[block], ENTRY_BYTES) for block in dict.fromkeys(blocks)}
            fours = [ptx.permute_bytes(codes[at], codes[at + 1], selector) for at in (4 * index, 4 * index + 2)]
            return [_looked_up(four, *entries[block]) for four, block in zip(fours, blocks, strict=True)]

        return decode

    def table_entry(self, entry: Uint32) -> list[Uint32]:
        scale = self.fp8_scale(entry)
        values = [ptx.multiply(scale, magnitude) for magnitude in _MAGNITUDES]
        return [ptx.pack_fp8("e4m3", *values[at : at + 4]) | Uint32(0x80808080) for at in (0, 4)]


def _looked_up(four_codes: Uint32, low: Uint32, high: Uint32) -> Uint32:
    """As a selector, a positive code picks 0x40 and a negative one picks that byte's sign, which is zero."""
    negated = ptx.permute_bytes(low, high, four_codes & 0x7777)
    return negated - 2 * ptx.permute_bytes(Uint32(0x40404040), Uint32(0x40404040), four_codes)


def _code_pairs(word: Uint32, dtype: Any) -> list[Uint32]:
    """Of a word's eight codes, pair i holds codes i and i + 4."""
    if dtype is cutlass.BFloat16:
        # A blend parts the signs of a byte's two codes from their magnitudes, and leaves the upper code in its place.
        spread = ptx.blend(word << 8, word << 2, 0x88008800), ptx.blend(word, word >> 6, 0x88008800)
        return [each << shift & Uint32(0x81C081C0) for each in spread for shift in (4, 0)]
    # A code lies within the upper byte of an fp16, so four are spread at once.
    even, odd = ptx.blend(word << 4, word << 1, 0x80808080), ptx.blend(word, word >> 3, 0x80808080)
    return [each & Uint32(0x8E008E00) for each in (even << 8, odd << 8, even, odd)]
