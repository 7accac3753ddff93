"""The clusters that share a tile leave their sums in scratch memory, where the last of them adds them in a fixed order.

A warp hands its sums to the same warp of the other CTA, behind a flag. A CTA waits only for CTAs before it, which the
GPU starts first. Scratch memory is never cleared: a flag is a 64-bit pattern of its own, which its reader erases.
"""

import itertools

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import repeat, when
from cute_kernels.core.numbers import elements
from cute_kernels.core.tile import store_vector
from cute_kernels.gemm.many_rows.mainloop import MainLoop
from cute_kernels.gemm.many_rows.tile import WideTile
from cute_kernels.gemm.panel import LINE

_READY = 0x7FE3_5AC1_7F96_D24B
_FRAGMENT_BYTES = 32 * 16
# As many as the registers beside the sums can take.
_FRAGMENTS_IN_FLIGHT = 16


def _warp_bytes(tile: WideTile) -> int:
    """A line for the flag, and the sums."""
    return LINE + tile.weight_tiles * tile.x_tiles * _FRAGMENT_BYTES


def scratch_bytes(tile: WideTile, clusters: int) -> int:
    return clusters * tile.cluster * tile.warps * _warp_bytes(tile)


def _flag(loop: MainLoop, scratch: Int64, clusters_back: Int32 | int) -> Int64:
    cta = cute.arch.block_idx()[0] - clusters_back * loop.tile.cluster
    return scratch + Int64((cta * loop.tile.warps + loop.warp) * _warp_bytes(loop.tile))


def lower_flag(loop: MainLoop, scratch: Int64) -> None:
    """A kernel that discards lines from L2 can bring back what memory held before a flag was erased."""
    when(loop.lane == 0, lambda: ptx.store_relaxed(_flag(loop, scratch, 0), Int64(0)))


def publish(loop: MainLoop, scratch: Int64) -> None:
    flag = _flag(loop, scratch, 0)
    start = flag + Int64(LINE + 16 * loop.lane)
    for index, fragment in enumerate(itertools.chain(*loop.sums)):
        store_vector(fragment, start + index * _FRAGMENT_BYTES)
    cute.arch.sync_warp()
    when(loop.lane == 0, lambda: ptx.store_release(flag, Int64(_READY)))


def collect(loop: MainLoop, scratch: Int64, clusters: Int32) -> None:
    sums, end = list(itertools.chain(*loop.sums)), clusters + 1

    def take_flag(clusters_back: Int32) -> None:
        flag = _flag(loop, scratch, clusters_back)
        ptx.await_value(flag, Int64(_READY))
        ptx.store_relaxed(flag, Int64(0))

    def add(clusters_back: Int32) -> None:
        start = _flag(loop, scratch, clusters_back) + Int64(LINE + 16 * loop.lane)
        for batch in range(0, len(sums), _FRAGMENTS_IN_FLIGHT):
            indices = range(len(sums))[batch : batch + _FRAGMENTS_IN_FLIGHT]
            loaded = [ptx.load_from_l2(Float32, start + index * _FRAGMENT_BYTES, 4) for index in indices]
            for index, values in zip(indices, loaded, strict=True):
                for place, (own, other) in enumerate(zip(elements(sums[index]), values, strict=True)):
                    sums[index][place] = own + other

    repeat(loop.lane + 1, end, 32, take_flag)
    cute.arch.sync_warp()
    repeat(Int32(1), end, 1, add)
