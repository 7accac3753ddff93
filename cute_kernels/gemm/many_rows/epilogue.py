"""From a warp's sums straight to y. Eight threads store 32 neighbouring bytes of a row."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import when
from cute_kernels.core.numbers import ELEMENT_TYPES, narrow, widen
from cute_kernels.core.tile import load_vector, store_vector
from cute_kernels.gemm.epilogues import activated
from cute_kernels.gemm.many_rows.mainloop import MainLoop
from cute_kernels.gemm.problem import Arguments, Stack
from cute_kernels.gemm.scheduler import Work
from cute_kernels.gemm.tile import X_ROWS


class Epilogue:
    """Make it before the main loop, which then hides the latency of its loads."""

    def __init__(self, loop: MainLoop, call: Arguments, work: Work) -> None:
        self._loop, self._call, self._work, problem = loop, call, work, loop.problem
        self._global_scales = [
            None if matrix.global_scale is None else load_vector(Float32, matrix.global_scale, 1)
            for matrix in work.matrices
        ]
        self._biases, self._x_scales = [], []
        if problem.bias_dtype is not None:
            dtype = ELEMENT_TYPES[problem.bias_dtype]
            stride = problem.bias_dtype.itemsize * (problem.stack or Stack()).bias_stride
            for factor, offset in loop.rows:
                address = work.matrices[factor].bias + (work.first_output + Int64(loop.output + offset)) * stride
                self._biases.append(load_vector(dtype, address, 1, loop.output + offset < work.outputs))
        if problem.has_fp8_x:
            start = call.x_scales + 4 * (work.first_row + Int64(loop.lane))
            firsts = range(0, loop.tile.rows, 32)
            self._x_scales = [load_vector(Float32, start + 4 * at, 1, loop.lane + at < work.rows) for at in firsts]

    def __call__(self, row_factors: list[Any], finishes: Sequence[Any]) -> None:
        """`finishes` says of each part of the tile whether its sums are whole in this CTA."""
        loop, call, work, problem = self._loop, self._call, self._work, self._loop.problem
        dtype, vector = ELEMENT_TYPES[problem.dtype], min(problem.vector, loop.neighbours)
        scales = [Float32(1.0) if each is None else problem.weights.multiplier(each[0]) for each in self._global_scales]
        factors = [scales[factor] * each for (factor, _), each in zip(loop.rows, row_factors, strict=True)]
        biases = [widen(each)[0] for each in self._biases] or [Float32(0.0)] * len(factors)
        per_matrix, pitch, first_row = len(loop.rows) // problem.factors, 2 * work.columns, 2 * loop.quarter
        origin = (work.first_row + Int64(first_row)) * pitch + 2 * (work.first_column + Int64(loop.column))
        # A thread whose outputs lie past the last has no rows.
        rows_left = [(work.rows - first_row) * Int32(loop.output + offset < work.outputs) for _, offset in loop.rows]

        def place(x_tile: int, odd: int, row: int) -> tuple[Int64, Any]:
            x_row = x_tile * X_ROWS + odd
            return origin + x_row * pitch + 2 * loop.rows[row][1], x_row < rows_left[row]

        def result(x_tile: int, odd: int, row: int, x_scale: Float32 | None) -> Float32:
            products = []
            for each in range(row, len(factors), per_matrix):
                total = loop.sum_of(each, x_tile, odd)
                products.append(ptx.fma(total if x_scale is None else total * x_scale, factors[each], biases[each]))
            return activated(problem, products)

        def write(x_tiles: range) -> None:
            batch = {store: place(*store) for store in itertools.product(x_tiles, (0, 1), range(0, per_matrix, vector))}
            residuals = {
                store: load_vector(dtype, call.residual + offset, vector, inside)
                for store, (offset, inside) in batch.items()
                if problem.has_residual
            }
            x_scales = {x_row: self._x_scale(*x_row) for x_row in dict.fromkeys(store[:2] for store in batch)}
            for (x_tile, odd, row), (offset, inside) in batch.items():
                values = [result(x_tile, odd, row + at, x_scales[x_tile, odd]) for at in range(vector)]
                if residuals:
                    values = [a + b for a, b in zip(values, widen(residuals[x_tile, odd, row]), strict=True)]
                store_vector(narrow(values, dtype), call.y + offset, inside)

        for x_tiles, is_whole in zip(loop.tile.parts, finishes, strict=True):
            when(is_whole, functools.partial(write, x_tiles))

    def _x_scale(self, x_tile: int, odd: int) -> Float32 | None:
        if not self._x_scales:
            return None
        held, lane = divmod(x_tile * X_ROWS + odd, 32)
        return cute.arch.shuffle_sync(self._x_scales[held][0], lane + 2 * self._loop.quarter)
