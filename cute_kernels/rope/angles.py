"""The two sources of RoPE's angles. Each gives one thread the cos and sin of `count` neighbouring pairs.

Their `arguments` are the addresses of their tensors, and then what `argument_types` lists.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Float64, Int32, Int64, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.core.numbers import ELEMENT_TYPES, elements, widen
from cute_kernels.core.operands import global_pointer

# Adding and subtracting this rounds an fp64 number to an integer.
_ROUNDER = 1.5 * 2.0**52


class Token(NamedTuple):
    batch: Int64
    index: Int64
    position: Int64 | None


class Angles(NamedTuple):
    cos: list[Float32]
    sin: list[Float32]
    # False for a position outside the table.
    known: Any


def _load(dtype: torch.dtype, alignment: int, address: Int64, offset: Any, count: int) -> cute.Tensor:
    alignment = math.gcd(alignment, count * dtype.itemsize)
    pointer = global_pointer(ELEMENT_TYPES[dtype], address + Int64(offset) * dtype.itemsize, alignment)
    fragment = cute.make_rmem_tensor(count, ELEMENT_TYPES[dtype])
    cute.autovec_copy(cute.make_tensor(pointer, cute.make_layout(count)), fragment)
    return fragment


def position_of(
    dtype: torch.dtype | None, address: Sequence[Int64], strides: Sequence[Int64], token: Token
) -> Int64 | None:
    if dtype is None:
        return None
    return Int64(_load(dtype, dtype.itemsize, address[0], token.batch * strides[0] + token.index * strides[1], 1)[0])


@dataclass(frozen=True)
class Table:
    dtype: torch.dtype
    alignment: int
    tensor_count = 2

    def argument_types(self) -> list[Any]:
        """The batch and row strides of each table, and the number of rows."""
        return [Int64] * 5

    def angles(self, arguments: Sequence[Any], token: Token, first: Int32, count: int, pairs: int) -> Angles:
        cos_address, sin_address, *strides, table_rows = arguments
        row, known = token.index, True
        if token.position is not None:
            known = (token.position >= 0) & (token.position < table_rows)
            row = select(known, token.position, Int64(0))
        cos, sin = (
            widen(_load(self.dtype, self.alignment, address, token.batch * by_batch + row * by_row + first, count))
            for address, by_batch, by_row in ((cos_address, *strides[:2]), (sin_address, *strides[2:]))
        )
        return Angles(cos, sin, known)


@dataclass(frozen=True)
class Computed:
    """The angle is reduced to within half a turn in fp64, and only then handed to the fast sine."""

    # Of `inv_freq`, if there is one.
    dtype: torch.dtype | None
    alignment: int

    @property
    def tensor_count(self) -> int:
        return int(self.dtype is not None)

    def argument_types(self) -> list[Any]:
        """The ratio of neighbouring frequencies, used without `inv_freq`, and the scale."""
        return [Float64, Float32]

    def angles(self, arguments: Sequence[Any], token: Token, first: Int32, count: int, pairs: int) -> Angles:
        *address, ratio, scale = arguments
        if self.dtype is None:
            frequencies = _powers(ratio, first, count, pairs)
        else:
            frequencies = [f.to(Float64) for f in elements(_load(self.dtype, self.alignment, address[0], first, count))]
        cos, sin, position = [], [], Float64(token.position) * (1 / math.tau)
        for frequency in frequencies:
            whole_turns = cute.math.fma(position, frequency, Float64(_ROUNDER)) - _ROUNDER
            angle = cute.math.fma(position, frequency, -whole_turns).to(Float32) * math.tau
            cos.append(ptx.approximate("cos", angle) * scale)
            sin.append(ptx.approximate("sin", angle) * scale)
        return Angles(cos, sin, True)


def _powers(ratio: Float64, first: Int32, count: int, limit: int) -> list[Float64]:
    """Return `ratio` to the powers from `first`, a multiple of `count`.

    Each is a product over its exponent's bits from the highest down, so its rounding does not depend on `count`.
    """
    squares = [ratio]
    while 1 << len(squares) < limit:
        squares.append(squares[-1] * squares[-1])
    powers = [Float64(1.0)]
    for bit, square in reversed(list(enumerate(squares))):
        if 1 << bit >= count:
            powers = [powers[0] * select(first >> bit & 1 == 1, square, Float64(1.0))]
        else:
            powers = [value for power in powers for value in (power, power * square)]
    return powers
