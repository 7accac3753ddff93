"""Which tiles, and which stages of them, each cluster takes.

Tiles that would leave a wave part empty are shared (stream-K): their stages are laid end to end, and each cluster takes
an equal run. The other tiles are taken whole, in turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute

from cute_kernels.core.control import repeat, select, when
from cute_kernels.gemm import scheduler
from cute_kernels.gemm.many_rows import groups
from cute_kernels.gemm.many_rows.tile import RingLayout
from cute_kernels.gemm.problem import Arguments

# Tiles go down a band of this many rows of x before they go across, so that the band stays in L2.
_BAND_ROWS = 1024


class Schedule(NamedTuple):
    clusters: Any
    shared_tiles: Any


class Segment(NamedTuple):
    """Some of a tile's stages. The cluster that has the last of them finishes the tile."""

    work: scheduler.Work
    # False for a pick of no expert.
    exists: Any
    first_stage: Int32
    end_stage: Int32
    # How many clusters, just before this one, have the stages before these.
    earlier_clusters: Int32


def _quotient(a: Any, b: Any) -> Int32:
    return Int32(Uint32(a) // Uint32(b))


class Scheduler:
    def __init__(self, layout: RingLayout, call: Arguments) -> None:
        self._layout, self._call, tile, stages = layout, call, layout.tile, layout.k_stages
        self._clusters, self._shared_tiles = Schedule(*call.tuned)
        block = cute.arch.block_idx()[0]
        self._cluster, self.rank = _quotient(block, tile.cluster), block & tile.cluster - 1
        self._row_tiles = _quotient(call.rows + (tile.rows - 1), tile.rows)
        if layout.problem.stack is not None:
            self._row_tiles = groups.row_tiles(layout.problem, call)
        columns = scheduler.column_tiles(layout.problem, tile.outputs, call)
        self._columns = _quotient(columns + (tile.cluster - 1), tile.cluster)

        shared_stages = self._shared_tiles * stages
        self._run = cutlass.max(_quotient(shared_stages + self._clusters - 1, self._clusters), 1)
        self._start = cutlass.min(self._cluster * self._run, shared_stages)
        self._end = cutlass.min(self._start + self._run, shared_stages)
        self._last_shared = _quotient(self._end + (stages - 1), stages) - 1
        self._shared = select(self._start < self._end, self._last_shared + 1 - _quotient(self._start, stages), 0)
        left = self._row_tiles * self._columns - self._shared_tiles - self._cluster
        self.count = self._shared + _quotient(left + self._clusters - 1, self._clusters)

    def segment(self, turn: Int32) -> Segment:
        """A run is taken from its end, so that what the next cluster needs is ready first."""
        stages, is_shared = self._layout.k_stages, turn < self._shared
        whole = self._shared_tiles + self._cluster + (turn - self._shared) * self._clusters
        index = select(is_shared, self._last_shared - turn, whole)
        origin = index * stages
        return Segment(
            *self._work(index),
            select(is_shared, cutlass.max(self._start - origin, 0), 0),
            select(is_shared, cutlass.min(self._end - origin, stages), stages),
            select(is_shared & (origin < self._start), self._cluster - _quotient(origin, self._run), 0),
        )

    def each_segment(self, body: Callable[[Int32, Segment], None], *, by_warp: bool = False) -> None:
        def take(turn: Int32) -> None:
            segment = self.segment(turn)
            exists = segment.exists
            if by_warp and exists is not True:
                exists = cute.arch.make_warp_uniform(Int32(exists)) != 0
            when(exists, lambda: body(turn, segment))

        repeat(Int32(0), self.count, 1, take)

    def _work(self, index: Int32) -> tuple[scheduler.Work, Any]:
        tile, problem = self._layout.tile, self._layout.problem
        band = _BAND_ROWS // tile.rows
        first = _quotient(index, band * self._columns) * band
        height, within = cutlass.min(self._row_tiles - first, band), index - first * self._columns
        column = _quotient(within, height)
        row_tile, column_tile = first + within - column * height, column * tile.cluster + self.rank
        work = scheduler.work_of(problem, (tile.rows, tile.outputs), self._call, Uint32(row_tile), Uint32(column_tile))
        return (work, True) if problem.stack is None else groups.narrowed(problem, self._call, work, row_tile)
