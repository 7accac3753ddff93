from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, Uint32, cute

from cute_kernels.core.numbers import ELEMENT_TYPES, fragment_of
from cute_kernels.gemm.shared import SharedLayout
from cute_kernels.gemm.tile import STEP, WEIGHT_ROWS
from cute_kernels.gemm.weights.format import Locate
from cute_kernels.runtime.device import Architecture

# From one of a warp's weight tiles and one of a step's vectors to the two A fragments that they decode to.
Fragments = Callable[[int, int], list[list[Uint32]]]


class MainLoop:
    """A consumer warp's place in the tile, and its accumulators: a C fragment for each weight tile and x tile."""

    def __init__(self, layout: SharedLayout, architecture: Architecture) -> None:
        self.layout, self.architecture, self.format = layout, architecture, layout.problem.weights
        self.tile = tile = layout.tile
        self.dtype: Any = ELEMENT_TYPES[layout.problem.dtype]
        thread = cute.arch.thread_idx()[0]
        warp = Uint32(cute.arch.make_warp_uniform(thread >> 5))
        self.warp_k, self.group, self.quarter = Int32(warp // tile.warps_n), thread >> 2 & 7, thread & 3
        self.output = Int32(warp % tile.warps_n) * (tile.weight_tiles * WEIGHT_ROWS) + self.format.row_of(self.group)
        zeros = [Float32(0.0)] * 4
        self.sums = [[fragment_of(zeros, Float32) for _ in range(tile.x_tiles)] for _ in range(tile.weight_tiles)]

    def consume(self, weights: Int32, x: Int32) -> None:
        """Add one stage. The arguments are the addresses from which its panels' places count."""
        for start in range(0, self.tile.depth, self.tile.warps_k * STEP):
            self._multiply(self._fragments(weights, start), x, start)

    def _multiply(self, fragments: Fragments, x: Int32, start: int) -> None:
        raise NotImplementedError

    def _offset(self, step_bytes: int) -> Int32:
        """Of this thread's 32 values, within a row of a panel."""
        return (4 * self.warp_k + self.quarter) * (step_bytes // 4)

    def _fragments(self, weights: Int32, start: int) -> Fragments:
        def locator(more_rows: int) -> Locate:
            def locate(index: int, more_bytes: int) -> Int32:
                plane, panel = self.format.planes[index], self.layout.weights[index]
                more_bytes += plane.row_bytes(start)
                return weights + panel.place(self.output, self._offset(plane.step_bytes), more_rows, more_bytes)

            return locate

        halves = range(0, self.tile.weight_tiles * WEIGHT_ROWS, WEIGHT_ROWS // 2)
        decoders = [self.format.load(locator(half), self.dtype, self.architecture) for half in halves]

        def fragments(weight_tile: int, vector: int) -> list[list[Uint32]]:
            upper, lower = decoders[2 * weight_tile](vector), decoders[2 * weight_tile + 1](vector)
            return [[upper[at], lower[at], upper[at + 1], lower[at + 1]] for at in (0, 2)]

        return fragments
