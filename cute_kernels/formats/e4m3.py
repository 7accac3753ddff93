"""E4M3 scale bytes in integer arithmetic, which every architecture has."""

import math

from cutlass import Float32, Int32, Uint32

from cute_kernels.core import ptx
from cute_kernels.core.control import select

SMALLEST_NORMAL, LARGEST, NAN_BYTE = 2.0**-6, 448.0, 0x7F
_EXTRA_BIAS = 127 - 7


def round_normal(value: Float32) -> Float32:
    """Round a value within E4M3's positive normal range to three mantissa bits, ties to even."""
    # Beside a multiple of itself 2^20 times as large, the value loses its other 20 bits.
    return ptx.fma(value, 2.0**20, ptx.fma(value, -(2.0**20), value))


def byte_of_normal(rounded: Float32) -> Uint32:
    return (rounded.bitcast(Uint32) >> 20) - (_EXTRA_BIAS << 3)


def decode(byte: Uint32) -> Float32:
    spread = ((byte << 24).bitcast(Int32) >> 4).bitcast(Uint32) & Uint32(0x87F00000)
    value = ptx.multiply(spread.bitcast(Float32), 2.0**_EXTRA_BIAS)
    return select(byte & NAN_BYTE != NAN_BYTE, value, Float32(math.nan))
