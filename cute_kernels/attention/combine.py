"""Merges the warps' results, and then the CTAs', always in the same order."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.attention.problem import PARTIAL_BYTES, Scalars, SharedLayout, Tensors
from cute_kernels.attention.softmax import LOG2_E
from cute_kernels.attention.unit import Unit
from cute_kernels.core import ptx, tma
from cute_kernels.core.control import select, when
from cute_kernels.core.numbers import elements, fragment_of, narrow, pairwise
from cute_kernels.core.reduce import each_across_threads
from cute_kernels.core.tile import ceil_div, load_vector, store_vector

_SENT_BYTES = 24


class Partial(NamedTuple):
    outputs: list[Float32]
    largest: Float32
    total: Float32

    @staticmethod
    def load_shared(outputs: Int32, statistics: Int32) -> "Partial":
        values = [word.bitcast(Float32) for word in (*ptx.load_shared(outputs, 16), *ptx.load_shared(statistics, 8))]
        return Partial(values[:4], *values[4:])


def _merged(partials: Sequence[Partial]) -> Partial:
    largest = pairwise(ptx.larger, [each.largest for each in partials])
    decays = [ptx.approximate("ex2", each.largest - largest) for each in partials]
    terms = [
        [value * decay for value in (*each.outputs, each.total)] for each, decay in zip(partials, decays, strict=True)
    ]
    *outputs, total = (pairwise(operator.add, column) for column in zip(*terms, strict=True))
    return Partial(outputs, largest, total)


def _across_lanes(own: Partial, lanes: int) -> Partial:
    def reduced(combine: Callable[[Float32, Float32], Float32], values: list[Float32]) -> list[Float32]:
        return each_across_threads(combine, values, lanes, 1)

    (largest,) = reduced(ptx.larger, [own.largest])
    decay = ptx.approximate("ex2", own.largest - largest)
    *outputs, total = reduced(operator.add, [value * decay for value in (*own.outputs, own.total)])
    return Partial(outputs, largest, total)


def _owned(layout: SharedLayout, split: Int32) -> Int32:
    return cutlass.max(cutlass.min(layout.problem.tasks - split * layout.owned_tasks, layout.owned_tasks), 0)


def open_inbox(layout: SharedLayout, shared: Int32, split: Int32) -> None:
    """Once every CTA of a cluster has called this and `cluster_wait`, they may send to each other."""

    def set_up() -> None:
        tma.make_barrier(shared + layout.barrier, 1)
        tma.arrive_expecting(shared + layout.barrier, _owned(layout, split) * (layout.tile.splits * _SENT_BYTES))
        tma.publish_barriers()

    when(cute.arch.thread_idx()[0] == 0, set_up)
    cute.arch.cluster_arrive_relaxed()


@dataclass(frozen=True)
class Combiner:
    """A task is four neighbouring outputs of one row of a unit."""

    layout: SharedLayout
    tensors: Tensors
    call: Scalars
    unit_index: Uint32
    unit: Unit
    fits: Any

    def _each(self, count: int, body: Callable[[Int32], None]) -> None:
        thread, threads = cute.arch.thread_idx()[0], self.layout.tile.threads
        for first in range(0, count, threads):
            when(first + threads <= count or thread < count - first, functools.partial(body, first + thread))

    def _place(self, task: Int32) -> tuple[Int32, Int32]:
        fours = self.layout.problem.head_dim // 4
        return Int32(Uint32(task) // fours), Int32(Uint32(task) % fours) * 4

    def _of_warps(self, shared: Int32, task: Int32) -> Partial:
        layout, (row, column) = self.layout, self._place(task)
        rows = [shared + layout.stage(warp, 0) + row * (2 * layout.pitch) for warp in range(layout.tile.warps)]
        return _merged([Partial.load_shared(each + 4 * column, each + 4 * layout.problem.head_dim) for each in rows])

    def _write(self, task: Int32, partials: Sequence[Partial]) -> None:
        problem, call, unit, (row, column) = self.layout.problem, self.call, self.unit, self._place(task)
        token, head = unit.token(row), unit.head(row)
        if self.tensors.sinks is not None:
            sink = self.tensors.sinks.load(head).to(Float32) * LOG2_E
            partials = [*partials, Partial([Float32(0.0)] * 4, sink, Float32(1.0))]
        outputs, _, total = _merged(partials) if len(partials) > 1 else partials[0]
        factor = select(self.fits, select(total == 0.0, Float32(0.0), ptx.approximate("rcp", total)), math.nan)
        output_row = (Int64(unit.sequence) * call.tokens + token) * (call.kv_heads * problem.group) + head
        address = self.tensors.output.at(output_row * problem.head_dim + column)
        store_vector(narrow([each * factor for each in outputs], problem.dtype), address, token < call.tokens)

    def finish(self, shared: Int32, split: Int32) -> None:
        """Call it once every warp has published its results."""
        tile, tasks = self.layout.tile, self.layout.problem.tasks
        if tile.splits == 1:
            self._each(tasks, lambda task: self._write(task, [self._of_warps(shared, task)]))
        elif tile.in_cluster:
            self._finish_in_cluster(shared, split)
        else:
            self._each(tasks, lambda task: self._leave(task, split, self._of_warps(shared, task)))

    def _finish_in_cluster(self, shared: Int32, split: Int32) -> None:
        layout, splits, run = self.layout, self.layout.tile.splits, self.layout.owned_tasks
        inbox, barrier = shared + layout.inbox, shared + layout.barrier

        def send(task: Int32) -> None:
            outputs, *statistics = self._of_warps(shared, task)
            place = inbox + (Int32(Uint32(task) % run) * splits + split) * PARTIAL_BYTES
            for offset, values in ((0, outputs), (16, statistics)):
                tma.send(Int32(Uint32(task) // run), place + offset, [v.bitcast(Uint32) for v in values], barrier)

        def receive(index: Int32) -> None:
            """Neighbouring lanes take the partial results of one task."""
            place, own = inbox + cutlass.min(index, run * splits - 1) * PARTIAL_BYTES, Int32(Uint32(index) // splits)
            tma.wait(barrier, Int32(0))
            merged = _across_lanes(Partial.load_shared(place, place + 16), splits)
            is_writer = (index & splits - 1 == 0) & (own < _owned(layout, split))
            when(is_writer, lambda: self._write(split * run + own, [merged]))

        self._each(layout.problem.tasks, send)
        cute.arch.sync_warp()
        self._each(ceil_div(run * splits, 32) * 32, receive)

    def _in_scratch(self, task: Int32, split: Any) -> Int64:
        index = (Int64(self.unit_index) * self.layout.tile.splits + split) * self.layout.problem.tasks + task
        return self.tensors.partials.address + index * PARTIAL_BYTES

    def _leave(self, task: Int32, split: Int32, partial: Partial) -> None:
        for offset, values in ((0, partial.outputs), (16, partial[1:])):
            store_vector(fragment_of(values, Float32), self._in_scratch(task, split) + offset)

    def finish_from_scratch(self) -> None:
        def load(address: Int64) -> Partial:
            return Partial(elements(load_vector(Float32, address, 4)), *elements(load_vector(Float32, address + 16, 2)))

        def merge(task: Int32) -> None:
            self._write(task, [load(self._in_scratch(task, split)) for split in range(self.layout.tile.splits)])

        self._each(self.layout.problem.tasks, merge)
