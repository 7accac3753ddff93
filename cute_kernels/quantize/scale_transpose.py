"""Turns fp32 scales in the "column" layout into the "row" layout, for one array or two. It destroys the former."""

import functools
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, when
from cute_kernels.core.numbers import elements, fragment_of
from cute_kernels.core.tile import ceil_div, load_vector, store_vector
from cute_kernels.runtime.device import Architecture

# A thread takes four rows of a column, so a warp reads and writes whole sectors.
_THREADS, _COLUMNS, _PASSES = 256, 16, 2
_ROWS_AT_ONCE = _THREADS // _COLUMNS * 4
# A column is made of whole lines of the cache.
ROW_MULTIPLE = 32


def _blocks(rows: Int64, columns: Int64) -> Int32:
    return Int32(ceil_div(rows, _PASSES * _ROWS_AT_ONCE) * ceil_div(columns, _COLUMNS))


@dataclass(frozen=True)
class ScaleTransposeKernel:
    architecture: Architecture
    arrays: int

    def argument_types(self) -> list[Any]:
        """The arrays' sources, their targets, their numbers of rows, and those of columns."""
        return [Int64] * (4 * self.arrays)

    def _each(self, arguments: tuple) -> list[tuple]:
        return [arguments[at :: self.arrays] for at in range(self.arrays)]

    def _grid(self, arguments: tuple) -> Int32:
        return sum(_blocks(rows, columns) for *_, rows, columns in self._each(arguments))

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_transpose_scales(arguments).launch(
            grid=[self._grid(arguments), 1, 1],
            block=[_THREADS, 1, 1],
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_transpose_scales(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: tuple) -> None:
        block = cute.arch.block_idx()[0]
        # This kernel is over too soon to let the next one start after the wait.
        when(self.architecture.overlaps_launches, cute.arch.griddepcontrol_launch_dependents)
        await_earlier_kernels(self.architecture)
        for array in self._each(arguments):
            blocks = _blocks(*array[2:])
            when(Uint32(block) < Uint32(blocks), functools.partial(_transpose, Uint32(block), *array))
            block -= blocks


def _transpose(block: Uint32, source: Int64, target: Int64, rows: Int64, columns: Int64) -> None:
    thread, column_blocks = Uint32(cute.arch.thread_idx()[0]), Uint32(ceil_div(columns, _COLUMNS))
    first = Int64(block // column_blocks) * (_PASSES * _ROWS_AT_ONCE) + Int64(thread // _COLUMNS * 4)
    column = Int64(block % column_blocks * _COLUMNS + thread % _COLUMNS)
    own_rows = [first + at * _ROWS_AT_ONCE for at in range(_PASSES)]
    places = [(source + 4 * (column * rows + row), (row < rows) & (column < columns)) for row in own_rows]
    fours = [load_vector(Float32, place, 4, inside) for place, inside in places]
    for row, four, (_, inside) in zip(own_rows, fours, places, strict=True):
        for at, scale in enumerate(elements(four)):
            store_vector(fragment_of([scale], Float32), target + 4 * ((row + at) * columns + column), inside)
    # The sources would otherwise linger in L2.
    cute.arch.barrier()
    for place, inside in places:
        when(inside & (first & ROW_MULTIPLE - 1 == 0), functools.partial(ptx.discard_line, place))
