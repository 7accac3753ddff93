"""The 4-bit float, eight codes to a word. Hopper has no instruction for it.

Adding 2^23 rounds a small number to an integer, ties to even, and leaves that integer in the low bits.
"""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Uint32

from cute_kernels.core import ptx
from cute_kernels.core.numbers import magnitude

LARGEST = 6.0
# Takes a step of 0.5 to the step of E4M3's subnormals.
PRESCALE = 2.0**-8
_ROUNDER = 2.0**23


def _in_eights(values: Sequence[Float32]) -> list[Sequence[Float32]]:
    return [values[start : start + 8] for start in range(0, len(values), 8)]


def encode(values: Sequence[Float32], factor: Float32) -> list[Uint32]:
    """Encode finite values times `factor`."""
    return [_encode_word(eight, factor) for eight in _in_eights(values)]


def encode_prescaled(values: Sequence[Float32]) -> list[Uint32]:
    """The faster way, for values that were below 6.5 before they were multiplied by `PRESCALE`. Needs sm_89."""
    return [_encode_prescaled_word(eight) for eight in _in_eights(values)]


def nearest(size: Float32) -> Float32:
    """The value of the code for a magnitude."""
    size = ptx.smaller(size, LARGEST)
    # Beside this multiple of itself the value keeps one mantissa bit, and below 1.5 the steps stay at 0.5.
    anchor = ptx.larger(size, 1.5)
    return ptx.fma(anchor, 2.0**22, ptx.fma(anchor, -(2.0**22), size))


def _encode_word(values: Sequence[Float32], factor: Float32) -> Uint32:
    """The code rises by 2, 1 and 1/2 for each unit of magnitude in turn, so it is the least of three lines."""
    word = Uint32(0)
    for index, value in enumerate(values):
        scaled = ptx.multiply(value, factor)
        code = Uint32(0x4B000007)
        for slope, intercept in ((2.0, 0), (1.0, 2), (0.5, 4)):
            code = cutlass.min(code, ptx.fma(magnitude(scaled), slope, _ROUNDER + intercept).bitcast(Uint32))
        word |= (code & 7 | scaled.bitcast(Uint32) >> 28 & 8) << 4 * index
    return word


def _encode_prescaled_word(values: Sequence[Float32]) -> Uint32:
    """Counts steps with the FP8 converter.

    The codes are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart. Halving a value 0, 1 or 2 times makes its
    spacing 0.5, and the code is then the count of such steps plus twice the halvings. Next to 2 and 4 either
    spacing gives the same code, so floor(value / 2.2) serves as the number of halvings. E4M3's subnormals are
    evenly spaced by 2^-9, so its converter does the counting, two values an instruction, and keeps the sign.
    """
    halved, halvings = [], Uint32(0)
    for scaled in reversed(values):
        count = ptx.fma(magnitude(scaled), 1 / (2.2 * PRESCALE), _ROUNDER, "rz").bitcast(Uint32)
        halved.append((scaled.bitcast(Uint32) - (count << 23)).bitcast(Float32))
        halvings = halvings * 16 + count
    even, odd = ptx.pack_fp8("e4m3", *halved[7::-2]), ptx.pack_fp8("e4m3", *halved[6::-2])
    rounder_bits = 2 * 0x11 * 0x4B000000 % 2**32
    return _nibbles(even, odd) + halvings * 2 - Uint32(rounder_bits)


def _nibbles(even: Uint32, odd: Uint32) -> Uint32:
    """Interleave two words whose bytes hold a sign in bit 7 and a magnitude in bits 0 to 2."""
    return ptx.blend(even, odd << 4, 0x0F0F0F0F) + ptx.blend(even >> 4, odd, 0x0F0F0F0F)


def decode(word: Uint32, count: int) -> list[Float32]:
    """A code's bits, put at the bottom of an fp32 exponent, are its value times 2^-126."""
    values = []
    for index in range(count):
        spread = ((word << 28 - 4 * index).bitcast(Int32) >> 6).bitcast(Uint32) & Uint32(0x81C00000)
        values.append(ptx.multiply(spread.bitcast(Float32), 2.0**126))
    return values
