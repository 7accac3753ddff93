"""Turns codes and scales into exact pairs of 16-bit floats, `SHORTFALL` times too small.

A code's bits, put at the bottom of a 16-bit float's exponent, are its value times 2^-126 in bf16 or 2^-14 in fp16.
The scale makes up for as much of that as its own range allows.
"""

from typing import Any

import cutlass
from cutlass import Uint32

from cute_kernels.core import ptx
from cute_kernels.formats.float8 import E4M3
from cute_kernels.runtime.device import Architecture

SHORTFALL = 2.0**7
# The bits of 2^119 and of 2^7.
_BOOSTS = {cutlass.BFloat16: 0x7B00, cutlass.Float16: 0x5800}


def scale_pair(two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Uint32:
    if architecture.converts_fp8:
        pair = ptx.unpack_e4m3(two_bytes, dtype)
    else:
        low, high = E4M3.decode(two_bytes, 2)
        pair = ptx.pack_pair(low, high, dtype)
    return ptx.scale_pair(pair, Uint32(_BOOSTS[dtype]), 0, dtype)


def code_pairs(word: Uint32, dtype: Any) -> list[Uint32]:
    """Of a word's eight codes, pair i holds codes i and i + 4."""
    if dtype is cutlass.BFloat16:
        # One product puts a code in two places, and the mask keeps the sign of one and the magnitude of the other.
        doubled = [(each & 0xF000F << at) * (0x1040 >> at) for each in (word, word >> 8) for at in (0, 4)]
        return [each & Uint32(0x81C081C0) for each in doubled]
    # A code lies within the upper byte of an fp16, so four are spread at once.
    even, odd = ptx.blend(word << 4, word << 1, 0x80808080), ptx.blend(word, word >> 3, 0x80808080)
    return [each & Uint32(0x8E008E00) for each in (even << 8, odd << 8, even, odd)]


def four_apart(pairs: list[Uint32]) -> list[Uint32]:
    """Eight neighbouring 16-bit values, paired again as i and i + 4."""
    return [ptx.permute_bytes(pairs[low], pairs[low + 2], halves) for low in (0, 1) for halves in (0x5410, 0x7632)]
