"""K is split over a CTA's warps. Their sums meet in shared memory, in a fixed order."""

import functools
import operator
from collections.abc import Callable

from cutlass import Float32, Int32, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import when
from cute_kernels.core.numbers import elements, pairwise
from cute_kernels.gemm.mainloop import MainLoop
from cute_kernels.gemm.tile import WEIGHT_ROWS, X_ROWS

# From a row of the tile and an output to the whole sums of that output and the three after it.
Totals = Callable[[Int32, Int32], list[Float32]]


def reduce(loop: MainLoop, shared: Int32, epilogue: Callable[[Totals], None]) -> None:
    tile, layout = loop.tile, loop.layout
    cute.arch.barrier()
    when(loop.warp_k < tile.warps_k, lambda: _publish(loop, shared))

    def totals(row: Int32, output: Int32) -> list[Float32]:
        places = [shared + layout.sum_place(warp_k, row, output) for warp_k in range(tile.warps_k)]
        terms = zip(*(ptx.load_shared(place, 16) for place in places), strict=True)
        return [pairwise(operator.add, [word.bitcast(Float32) for word in each]) for each in terms]

    cute.arch.barrier()
    epilogue(totals)


def _publish(loop: MainLoop, shared: Int32) -> None:
    layout, rows = loop.layout, loop.tile.rows
    start = shared + layout.sum_place(loop.warp_k, 2 * loop.quarter, loop.output)
    for weight_tile, fragments in enumerate(loop.sums):
        for x_tile, fragment in enumerate(fragments):
            for index, value in enumerate(elements(fragment)):
                row, output = x_tile * X_ROWS + index % 2, weight_tile * WEIGHT_ROWS + index // 2 * (WEIGHT_ROWS // 2)
                place = start + layout.sum_place(0, row, output)
                store = functools.partial(ptx.store_shared, place, value.bitcast(Uint32))
                when(rows >= X_ROWS or 2 * loop.quarter + index % 2 < rows, store)
