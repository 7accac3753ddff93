"""RoPE on a head that is dealt out to threads as a norm's row is."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.core.numbers import narrow, widen
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import Lane, Tile
from cute_kernels.rope.angles import Angles


class _Piece(NamedTuple):
    """Neighbouring values that are treated alike. Each becomes `value * cos + partner * sin`, if the piece `turns`."""

    turns: Any
    cos: Sequence[Float32]
    sin: Sequence[Float32]
    partner_column: Int32


def exchange_buffer(tile: Tile, dtype: Any) -> cute.Pointer:
    """Where threads find their partners' values. A kernel makes one, since one for each head might not fit."""
    return cute.arch.alloc_smem(dtype, tile.span * tile.rows, VECTOR_BYTES)


class Rotation:
    """One thread's share of one token's angles. `look_up(first, count)` gives those of neighbouring pairs."""

    def __init__(
        self,
        lane: Lane,
        pairs: int,
        interleaved: bool,
        turns_back: bool,
        look_up: Callable[[Int32, int], Angles],
        exchange: cute.Pointer,
    ) -> None:
        tile, self._exchange = lane.tile, exchange
        self._lane, self._pairs, self._interleaved, self._turns_back = lane, pairs, interleaved, turns_back
        self._size = math.gcd(tile.chunk, 2 * pairs if interleaved else pairs)
        self._step_width, self._look_up = tile.threads * tile.chunk, look_up
        offsets = range(0, tile.chunk, self._size)
        self._pieces = [[self._piece(step, offset) for offset in offsets] for step in range(tile.steps)]

    def _piece(self, step: int, offset: int) -> _Piece:
        pairs, size, column = self._pairs, self._size, self._lane.column(step) + offset

        def is_below(limit: int) -> Any:
            start = step * self._step_width
            return column < limit if start < limit < start + self._step_width else start < limit

        turns, leads = is_below(2 * pairs), is_below(pairs)
        if turns is False:
            return _Piece(False, [], [], column)
        first = column // 2 if self._interleaved else select(leads, column, column - pairs)
        cos, sin, self._known = self._look_up(select(turns, first, Int32(0)), size // 2 if self._interleaved else size)
        cos = [select(self._known, value, Float32(math.nan)) for value in cos]
        sin = [-value for value in sin] if self._turns_back else sin
        if self._interleaved:
            return _Piece(turns, [c for c in cos for _ in range(2)], [each for s in sin for each in (-s, s)], column)
        partner_column = select(turns, select(leads, column + pairs, column - pairs), column)
        return _Piece(turns, cos, [select(leads, -value, value) for value in sin], partner_column)

    def apply(self, fragments: Sequence[cute.Tensor]) -> list[cute.Tensor]:
        """Every thread of the block must call it."""
        results = []
        for fragment, partners, pieces in zip(fragments, self._partners(fragments), self._pieces, strict=True):
            values = widen(fragment)
            for index, value in enumerate(values):
                piece, place = pieces[index // self._size], index % self._size
                values[index] = select(self._known, value, Float32(math.nan))
                if piece.turns is not False:
                    turned = ptx.fma(value, piece.cos[place], partners[index] * piece.sin[place])
                    values[index] = select(piece.turns, turned, values[index])
            results.append(narrow(values, fragment.element_type))
        return results

    def _partners(self, fragments: Sequence[cute.Tensor]) -> list[list[Float32]]:
        if not self._interleaved and self._pairs % self._step_width:
            return self._partners_from_other_threads(fragments)
        values = [widen(fragment) for fragment in fragments]
        if self._interleaved:
            return [[step[index ^ 1] for index in range(len(step))] for step in values]
        half = self._pairs // self._step_width
        return [*values[half : 2 * half], *values[:half], *values[2 * half :]]

    def _partners_from_other_threads(self, fragments: Sequence[cute.Tensor]) -> list[list[Float32]]:
        lane, tile, dtype = self._lane, self._lane.tile, fragments[0].element_type

        def at(column: Int32, count: int) -> cute.Tensor:
            offset = cute.assume(lane.row_in_block * tile.span + column, divby=count)
            return cute.make_tensor(self._exchange + offset, cute.make_layout(count))

        def read(piece: _Piece) -> list[Float32]:
            fragment = cute.make_rmem_tensor(self._size, dtype)
            cute.autovec_copy(at(piece.partner_column, self._size), fragment)
            return widen(fragment)

        for step, fragment in enumerate(fragments):
            cute.autovec_copy(fragment, at(lane.column(step), tile.chunk))
        cute.arch.barrier()
        partners = [[value for piece in pieces for value in read(piece)] for pieces in self._pieces]
        # The next head overwrites them.
        cute.arch.barrier()
        return partners
