"""E2M1 codes in blocks that share a scale byte. A format says what that byte means.

A code's bits, put at the bottom of a 16-bit float's exponent, are its value times 2^-126 in bf16 or 2^-14 in fp16.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.gemm.tile import SLAB
from cute_kernels.gemm.weights.format import Decode, Locate, Slabs, StageRow, WeightFormat
from cute_kernels.runtime.device import Architecture

# A stage of many rows has a slab for each of a row's four threads.
_SLABS = 4
# Shuffles within those four.
_AMONG_FOUR = 28 << 8 | 31
# An entry for each scale byte holds the eight magnitudes under that scale in E4M3, with their sign bits set.
TABLE_ENTRIES, ENTRY_BYTES = 256, 8
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


@dataclass(frozen=True)
class Fp4Format(WeightFormat):
    block: ClassVar[int]

    def scales(self, two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Uint32:
        """A pair of 16-bit floats."""
        raise NotImplementedError

    def scaled(self, pair: Uint32, scales: Uint32, half: int, dtype: Any) -> Uint32:
        """A pair of codes, as such small floats, times the first or the second of `scales`."""
        return ptx.scale_pair(pair, scales, half, dtype)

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
        scales = self.scales(ptx.load_shared(locate(1, 0), 32 // self.block)[0], dtype, architecture)
        return lambda vector: [
            self.scaled(pair, scales, 8 * vector // self.block, dtype) for pair in _code_pairs(codes[vector], dtype)
        ]

    def in_order(self, pairs: Sequence[Uint32]) -> list[Uint32]:
        return paired_as_codes(pairs)

    def slabs(self, row: StageRow, step_scale: Any) -> Slabs:
        """Each of the row's threads decodes the scales of one slab, for all four."""
        dtype, count = row.dtype, SLAB // self.block
        # Without this the assembler keeps a second copy of the stage, for a warp that has diverged.
        cute.arch.sync_warp()
        own_bytes = ptx.load_shared(row.locate(1, 0) + count * row.quarter, count)[0]
        own = [self.scales(own_bytes >> at, dtype, row.architecture) for at in range(0, 8 * count, 16)]
        # Each half takes the thread's byte, with its own code on top, and then copies of that code's sign.
        selector = Uint32(0xC480 + 0x1111 * row.quarter)
        shift, mask = (2, 0x81C081C0) if dtype is cutlass.BFloat16 else (5, 0x8E008E00)

        def load(slab: int) -> Decode:
            codes = _all_codes(row, slab)
            scales = [cute.arch.shuffle_sync(each, slab, mask_and_clamp=_AMONG_FOUR) for each in own]

            def decode(index: int) -> list[Uint32]:
                both, half = divmod(16 * index // self.block, 2)
                pairs = [ptx.permute_bytes(word << 4, word, selector) for word in codes[2 * index : 2 * index + 2]]
                return [self.scaled(pair << shift & Uint32(mask), scales[both], half, dtype) for pair in pairs]

            return decode

        return load

    def reordered_slabs(self, row: StageRow) -> Slabs:
        """For x in the order of `reorder.py`. A thread decodes 16 neighbours, at two thirds of the instructions."""
        if self.block == 16:
            words, selector = ptx.load_shared(row.locate(1, 0), 16), Uint32(0x40 + 0x11 * row.quarter)
        else:
            places = [row.locate(1, 2 * slab) + (row.quarter >> 1) for slab in range(_SLABS)]
            words, selector = [ptx.load_shared(place, 1)[0] for place in places], Uint32(0x40)
        two_bytes = [ptx.permute_bytes(words[at], words[at + 1], selector) for at in range(0, _SLABS, 2)]
        scales = [self.scales(each, row.dtype, row.architecture) for each in two_bytes]

        def load(slab: int) -> Decode:
            codes = ptx.load_shared(row.locate(0, SLAB // 2 * slab), 8)

            def decode(index: int) -> list[Uint32]:
                pairs = _code_pairs(codes[index // 2], row.dtype)[index % 2 * 2 :][:2]
                return [self.scaled(pair, scales[slab // 2], slab % 2, row.dtype) for pair in pairs]

            return decode

        return load

    def fp8_slabs(self, row: StageRow, table: Int32) -> Slabs:
        """Each 32 values of a slab give two words of E4M3."""
        selector, count = Uint32(0x10 + 0x22 * row.quarter), SLAB // self.block

        def load(slab: int) -> Decode:
            codes, scale_bytes = _all_codes(row, slab), ptx.load_shared(row.locate(1, count * slab), count)[0]
            places = [ptx.dot_bytes(scale_bytes, ENTRY_BYTES << 8 * at, table) for at in range(count)]

            def decode(index: int) -> list[Uint32]:
                blocks = [(32 * index + at) // self.block for at in (0, 16)]
                entries = {block: ptx.load_shared(places[block], ENTRY_BYTES) for block in dict.fromkeys(blocks)}
                fours = [ptx.permute_bytes(codes[at], codes[at + 1], selector) for at in (4 * index, 4 * index + 2)]
                return [_looked_up(four, *entries[block]) for four, block in zip(fours, blocks, strict=True)]

            return decode

        return load

    def table_entry(self, entry: Uint32) -> list[Uint32]:
        scale = self.fp8_scale(entry)
        values = [ptx.multiply(scale, magnitude) for magnitude in _MAGNITUDES]
        return [ptx.pack_fp8("e4m3", *values[at : at + 4]) | Uint32(0x80808080) for at in (0, 4)]


def paired_as_codes(pairs: Sequence[Uint32]) -> list[Uint32]:
    """Eight values of x, paired as `_code_pairs` pairs the weight's."""
    return [ptx.permute_bytes(pairs[at], pairs[at + 2], halves) for at in (0, 1) for halves in (0x5410, 0x7632)]


def _all_codes(row: StageRow, slab: int) -> list[Uint32]:
    """With x as it lies, a thread needs a part of every word of codes."""
    return [word for at in (0, 16) for word in ptx.load_shared(row.locate(0, SLAB // 2 * slab + at), 16)]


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
