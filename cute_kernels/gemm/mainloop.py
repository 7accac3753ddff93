"""What a consumer warp does with each stage of few rows. It multiplies by itself, with `mma.sync`."""

import itertools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from cute_kernels.core import mma, ptx
from cute_kernels.core.control import pick
from cute_kernels.core.numbers import ELEMENT_TYPES, fragment_of
from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm.scheduler import Work
from cute_kernels.gemm.shared import SharedLayout
from cute_kernels.gemm.tile import STEP, VECTORS, WEIGHT_ROWS, X_ROWS
from cute_kernels.gemm.weights.format import Locate
from cute_kernels.runtime.device import Architecture

# From one of a warp's weight tiles and one of a step's vectors to the two A fragments that they decode to.
Fragments = Callable[[int, int], list[list[Uint32]]]
# A C fragment for each weight tile and x tile.
Sums = list[list[cute.Tensor]]


class MainLoop:
    """A consumer warp's place in the tile, and its accumulators."""

    def __init__(self, layout: SharedLayout, architecture: Architecture, work: Work) -> None:
        self._work = work
        self.layout, self.architecture, self.format = layout, architecture, layout.problem.weights
        self.tile = tile = layout.tile
        self.dtype: Any = ELEMENT_TYPES[layout.problem.dtype]
        thread = cute.arch.thread_idx()[0]
        warp = Uint32(cute.arch.make_warp_uniform(thread >> 5))
        self.warp_k, self.group, self.quarter = Int32(warp // tile.warps_n), thread >> 2 & 7, thread & 3
        self.output = Int32(warp % tile.warps_n) * (tile.weight_tiles * WEIGHT_ROWS) + self.format.row_of(self.group)
        self.sums = self._zeros()

    def _zeros(self) -> Sums:
        zeros, tile = [Float32(0.0)] * 4, self.tile
        return [[fragment_of(zeros, Float32) for _ in range(tile.x_tiles)] for _ in range(tile.weight_tiles)]

    def consume(self, stage: Int32, weights: Int32, x: Int32) -> None:
        """Add one stage. The addresses are those from which its panels' places count."""
        for start in range(0, self.tile.depth, self.tile.warps_k * STEP):
            if not self.format.has_step_scales:
                self._multiply(self.sums, self._fragments(stage, weights, start), x, start)
                continue
            scales = self._step_scales(stage * (self.tile.depth // STEP) + start // STEP + self.warp_k)
            self._multiply(of_step := self._zeros(), self._fragments(stage, weights, start), x, start)
            for weight_tile, (sums, more) in enumerate(zip(self.sums, of_step, strict=True)):
                for (total, part), at in itertools.product(zip(sums, more, strict=True), range(4)):
                    total[at] = ptx.fma(part[at], scales[2 * weight_tile + at // 2], total[at])

    def _step_scales(self, step: Int32) -> list[Float32]:
        """For each of this thread's rows. Past the weight's last row or step, any of its own scales will do."""
        work, steps, scales = self._work, ceil_div(self.layout.problem.width, STEP), []
        columns, addresses = self.tile.outputs // len(work.matrices), [each.step_scales for each in work.matrices]
        for half in range(0, self.tile.weight_tiles * WEIGHT_ROWS, WEIGHT_ROWS // 2):
            factor = Int32(self.output + half >= columns) if len(addresses) > 1 else 0
            output = Int32(work.first_output) + cutlass.min(self.output + half - factor * columns, work.outputs - 1)
            scales.append(self.format.step_scale(pick(factor, addresses), output, cutlass.min(step, steps - 1), steps))
        return scales

    def _multiply(self, sums: Sums, fragments: Fragments, x: Int32, start: int) -> None:
        tile, panel, offset = self.tile, self.layout.x, self._offset(2 * STEP)
        row = self.group & tile.rows - 1 if tile.rows < X_ROWS else self.group
        for vector in range(VECTORS):
            places = [panel.place(row, offset, at * X_ROWS, 2 * start + 16 * vector) for at in range(tile.x_tiles)]
            values = [ptx.load_shared(x + place, 16) for place in places]
            if not self.layout.x_is_resident:
                values = [self.format.in_order(each) for each in values]
            for weight_tile, of_tile in enumerate(sums):
                for at, a in zip((0, 2), fragments(weight_tile, vector), strict=True):
                    for c, b in zip(of_tile, values, strict=True):
                        mma.mma_sync(c, a, b[at : at + 2], self.dtype)

    def _offset(self, step_bytes: int) -> Int32:
        """Of this thread's 32 values, within a row of a panel."""
        return (4 * self.warp_k + self.quarter) * (step_bytes // 4)

    def _fragments(self, stage: Int32, weights: Int32, start: int) -> Fragments:
        def locator(more_rows: int) -> Locate:
            def locate(index: int, more_bytes: int) -> Int32:
                plane, panel = self.format.planes[index], self.layout.weights[index]
                more_bytes += plane.row_bytes(start)
                place = panel.place(self.output, self._offset(plane.step_bytes), more_rows, more_bytes)
                return weights + panel.own_part(stage) + place

            return locate

        halves = range(0, self.tile.weight_tiles * WEIGHT_ROWS, WEIGHT_ROWS // 2)
        decoders = [self.format.load(locator(half), self.dtype, self.architecture) for half in halves]

        def fragments(weight_tile: int, vector: int) -> list[list[Uint32]]:
            upper, lower = decoders[2 * weight_tile](vector), decoders[2 * weight_tile + 1](vector)
            return [[upper[at], lower[at], upper[at + 1], lower[at + 1]] for at in (0, 2)]

        return fragments
