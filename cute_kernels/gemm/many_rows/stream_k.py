"""The clusters that share a tile leave their sums in scratch memory, where they are added in a fixed order.

As a rule the last of them adds all. If two or four split the tile evenly, each adds its own part, which ends sooner.

A warp hands its sums to the same warp of another CTA, behind a flag for that reader. A CTA waits only for CTAs before
it, which the GPU starts first, or for the three after it. Scratch memory is never cleared: a flag is a 64-bit pattern
of its own, which its reader erases.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import repeat, select, when
from cute_kernels.core.numbers import elements
from cute_kernels.core.tile import store_vector
from cute_kernels.gemm.many_rows.mainloop import MainLoop
from cute_kernels.gemm.many_rows.scheduler import Segment
from cute_kernels.gemm.many_rows.tile import PARTS, WideTile
from cute_kernels.gemm.panel import LINE

_READY, _FLAG_BYTES = 0x7FE3_5AC1_7F96_D24B, 8
_FRAGMENT_BYTES = 32 * 16
# As many as the registers beside the sums can take.
_FRAGMENTS_IN_FLIGHT = 16


def _warp_bytes(tile: WideTile) -> int:
    """A line for the flags, and the sums."""
    return LINE + tile.x_tiles * _FRAGMENT_BYTES


def scratch_bytes(tile: WideTile, clusters: int) -> int:
    return clusters * tile.cluster * tile.warps * _warp_bytes(tile)


class Exchange:
    def __init__(self, loop: MainLoop, scratch: Int64) -> None:
        self._loop, self._scratch = loop, scratch

    def lower_flags(self) -> None:
        """A kernel that discards lines from L2 can bring back what memory held before a flag was erased."""
        lane = self._loop.lane
        when(lane < PARTS, lambda: ptx.store_relaxed(self._flag(0, lane), Int64(0)))

    def __call__(self, segment: Segment) -> list[Any]:
        """Return, for each part of the tile, whether this CTA now has its whole sums."""
        lane, place, split = self._loop.lane, segment.earlier_clusters, segment.split
        is_last, is_split = segment.end_stage == self._loop.layout.k_stages, split > 1
        owner = select(is_split, place, select(is_last, Int32(0), -1))
        finishes = [part * split // PARTS == owner for part in range(PARTS)]
        is_reader = (lane < split) & (lane != owner)

        def publish() -> None:
            for x_tiles, part in zip(self._loop.tile.parts, range(PARTS), strict=True):
                when(part * split // PARTS != owner, functools.partial(self._store, x_tiles))
            cute.arch.sync_warp()
            when(is_reader, lambda: ptx.store_release(self._flag(0, lane), Int64(_READY)))

        def collect_part() -> None:
            when(is_reader, lambda: self._take_flag(place - lane, place))
            cute.arch.sync_warp()
            for count in (2, 4):
                for own in range(count):
                    when((split == count) & (place == own), functools.partial(self._add_part, count, own))

        def collect_all() -> None:
            repeat(lane + 1, place + 1, 32, lambda back: self._take_flag(back, 0))
            cute.arch.sync_warp()
            repeat(Int32(1), place + 1, 1, lambda back: self._add(range(self._loop.tile.x_tiles), [None, back]))

        when(is_split | (owner < 0), publish)
        when(is_split, collect_part, lambda: when(is_last & (place > 0), collect_all))
        return finishes

    def _flag(self, clusters_back: Any, reader: Any) -> Int64:
        tile, cta = self._loop.tile, cute.arch.block_idx()[0] - clusters_back * self._loop.tile.cluster
        return self._scratch + Int64((cta * tile.warps + self._loop.warp) * _warp_bytes(tile) + reader * _FLAG_BYTES)

    def _sums(self, clusters_back: Any) -> Int64:
        return self._flag(clusters_back, 0) + Int64(LINE + 16 * self._loop.lane)

    def _take_flag(self, clusters_back: Int32, reader: Any) -> None:
        flag = self._flag(clusters_back, reader)
        ptx.await_value(flag, Int64(_READY))
        ptx.store_relaxed(flag, Int64(0))

    def _store(self, x_tiles: range) -> None:
        start = self._sums(0)
        for index in x_tiles:
            store_vector(self._loop.sums[index], start + index * _FRAGMENT_BYTES)

    def _add_part(self, split: int, own: int) -> None:
        parts = self._loop.tile.parts[own * PARTS // split : (own + 1) * PARTS // split]
        self._add(range(parts[0].start, parts[-1].stop), [own - other or None for other in range(split)])

    def _add(self, x_tiles: range, terms: Sequence[Any]) -> None:
        """A term is the sums of a cluster that many back, or None for this one's."""
        sums, starts = self._loop.sums, [None if back is None else self._sums(back) for back in terms]

        def load(index: int, start: Int64 | None) -> list[Float32]:
            if start is None:
                return elements(sums[index])
            return ptx.load_from_l2(Float32, start + index * _FRAGMENT_BYTES, 4)

        batch = _FRAGMENTS_IN_FLIGHT // (len(terms) - 1)
        for first in range(0, len(x_tiles), batch):
            loaded = {index: [load(index, start) for start in starts] for index in x_tiles[first : first + batch]}
            for index, fragments in loaded.items():
                for at, values in enumerate(zip(*fragments, strict=True)):
                    sums[index][at] = functools.reduce(operator.add, values)
