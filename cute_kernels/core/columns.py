"""Matrices that are reduced down their columns. Their sizes come at run time, so they cause few compiles."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import repeat, when
from cute_kernels.core.operands import VECTOR_BYTES, Geometry, RowOperands, Rows, alignment
from cute_kernels.core.reduce import Combine, down_threads
from cute_kernels.core.tile import ceil_div, load_vector, store_vector


@dataclass(frozen=True)
class ColumnTile:
    """A block takes `matrices` matrices with `across` by `down` threads each.

    In a round, a thread takes `vector` neighbouring columns in `steps` rows that lie `down` apart.
    """

    vector: int
    across: int
    down: int
    steps: int
    matrices: int

    @property
    def height(self) -> int:
        return self.down * self.steps

    @property
    def block_threads(self) -> int:
        return self.across * self.down * self.matrices


class Extent(NamedTuple):
    """A matrix is cut into `parts` of `part_height` rows, for different blocks."""

    height: Any
    width: Any
    parts: Any
    part_height: Any

    @staticmethod
    def cut(height: int, width: int, tile: ColumnTile, rounds: int) -> "Extent":
        return Extent(height, width, ceil_div(height, rounds * tile.height), rounds * tile.height)


class Matrix(NamedTuple):
    """One matrix of a tensor, inside a kernel."""

    rows: Rows
    address: Int64
    row_stride: Int64


def widest_vector(geometries: Sequence[Geometry]) -> int:
    dtype, shape = geometries[0][:2]
    return math.gcd(VECTOR_BYTES, *map(alignment, geometries), shape[-1] * dtype.itemsize) // dtype.itemsize


@dataclass(frozen=True)
class Matrices:
    """Tensors `[..., height, width]` with dense rows and the same leading dimensions.

    The run-time arguments are those of `operands`, each tensor's row stride, and an `Extent`.
    """

    tile: ColumnTile
    operands: RowOperands

    @staticmethod
    def plan(tile: ColumnTile, geometries: Sequence[Geometry], extent: Extent) -> tuple["Matrices", list[int]]:
        operands, arguments = RowOperands.plan_starts(geometries, 2)
        return Matrices(tile, operands), [*arguments, *(geometry[2][-2] for geometry in geometries), *extent]

    @property
    def argument_count(self) -> int:
        return self.operands.argument_count + len(self.operands.operands) + len(Extent._fields)

    def _extent(self, arguments: Sequence[Int64]) -> Extent:
        return Extent(*arguments[self.argument_count - len(Extent._fields) : self.argument_count])

    def _strips(self, extent: Extent) -> Int64:
        return ceil_div(extent.width, self.tile.across * self.tile.vector)

    def blocks(self, arguments: Sequence[Int64]) -> Int32:
        extent, count = self._extent(arguments), self.operands.row_count(arguments)
        return Int32(ceil_div(count, self.tile.matrices) * extent.parts * self._strips(extent))

    def bind(self, arguments: Sequence[Int64]) -> tuple["ColumnLane", list[Matrix]]:
        tile, extent, remaining = self.tile, self._extent(arguments), iter(arguments)
        thread, block = cute.arch.thread_idx()[0], Uint32(cute.arch.block_idx()[0])
        strips, parts = Uint32(self._strips(extent)), Uint32(extent.parts)
        x, y = thread % tile.across, thread // tile.across % tile.down
        z = thread // (tile.across * tile.down) if tile.matrices > 1 else 0
        matrix = Int64(block // strips // parts) * tile.matrices + z
        column = (Int64(block % strips) * tile.across + x) * tile.vector
        inside = (column < extent.width) & (matrix < self.operands.row_count(arguments))
        lane = ColumnLane(tile, extent, (x + z * tile.across, y), Int64(block // strips % parts), column, inside)
        return lane, _matrices(self.operands.bind(remaining), remaining, matrix)


def _matrices(tensors: Sequence[Any], row_strides: Iterator[Int64], matrix: Int64) -> list[Matrix]:
    return [Matrix(rows, rows.pointer(matrix).toint(), next(row_strides)) for rows in tensors]


@dataclass(frozen=True)
class ColumnLane:
    """One thread's share of one part of one matrix."""

    tile: ColumnTile
    extent: Extent
    # Across all the block's matrices, and down.
    place: tuple[Int32, Int32]
    part: Int64
    column: Int64
    inside: Any

    @property
    def first_row(self) -> Int64:
        return self.part * self.extent.part_height

    def each_round(self, body: Callable[[Int64], None]) -> None:
        """`body` takes the round's first row."""
        stop = cutlass.min(self.first_row + self.extent.part_height, self.extent.height)
        repeat(self.first_row, stop, self.tile.height, body)

    def _address(self, matrix: Matrix, row: Any) -> Int64:
        return matrix.address + (row * matrix.row_stride + self.column) * matrix.rows.operand.dtype.itemsize

    def _steps(self, matrix: Matrix, first_row: Int64) -> Iterator[tuple[Int64, Any]]:
        """Each step's address, and whether it lies in the matrix."""
        tile, row = self.tile, first_row + self.place[1]
        rows_left = Int32(cutlass.min(self.extent.height - row, tile.height))
        start, row_bytes = self._address(matrix, row), matrix.row_stride * matrix.rows.operand.dtype.itemsize
        for offset in range(0, tile.height, tile.down):
            yield start + offset * row_bytes, self.inside & (offset < rows_left)

    def prefetch(self, matrix: Matrix) -> None:
        """Start the first round on its way to L2."""
        for address, inside in self._steps(matrix, self.first_row):
            when(inside, functools.partial(ptx.prefetch_line_to_l2, address))

    def load(self, matrix: Matrix, first_row: Int64, padding: float = 0.0) -> list[cute.Tensor]:
        dtype, vector = matrix.rows.dtype, self.tile.vector
        return [load_vector(dtype, at, vector, inside, padding) for at, inside in self._steps(matrix, first_row)]

    def store(self, matrix: Matrix, first_row: Int64, fragments: Sequence[cute.Tensor]) -> None:
        for (address, inside), fragment in zip(self._steps(matrix, first_row), fragments, strict=True):
            store_vector(fragment, address, inside)

    def load_row(self, matrix: Matrix, row: Any) -> cute.Tensor:
        return load_vector(matrix.rows.dtype, self._address(matrix, row), self.tile.vector, self.inside)

    def store_row(self, matrix: Matrix, row: Any, fragment: cute.Tensor) -> None:
        """Of the threads that hold a column's result, the top one writes it."""
        write = functools.partial(store_vector, fragment, self._address(matrix, row))
        when(self.inside & (self.place[1] == 0), write)

    def combined(self, combine: Combine, values: Sequence[Float32]) -> list[Float32]:
        return down_threads(combine, values, self.place, (self.tile.across * self.tile.matrices, self.tile.down))
