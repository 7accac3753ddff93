"""What the consumers do to x before the main loop."""

import functools
import operator
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import when
from cute_kernels.core.numbers import ELEMENT_TYPES, narrow, pairwise, widen, words
from cute_kernels.core.tile import ceil_div, load_vector
from cute_kernels.gemm.problem import Arguments
from cute_kernels.gemm.shared import SharedLayout

_VECTOR = 8


def prefetch_norm_weight(layout: SharedLayout, call: Arguments) -> None:
    problem = layout.problem
    if problem.norm_dtype is not None:
        size, is_first = problem.width * problem.norm_dtype.itemsize, cute.arch.block_idx()[0] == 0
        when(is_first & (cute.arch.thread_idx()[0] == 0), lambda: ptx.prefetch_to_l2(call.norm_weight, Int32(size)))


def normalize(layout: SharedLayout, call: Arguments, shared: Int32) -> None:
    """Leave the RMSNorm of x in shared memory, in the weight format's order. One tile must hold all its rows."""
    problem, tile, thread = layout.problem, layout.tile, cute.arch.thread_idx()[0]
    if problem.norm_dtype is None:
        return
    dtype, width, padded = ELEMENT_TYPES[problem.dtype], problem.width, layout.k_stages * tile.depth
    firsts = range(0, padded, tile.consumers * _VECTOR)

    def is_within(first: int, end: int) -> Any:
        return first + tile.consumers * _VECTOR <= end or thread * _VECTOR < end - first

    def load(element_type: Any, address: Int64, exists: Any = True) -> list[cute.Tensor]:
        size = element_type.width // 8
        start = address + Int64(thread * (_VECTOR * size))
        return [load_vector(element_type, start + at * size, _VECTOR, is_within(at, width) & exists) for at in firsts]

    def store(row: int, first: int, pairs: list[Uint32]) -> None:
        column = Uint32(first + thread * _VECTOR)
        stage, offset = Int32(column // tile.depth), Int32(column % tile.depth) * 2
        ptx.store_shared_words(shared + layout.resident_x(stage) + layout.x.place(Int32(row), offset), pairs)

    rows = [load(dtype, call.x + 2 * row * width, row == 0 or row < call.rows) for row in range(tile.rows)]
    weights = load(ELEMENT_TYPES[problem.norm_dtype], call.norm_weight)
    totals = _sums_of_squares(layout, rows, shared)
    for row, (vectors, total) in enumerate(zip(rows, totals, strict=True)):
        factor = ptx.rsqrt(ptx.fma(total, 1 / width, call.eps))
        for first, x, weight in zip(firsts, vectors, weights, strict=True):
            y = [
                value * factor * (each + call.weight_offset)
                for value, each in zip(widen(x), widen(weight), strict=True)
            ]
            pairs = problem.weights.in_order(words(narrow(y, dtype)))
            when(is_within(first, padded), functools.partial(store, row, first, pairs))
    ptx.barrier_of(tile.consumers)


def _sums_of_squares(layout: SharedLayout, rows: list[list[cute.Tensor]], shared: Int32) -> list[Float32]:
    thread, warps = cute.arch.thread_idx()[0], layout.tile.consumers // 32
    places = [shared + layout.squares + row * layout.squares_bytes for row in range(len(rows))]
    for place, vectors in zip(places, rows, strict=True):
        total = pairwise(operator.add, [_sum_of_squares(vector) for vector in vectors])
        for distance in (1, 2, 4, 8, 16):
            total += cute.arch.shuffle_sync_bfly(total, distance)
        when(thread & 31 == 0, functools.partial(ptx.store_shared, place + (thread >> 5) * 4, total.bitcast(Uint32)))
    ptx.barrier_of(layout.tile.consumers)
    loaded = [[w for at in range(ceil_div(warps, 4)) for w in ptx.load_shared(place + 16 * at, 16)] for place in places]
    return [pairwise(operator.add, [word.bitcast(Float32) for word in each[:warps]]) for each in loaded]


def _sum_of_squares(vector: cute.Tensor) -> Float32:
    return functools.reduce(lambda total, value: ptx.fma(value, value, total), widen(vector), Float32(0.0))
