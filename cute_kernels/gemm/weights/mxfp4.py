"""An E8M0 scale for 32 codes. It can take a 16-bit float's whole range, so the codes get their true size first."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.core.numbers import pairwise, words
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import load_vector
from cute_kernels.formats.float8 import decode_e8m0
from cute_kernels.gemm.panel import LINE
from cute_kernels.gemm.tile import STEP
from cute_kernels.gemm.weights.format import Plane, Shortcut, StageRow
from cute_kernels.gemm.weights.fp4 import TABLE_ENTRIES, Fp4Format
from cute_kernels.runtime.device import Architecture

# The bits of 2^126 and of 2^14.
_BOOSTS = {cutlass.BFloat16: 0x7E80, cutlass.Float16: 0x7400}
# Pairs in bf16: of 2, of a half, and what adds 126 to their exponents.
_TWO, _HALF, _SHIFT = 0x40004000, 0x3F003F00, 126 * 0x800080
# In E4M3 a row's largest scale counts as 2^6, and takes the table's last entry.
_TOP_EXPONENT, _TOP_ENTRY = 6, TABLE_ENTRIES - 1


def _as_exponents(two_bytes: Uint32) -> Uint32:
    return ptx.permute_bytes(two_bytes, Uint32(0), 0x4140) << 7


def _nan_for_infinity(pair: Uint32, dtype: Any) -> Uint32:
    """As an exponent the byte 255 is infinity."""
    return ptx.fma_pairs(pair, Uint32(0), pair, dtype)


@dataclass(frozen=True)
class Mxfp4(Fp4Format):
    block = 32
    planes = Plane(STEP // 2, LINE), Plane(STEP // block)

    def scales(self, two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Uint32:
        if dtype is cutlass.Float16:
            return ptx.pack_pair(decode_e8m0(two_bytes & 0xFF), decode_e8m0(two_bytes >> 8 & 0xFF), dtype)
        # As an exponent the byte 0 is zero, where it should be 2^-127.
        return _nan_for_infinity(ptx.larger_pairs(_as_exponents(two_bytes), Uint32(0x400040), dtype), dtype)

    def scaled(self, pair: Uint32, scales: Uint32, half: int, dtype: Any) -> Uint32:
        return ptx.scale_pair(ptx.scale_pair(pair, Uint32(_BOOSTS[dtype]), 0, dtype), scales, half, dtype)

    def shortcut(self, dtype: Any) -> Shortcut | None:
        return Shortcut(_Clamped(), _Excess(), _has_excess) if dtype is cutlass.BFloat16 else None

    def fp8_scale(self, entry: Uint32) -> Float32:
        exponent = Int32(entry) + (127 + _TOP_EXPONENT - _TOP_ENTRY)
        return select(exponent > 0, (exponent << 23).bitcast(Float32), 0.0)

    def fp8_row(self, scales: Int64, width: int, quarter: Int32) -> tuple[Any, Any]:
        count = width // self.block
        size = math.gcd(count, VECTOR_BYTES)
        # The last threads load the row's end again.
        starts = [cutlass.min(quarter * size + at, count - size) for at in range(0, count, 4 * size)]
        loaded = [word for start in starts for word in words(load_vector(cutlass.Uint8, scales + Int64(start), size))]
        # The upper byte decides which of two halves is the larger.
        halves = pairwise(ptx.larger_halves, [each for word in loaded for each in (word, word << 8)])
        largest = cutlass.max(Int32(halves >> 24), Int32(halves >> 8 & 0xFF))
        for distance in (1, 2):
            largest = cutlass.max(largest, cute.arch.shuffle_sync_bfly(largest, distance))
        return _TOP_ENTRY - largest, ptx.multiply(decode_e8m0(Uint32(largest)), 2.0**-_TOP_EXPONENT)


@dataclass(frozen=True)
class _Clamped(Mxfp4):
    """A scale of up to 2 makes up for the codes' smallness too, which saves a multiplication."""

    def scales(self, two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Uint32:
        return ptx.smaller_pairs(_as_exponents(two_bytes), Uint32(_TWO), dtype) + _SHIFT

    def scaled(self, pair: Uint32, scales: Uint32, half: int, dtype: Any) -> Uint32:
        return ptx.scale_pair(pair, scales, half, dtype)


@dataclass(frozen=True)
class _Excess(Mxfp4):
    def scales(self, two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Uint32:
        scales = ptx.larger_pairs(_as_exponents(two_bytes), Uint32(_TWO), dtype)
        return _nan_for_infinity(ptx.multiply_pairs(scales, Uint32(_HALF), dtype), dtype)

    def scaled(self, pair: Uint32, scales: Uint32, half: int, dtype: Any) -> Uint32:
        return ptx.permute_bytes(scales, scales, 0x1010 + 0x2222 * half)


def _has_excess(rows: Sequence[StageRow]) -> Any:
    """Each of a row's threads looks at the scales of one slab."""
    found = pairwise(operator.or_, [ptx.load_shared(row.locate(1, 0) + 2 * row.quarter, 2)[0] for row in rows])
    return cute.arch.vote_any_sync(found & 0x8080 != 0)
