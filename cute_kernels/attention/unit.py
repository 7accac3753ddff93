"""Which queries a CTA takes, and which keys they see."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32

from cute_kernels.attention.problem import CHUNK, Problem, Scalars, Tensors
from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.core.tile import ceil_div

# Beyond any token, with room for a few more in 32 bits.
FARTHEST = 2**30


class Unit(NamedTuple):
    sequence: Int32
    kv_head: Int32
    first_row: Int32
    group: int

    @staticmethod
    def of(problem: Problem, call: Scalars, index: Uint32) -> "Unit":
        row_tiles, kv_heads = ceil_div(Uint32(call.tokens) * problem.group, CHUNK), Uint32(call.kv_heads)
        head, first_row = index // row_tiles, Int32(index % row_tiles) * CHUNK
        return Unit(Int32(head // kv_heads), Int32(head % kv_heads), first_row, problem.group)

    def token(self, row: Any) -> Int32:
        return Int32(Uint32(self.first_row + row) // self.group)

    def head(self, row: Any) -> Int32:
        return self.kv_head * self.group + Int32(Uint32(self.first_row + row) % self.group)


class Span(NamedTuple):
    """The tokens from `first` up to `length` are read from the cache. Whatever the tensors hold, they lie in it."""

    first: Int32
    length: Int32
    start: Int32
    fits: Any

    @staticmethod
    def counts(tensors: Tensors, unit: Unit) -> list[Int64]:
        return [
            Int64(0 if each is None else ptx.load_fresh(each.dtype, each.at(unit.sequence)))
            for each in (tensors.lengths, tensors.starts)
        ]

    @staticmethod
    def of(call: Scalars, counts: list[Int64]) -> "Span":
        fits = (counts[0] >= 0) & (counts[0] <= Int64(call.longest))
        length, start = select(fits, Int32(counts[0]), 0), Int32(cutlass.min(cutlass.max(counts[1], 0), FARTHEST))
        return Span(cutlass.min(cutlass.max(start, length - call.window + 1), length), length, start, fits)

    def earliest(self, call: Scalars, token: Int32) -> Int32:
        """The first key that one of the new tokens sees."""
        return cutlass.max(self.start, self.length + token - call.window + 1)
