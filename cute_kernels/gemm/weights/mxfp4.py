"""An E8M0 scale for 32 codes. It can take a 16-bit float's whole range, so the codes get their true size first."""

import math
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
from cute_kernels.gemm.weights.format import Plane
from cute_kernels.gemm.weights.fp4 import TABLE_ENTRIES, Fp4Format
from cute_kernels.runtime.device import Architecture

# The bits of 2^126 and of 2^14.
_BOOSTS = {cutlass.BFloat16: 0x7E80, cutlass.Float16: 0x7400}
# In E4M3 a row's largest scale counts as 2^6, and takes the table's last entry.
_TOP_EXPONENT, _TOP_ENTRY = 6, TABLE_ENTRIES - 1


@dataclass(frozen=True)
class Mxfp4(Fp4Format):
    block = 32
    planes = Plane(STEP // 2, LINE), Plane(STEP // block)

    def scales(self, two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Uint32:
        if dtype is cutlass.Float16:
            return ptx.pack_pair(decode_e8m0(two_bytes & 0xFF), decode_e8m0(two_bytes >> 8 & 0xFF), dtype)
        # As exponents, the bytes 0 and 255 are zero and infinity, where they should be 2^-127 and NaN.
        scales = ptx.larger_pairs(ptx.permute_bytes(two_bytes, Uint32(0), 0x4140) << 7, Uint32(0x400040), dtype)
        return ptx.fma_pairs(scales, Uint32(0), scales, dtype)

    def scaled(self, pair: Uint32, scales: Uint32, half: int, dtype: Any) -> Uint32:
        return ptx.scale_pair(ptx.scale_pair(pair, Uint32(_BOOSTS[dtype]), 0, dtype), scales, half, dtype)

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
