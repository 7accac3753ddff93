"""From whole sums to y: the global scale, the bias, the gated activation and the residual, all in fp32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.activations import sigmoid_of, sigmoid_of_cubic
from cute_kernels.core.control import repeat, when
from cute_kernels.core.numbers import ELEMENT_TYPES, narrow, widen
from cute_kernels.core.tile import load_vector, store_vector
from cute_kernels.gemm.problem import Arguments, Problem, Stack
from cute_kernels.gemm.scheduler import Work
from cute_kernels.gemm.split_k import Totals
from cute_kernels.gemm.tile import ProductTile

_SIGMOIDS = {"swiglu": sigmoid_of, "geglu": sigmoid_of_cubic}


def activated(problem: Problem, products: Sequence[Float32]) -> Float32:
    if problem.activation is None:
        return products[0]
    gate, up = products
    dtype = ELEMENT_TYPES[problem.dtype]
    if isinstance(problem.activation, str):
        return gate * _SIGMOIDS[problem.activation](gate, dtype) * up
    _, slope, limit = problem.activation
    gate, up = (-ptx.larger(-each, -limit, spread_nan=True) for each in (gate, up))
    return gate * sigmoid_of(gate * slope, dtype) * (ptx.larger(up, -limit, spread_nan=True) + 1.0)


class _Task(NamedTuple):
    """Four neighbouring outputs of a row, and what is added to them, as it was loaded."""

    row: Int32
    output: Int32
    inside: list[Any]
    offset: Int64
    biases: list[list[cute.Tensor]]
    residual: list[cute.Tensor]


class Epilogue:
    """Make it before the main loop, which then hides the latency of its loads."""

    def __init__(self, problem: Problem, tile: ProductTile, call: Arguments, work: Work) -> None:
        self._problem, self._tile, self._call, self._work = problem, tile, call, work
        self._dtype, self._columns = ELEMENT_TYPES[problem.dtype], tile.outputs // problem.factors
        self._global_scales = [
            None if matrix.global_scale is None else load_vector(Float32, matrix.global_scale, 1)
            for matrix in work.matrices
        ]
        self._first = cute.arch.thread_idx()[0]
        is_one_round = tile.rows * self._columns <= 4 * tile.threads
        self._only_task = self._task(self._first) if is_one_round else None

    def __call__(self, totals: Totals) -> None:
        weights, task = self._problem.weights, self._only_task
        scales = [Float32(1.0) if each is None else weights.multiplier(each[0]) for each in self._global_scales]
        tasks, step = self._work.rows * (self._columns // 4), self._tile.threads
        if task is None:
            repeat(self._first, tasks, step, lambda index: self._write(self._task(index), totals, scales))
        else:
            when(self._first < tasks, lambda: self._write(task, totals, scales))

    def _task(self, index: Int32) -> _Task:
        problem, work, fours = self._problem, self._work, self._columns // 4
        row, output = Int32(Uint32(index) // fours), Int32(Uint32(index) % fours) * 4
        inside = [(row < work.rows) & (output + at - at % problem.vector < work.outputs) for at in range(4)]
        offset = ((work.first_row + Int64(row)) * work.columns + work.first_column + Int64(output)) * 2
        biases, residual = [], []
        if problem.bias_dtype is not None:
            dtype, size = ELEMENT_TYPES[problem.bias_dtype], problem.bias_dtype.itemsize
            size *= (problem.stack or Stack()).bias_stride
            starts = [matrix.bias + (work.first_output + Int64(output)) * size for matrix in work.matrices]
            biases = [[load_vector(dtype, start + at * size, 1, inside[at]) for at in range(4)] for start in starts]
        if problem.has_residual:
            start, vector = self._call.residual + offset, problem.vector
            residual = [load_vector(self._dtype, start + 2 * at, vector, inside[at]) for at in range(0, 4, vector)]
        return _Task(row, output, inside, offset, biases, residual)

    def _write(self, task: _Task, totals: Totals, scales: list[Float32]) -> None:
        problem, products = self._problem, []
        for factor, scale in enumerate(scales):
            sums = totals(task.row, task.output + factor * self._columns)
            biases = _values(task.biases[factor]) if task.biases else [Float32(0.0)] * 4
            products.append(
                [ptx.fma(s * problem.weights.shortfall, scale, b) for s, b in zip(sums, biases, strict=True)]
            )
        results = [activated(problem, each) for each in zip(*products, strict=True)]
        if task.residual:
            results = [a + b for a, b in zip(results, _values(task.residual), strict=True)]
        for at in range(0, 4, problem.vector):
            fragment = narrow(results[at : at + problem.vector], self._dtype)
            store_vector(fragment, self._call.y + task.offset + 2 * at, task.inside[at])


def _values(fragments: list[cute.Tensor]) -> list[Float32]:
    return [value for fragment in fragments for value in widen(fragment)]
