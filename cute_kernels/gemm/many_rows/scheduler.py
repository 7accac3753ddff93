"""Which tiles, and which stages of them, each cluster takes.

Tiles that would leave a wave part empty are shared (stream-K): their stages are laid end to end, and each cluster takes
an equal run, of at least one stage. The other tiles are taken whole, in turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute

from cute_kernels.core.control import repeat, select
from cute_kernels.gemm import groups, scheduler
from cute_kernels.gemm.many_rows.tile import RingLayout
from cute_kernels.gemm.problem import Arguments

# Tiles go down a band of this many rows of x before they go across, so that the band stays in L2.
_BAND_ROWS = 1024


class Schedule(NamedTuple):
    clusters: Any
    shared_tiles: Any


class Segment(NamedTuple):
    """Some of a tile's stages."""

    work: scheduler.Work
    first_stage: Int32
    end_stage: Int32
    # How many clusters, just before this one, have the stages before these.
    earlier_clusters: Int32
    # If two or four clusters have equal shares of the tile, and of no other, their number. Otherwise 1.
    split: Int32
    # How many segments this cluster has had.
    turn: Int32


def _quotient(a: Any, b: Any) -> Int32:
    return Int32(Uint32(a) // Uint32(b))


class Scheduler:
    def __init__(self, layout: RingLayout, call: Arguments) -> None:
        self._layout, self._call, tile, stages = layout, call, layout.tile, layout.k_stages
        self._clusters, self._shared_tiles = Schedule(*call.tuned)
        if layout.problem.stack is not None:
            # The order of a shared tile's sums would depend on the routing.
            self._shared_tiles = Int32(0)
        block = cute.arch.block_idx()[0]
        self._cluster, self.rank = _quotient(block, tile.cluster), block & tile.cluster - 1
        self._row_tiles = _quotient(call.rows + (tile.rows - 1), tile.rows)
        self.height = layout.height(call.rows)
        if layout.problem.stack is not None:
            self._row_tiles = groups.tile_count(call)
        columns = scheduler.column_tiles(layout.problem, tile.outputs, call)
        self._columns = _quotient(columns + (tile.cluster - 1), tile.cluster)

        self._shared_stages = self._shared_tiles * stages
        self._start, self._end = (
            _quotient((self._cluster + at) * self._shared_stages, self._clusters) for at in (0, 1)
        )
        halves, quarters = (self._clusters == each * self._shared_tiles for each in (2, 4))
        self._split = select(halves, Int32(2), select(quarters, Int32(4), 1))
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
        first_cluster = _quotient((origin + 1) * self._clusters - 1, cutlass.max(self._shared_stages, 1))
        return Segment(
            self._work(index),
            select(is_shared, cutlass.max(self._start - origin, 0), 0),
            select(is_shared, cutlass.min(self._end - origin, stages), stages),
            select(is_shared, self._cluster - first_cluster, 0),
            select(is_shared, self._split, 1),
            turn,
        )

    def each_segment(self, body: Callable[[Segment], None]) -> None:
        repeat(Int32(0), self.count, 1, lambda turn: body(self.segment(turn)))

    def _work(self, index: Int32) -> scheduler.Work:
        tile, problem = self._layout.tile, self._layout.problem
        band = _BAND_ROWS // tile.rows
        first = _quotient(index, band * self._columns) * band
        height, within = cutlass.min(self._row_tiles - first, band), index - first * self._columns
        column = _quotient(within, height)
        row_tile, column_tile = first + within - column * height, column * tile.cluster + self.rank
        shape = self.height, tile.outputs
        work = scheduler.work_of(problem, shape, self._call, Uint32(row_tile), Uint32(column_tile))
        return work if problem.stack is None else groups.listed(problem, self._call, work, row_tile)
