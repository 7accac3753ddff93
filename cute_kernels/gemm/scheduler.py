"""Which tile each CTA takes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from cute_kernels.core.control import pick
from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm.problem import Arguments, Matrix, Problem
from cute_kernels.gemm.tile import ProductTile


class Work(NamedTuple):
    # One, or an activation's gate and up, which then have half of the tile each.
    matrices: Sequence[Matrix]
    # The place of the first of them among the call's matrices.
    index: Any
    first_row: Int64
    rows: Int32
    first_output: Int64
    outputs: Int32
    # Where the tile begins in a row of y, and that row's length.
    first_column: Int64
    columns: Int64
    # The first row of x, which only a grouped product tells from that of y, and its expert's first in the stack.
    x_row: Int64
    expert_row: Any = 0


def _sections(problem: Problem, call: Arguments) -> list[Int64]:
    """The widths of the products that lie side by side in y."""
    return [matrix.outputs for matrix in call.matrices[:: problem.factors]]


def column_tiles(problem: Problem, tile_outputs: int, call: Arguments) -> Int32:
    columns = tile_outputs // problem.factors
    return Int32(sum(Uint32(outputs + (columns - 1)) // columns for outputs in _sections(problem, call)))


def grid_size(problem: Problem, tile: ProductTile, call: Arguments) -> Int32:
    return Int32(ceil_div(call.rows, tile.rows)) * column_tiles(problem, tile.outputs, call)


def assign(problem: Problem, tile: ProductTile, call: Arguments) -> Work:
    block = Uint32(cute.arch.block_idx()[0])
    # CTAs that read the same weights run together, so that all but one find them in L2.
    row_tiles = Uint32(call.rows + (tile.rows - 1)) // tile.rows
    return work_of(problem, (tile.rows, tile.outputs), call, block % row_tiles, block // row_tiles)


def work_of(problem: Problem, shape: tuple[Any, int], call: Arguments, row_tile: Uint32, column_tile: Uint32) -> Work:
    """`shape` is a tile's rows of x and of the weights."""
    tile_rows, tile_columns, first_row = shape[0], shape[1] // problem.factors, Int64(row_tile) * Int64(shape[0])
    sections, matrices = _sections(problem, call), call.matrices
    tile_counts = [Uint32(outputs + (tile_columns - 1)) // tile_columns for outputs in sections[:-1]]
    first_tiles = list(itertools.accumulate(tile_counts, initial=Uint32(0)))
    *first_columns, columns = itertools.accumulate(sections, initial=Int64(0))
    index = sum(Int32(column_tile >= first) for first in first_tiles[1:])
    if len(sections) > 1:
        planes, *fields = zip(*matrices, strict=True)
        chosen = [None if each[0] is None else pick(index, each) for each in fields]
        matrices = [Matrix([pick(index, each) for each in zip(*planes, strict=True)], *chosen)]
    first_output = Int64(column_tile - pick(index, first_tiles)) * tile_columns
    return Work(
        matrices,
        index,
        first_row,
        Int32(cutlass.min(call.rows - first_row, Int64(tile_rows))),
        first_output,
        Int32(cutlass.min(matrices[0].outputs - first_output, tile_columns)),
        pick(index, first_columns) + first_output,
        columns,
        first_row,
    )
