"""Reductions over a block's threads, and the order in which a norm sums a row.

That order depends on the row's width and dtype alone. The row is dealt out in 16-byte vectors to a fixed number of
accumulators, each takes its values in order, and the accumulators are added `pairwise`. A thread whose chunk is
several vectors holds that many neighbouring accumulators, so every encoder gets the same bits.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cutlass import Float32, Int32, cute

from cute_kernels.core.control import when
from cute_kernels.core.numbers import elements, halving, pairwise, widen
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.stages import Reduction
from cute_kernels.core.tile import Tile, ceil_div, power_of_two_at_least

Combine = Callable[[Float32, Float32], Float32]
# Takes the sums so far and one value from each input, and returns the new sums.
Accumulate = Callable[..., Sequence[Float32]]

_WIDEST_CHUNK, _MOST_ACCUMULATORS = 16, 512
_MOST_TERMS_A_ROUND = 16


def row_order(width: int, dtype: torch.dtype, inputs: int) -> Reduction:
    vector = VECTOR_BYTES // dtype.itemsize
    # About three vectors each, but enough of them for the widest chunk that any encoder takes.
    accumulators = power_of_two_at_least(ceil_div(width, 3 * vector))
    return Reduction(vector, min(max(accumulators, _WIDEST_CHUNK // vector), _MOST_ACCUMULATORS), inputs)


class Sums:
    """A thread's accumulators, each of `count` sums. `place(step, index)` says which one takes a value."""

    def __init__(self, accumulate: Accumulate, count: int, accumulators: int, place: Callable[[int, int], int]) -> None:
        self._accumulate, self._place = accumulate, place
        self._sums = [cute.make_rmem_tensor(accumulators, Float32) for _ in range(count)]
        for each in self._sums:
            each.fill(0.0)

    def add(self, *inputs: Sequence[cute.Tensor]) -> None:
        """Each input is a fragment for each step."""
        self.add_values(*([widen(fragment) for fragment in fragments] for fragments in inputs))

    def add_values(self, *inputs: Sequence[Sequence[Float32]]) -> None:
        for step, chunks in enumerate(zip(*inputs, strict=True)):
            for index, values in enumerate(zip(*chunks, strict=True)):
                place = self._place(step, index)
                updated = self._accumulate([each[place] for each in self._sums], *values)
                for each, total in zip(self._sums, updated, strict=True):
                    each[place] = total

    def own(self) -> list[list[Float32]]:
        return [elements(each) for each in self._sums]


class RowSums(Sums):
    """In the order of `row_order` for rows of `dtype`."""

    def __init__(self, accumulate: Accumulate, count: int, tile: Tile, dtype: torch.dtype) -> None:
        self._tile, vector = tile, VECTOR_BYTES // dtype.itemsize
        super().__init__(accumulate, count, tile.chunk // vector, lambda step, index: index // vector)

    def totals(self, turn: Int32 | None = None) -> list[Float32]:
        own = [pairwise(operator.add, each) for each in self.own()]
        return each_across_threads(operator.add, own, self._tile.threads, self._tile.rows, turn)


def across_threads(combine: Combine, value: Float32, threads: int, groups: int = 1) -> Float32:
    return each_across_threads(combine, [value], threads, groups)[0]


def each_across_threads(
    combine: Combine, values: Sequence[Float32], threads: int, groups: int, turn: Int32 | None = None
) -> list[Float32]:
    """Combine each value over each of a block's `groups` runs of `threads` threads, in `pairwise` order.

    Every thread of the block must call it, and each gets its run's results. A loop passes its count as `turn`, so
    that a warp that is one turn ahead overwrites nothing still to be read.
    """
    distance = 1
    while distance < min(threads, cute.arch.WARP_SIZE):
        values = [combine(value, cute.arch.shuffle_sync_bfly(value, distance)) for value in values]
        distance *= 2
    warps = threads // cute.arch.WARP_SIZE
    if warps <= 1:
        return list(values)
    layout = cute.make_layout((warps, groups, len(values), 1 if turn is None else 2))
    shared = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.size(layout), 16), layout)
    thread = cute.arch.thread_idx()[0]
    own = shared[None, thread // threads if groups > 1 else 0, None, 0 if turn is None else turn % 2]

    def publish() -> None:
        for index, value in enumerate(values):
            own[thread % threads // cute.arch.WARP_SIZE, index] = value

    when(thread % cute.arch.WARP_SIZE == 0, publish)
    cute.arch.barrier()
    by_warp = [cute.make_rmem_tensor(warps, Float32) for _ in values]
    for index, fragment in enumerate(by_warp):
        cute.autovec_copy(own[None, index], fragment)
    return [pairwise(combine, elements(fragment)) for fragment in by_warp]


def down_threads(
    combine: Combine, values: Sequence[Float32], place: tuple[Any, Any], shape: tuple[int, int]
) -> list[Float32]:
    """Combine each value down the columns of a block whose threads form `shape` (across, down), in `halving` order.

    Every thread of the block must call it with its own `place`, and each gets its column's results.
    """
    (across, down), count = shape, len(values)
    if down == 1:
        return list(values)
    threads, thread = across * down, cute.arch.thread_idx()[0]
    # The padding keeps a warp that reads several values' first rows off one bank.
    layout = cute.make_layout((across, down, count), stride=(1, across, threads + across % cute.arch.WARP_SIZE))
    shared = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.cosize(layout), 16), layout)
    for index, value in enumerate(values):
        shared[place[0], place[1], index] = value

    def fold(task: Int32, rows: int, rows_left: int) -> None:
        column, row, index = task % across, task // across % rows_left, task // (across * rows_left)
        terms = [shared[column, row + offset, index] for offset in range(0, rows, rows_left)]
        shared[column, row, index] = halving(combine, terms)

    rows = down
    while rows > 1:
        rows_left = max(rows // _MOST_TERMS_A_ROUND, 1)
        tasks = across * rows_left * count
        cute.arch.barrier()
        for first in range(0, tasks, threads):
            has_task = first + threads <= tasks or first + thread < tasks
            when(has_task, functools.partial(fold, first + thread, rows, rows_left))
        rows = rows_left
    cute.arch.barrier()
    return [shared[place[0], 0, index] for index in range(count)]
