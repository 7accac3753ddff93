"""The 8-bit floats. Only encoding uses the hardware's conversion, and only where there is one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from cutlass import Float32, Int32, Uint32

from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.core.numbers import magnitude
from cute_kernels.runtime.device import Architecture


class Float8(NamedTuple):
    name: str
    mantissa_bits: int
    bias: int
    largest: float

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def _dropped_bits(self) -> int:
        return 23 - self.mantissa_bits

    def round_normal(self, value: Float32) -> Float32:
        """Round a value within the positive normal range, ties to even."""
        # Beside a large enough multiple of itself, the value loses its low bits.
        return ptx.fma(value, 2.0**self._dropped_bits, ptx.fma(value, -(2.0**self._dropped_bits), value))

    def byte_of_normal(self, rounded: Float32) -> Uint32:
        return (rounded.bitcast(Uint32) >> self._dropped_bits) - (127 - self.bias << self.mantissa_bits)

    def normal_of_byte(self, byte: Uint32) -> Float32:
        return (byte + (127 - self.bias << self.mantissa_bits) << self._dropped_bits).bitcast(Float32)

    def encode(self, values: Sequence[Float32], factor: Float32, architecture: Architecture) -> list[Uint32]:
        """Round and saturate finite values times `factor`, four to a word."""
        scaled = [ptx.multiply(value, factor) for value in values]
        fours = [scaled[start : start + 4] for start in range(0, len(scaled), 4)]
        if architecture.converts_fp8:
            return [ptx.pack_fp8(self.name, *four) for four in fours]
        return [sum((self._byte(value) << 8 * index for index, value in enumerate(four)), Uint32(0)) for four in fours]

    def _byte(self, value: Float32) -> Uint32:
        size = ptx.smaller(magnitude(value), self.largest)
        steps = ptx.fma(size, 2.0**self.mantissa_bits / self.smallest_normal, 2.0**23).bitcast(Uint32) & 0x7F
        byte = select(size < self.smallest_normal, steps, self.byte_of_normal(self.round_normal(size)))
        return byte | value.bitcast(Uint32) >> 24 & 0x80

    def decode(self, word: Uint32, count: int) -> list[Float32]:
        """A byte's bits, put at the bottom of an fp32 exponent, are its value times 2^(bias - 127)."""
        values, body = [], 0x7F << self._dropped_bits
        for index in range(count):
            spread = ((word << 24 - 8 * index).bitcast(Int32) >> 24 - self._dropped_bits).bitcast(Uint32)
            small = (spread & Uint32(0x80000000 | body)).bitcast(Float32)
            value = ptx.multiply(small, 2.0 ** (127 - self.bias))
            # E4M3 has only NaN up there. E5M2 has infinities first, which a product keeps, and then NaN.
            special = value * math.inf if self.name == "e5m2" else Float32(math.nan)
            if self.name == "e5m2":
                special = select(magnitude(value) > 65536.0, Float32(math.nan), special)
            values.append(select(magnitude(value) > self.largest, special, value))
        return values


E4M3 = Float8("e4m3", 3, 7, 448.0)
E5M2 = Float8("e5m2", 2, 15, 57344.0)
OF_DTYPE = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}


def decode_e8m0(byte: Uint32) -> Float32:
    """2^(byte - 127), or NaN for 0xFF. At both ends of the range that sets the mantissa's top bit."""
    return (byte << 23 | select(byte + 1 & 0xFE == 0, Uint32(0x400000), Uint32(0))).bitcast(Float32)
