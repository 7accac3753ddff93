"""A consumer warp decodes its rows of the weight into A fragments, while the wgmmas before them run.

A thread has two rows of the weight. They are neighbours, so that their results make one word of y. With a gated
activation, one is the gate's, and the other is the same output of the second matrix.
"""

import functools
import itertools
from typing import Any, cast

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import mma, ptx, tma
from cute_kernels.core.control import repeat, when
from cute_kernels.core.numbers import ELEMENT_TYPES, elements, fragment_of
from cute_kernels.gemm import reorder
from cute_kernels.gemm.many_rows.ring import Cursor, Ring
from cute_kernels.gemm.many_rows.scheduler import Segment
from cute_kernels.gemm.many_rows.tile import RingLayout
from cute_kernels.gemm.panel import LINE
from cute_kernels.gemm.scheduler import Work
from cute_kernels.gemm.tile import SLAB
from cute_kernels.gemm.weights import Fp4Format
from cute_kernels.gemm.weights.format import Decode, Shortcut, Slabs, StageRow, WeightFormat
from cute_kernels.gemm.weights.fp4 import ENTRY_BYTES
from cute_kernels.runtime.device import Architecture

# One wgmma takes this much of each row of x.
_WGMMA_BYTES = 32


def _fragment(rows: list[Decode], index: int) -> list[Uint32]:
    return [word for half in zip(*(decode(index) for decode in rows), strict=True) for word in half]


class MainLoop:
    def __init__(self, layout: RingLayout, architecture: Architecture, shared: Int32, weights: Ring, x: Ring) -> None:
        self.layout, self._architecture, self._shared = layout, architecture, shared
        self.tile, self.problem = tile, problem = layout.tile, layout.problem
        self._format, self._dtype = problem.weights, ELEMENT_TYPES[problem.dtype]
        # With fewer warps to hide them, a shortcut's branches cost more than it saves.
        self._shortcut = self._format.shortcut(self._dtype) if tile.warpgroups > 2 else None
        self._weights, self._x, self._x_in_use = Cursor(weights), Cursor(x), Cursor(x)
        thread = cute.arch.thread_idx()[0]
        self.warp, self.lane, self.quarter = cute.arch.make_warp_uniform(thread >> 5), thread & 31, thread & 3

        self.neighbours = 2 // problem.factors
        # The thread's first column in the tile of y, and the row of the weight that gives it.
        self.column = (self.warp * 8 + (thread >> 2 & 7)) * self.neighbours
        self.output = reorder.source_of(self.column) if problem.reorders_y else self.column
        codes = layout.weights[0].place(self.output, 8 * self.quarter if problem.has_reordered_x else 0)
        # The shuffle keeps the assembler from working this out anew for every load.
        self._codes = cute.arch.shuffle_sync(codes, self.lane)
        self._first_descriptor = mma.descriptor(x.start)
        # For each of a thread's rows: its matrix, and how far it lies from `output`.
        self.rows = list(itertools.product(range(problem.factors), range(self.neighbours)))
        self.sums = [fragment_of([Float32(0.0)] * 4, Float32) for _ in range(tile.x_tiles)]

    def sum_of(self, row: int, x_tile: int, odd: int) -> Float32:
        """For the row `8 * x_tile + 2 * quarter + odd` of x."""
        return self.sums[x_tile][2 * row + odd]

    def run(self, segment: Segment) -> list[Any]:
        """Return what the sums of each of the thread's rows must be multiplied by."""
        entries, factors = zip(*(self._row(segment.work, *row) for row in self.rows), strict=True)
        tables = [self._shared + entry * ENTRY_BYTES for entry in entries]
        for fragment in self.sums:
            fragment.fill(0.0)

        def consume(stage: Int32) -> None:
            scales = [self._step_scale(segment.work, stage, *row) for row in self.rows]
            self._consume(tables if self.problem.has_fp8_x else scales, segment, stage)

        repeat(segment.first_stage, segment.end_stage, 1, consume)
        mma.finish_wgmma(self.sums)
        for group in range(-self.layout.pending, 0):
            when(self._ends_x_stage(group), self._release_x)
        return list(factors)

    def _row(self, work: Work, factor: int, offset: int) -> tuple[Any, Any]:
        if not self.problem.has_fp8_x:
            return 0, self._format.shortfall
        fp4, width = cast(Fp4Format, self._format), self.problem.width
        row = work.expert_row + self._output_within(work, offset)
        return fp4.fp8_row(work.matrices[factor].planes[1] + row * (width // fp4.block), width, self.quarter)

    def _output_within(self, work: Work, offset: int) -> Int64:
        return cutlass.min(work.first_output + Int64(self.output + offset), work.matrices[0].outputs - 1)

    def _step_scale(self, work: Work, stage: Int32, factor: int, offset: int) -> Float32 | None:
        """A format that has them has a step in a stage."""
        if not self._format.has_step_scales:
            return None
        output = Int32(self._output_within(work, offset))
        return self._format.step_scale(work.matrices[factor].step_scales, output, stage, self.layout.k_stages)

    @property
    def _wgmmas_a_slab(self) -> int:
        return SLAB * self.problem.x_bytes // _WGMMA_BYTES

    def _ends_x_stage(self, group: int) -> bool:
        wgmmas = self.layout.x.row_bytes // _WGMMA_BYTES
        return (group + 1) * self.tile.group % wgmmas == 0

    def _release_x(self) -> None:
        empty, ctas = self._x_in_use.empty, self.tile.cluster
        when(self.lane < ctas, lambda: tma.arrive(empty) if ctas == 1 else tma.arrive_in_cluster(empty, self.lane))
        self._x_in_use.advance()

    def _held_scale(self, segment: Segment, stage: Int32, more_rows: int, more_bytes: int) -> Int32:
        """Past a row's end a slab takes that row's last scales: the next row's could be NaN."""
        layout, plane, row_bytes = self.layout, self._format.planes[-1], self.layout.held_row_bytes
        offset = stage * plane.row_bytes(layout.depth) + more_bytes
        if more_bytes >= row_bytes % plane.row_bytes(layout.depth) > 0:
            offset = cutlass.min(offset, row_bytes - plane.row_bytes(SLAB))
        first_row = self._shared + layout.held_scales(segment.turn) + self.output * row_bytes
        return first_row + offset + more_rows * row_bytes

    def _stage_row(self, segment: Segment, stage: Int32, factor: int, offset: int) -> StageRow:
        more_rows = offset + factor * self.tile.outputs // 2

        def locate(index: int, more_bytes: int) -> Int32:
            if index == len(self.layout.weights):
                return self._held_scale(segment, stage, more_rows, more_bytes)
            panel, slot, within = self.layout.weights[index], self._weights.slot, more_rows % 8
            if index > 0:
                return slot + panel.own_part(stage) + panel.place(self.output, 0, more_rows, more_bytes)
            # The swizzle is an exclusive or, and so is adding the bits that `output` lacks.
            return (slot + self._codes ^ panel.place(within, more_bytes)) + (more_rows - within) * LINE

        return StageRow(locate, self.quarter, self._dtype, self._architecture)

    def _slabs(self, format: WeightFormat, row: StageRow, scaling: Any) -> Slabs:
        fp4 = cast(Fp4Format, format)
        if self.problem.has_fp8_x:
            return fp4.fp8_slabs(row, scaling)
        return fp4.reordered_slabs(row) if self.problem.has_reordered_x else format.slabs(row, scaling)

    def _add_excess(self, rows: list[StageRow], members: list[tuple[int, int]], fragments: list[cute.Tensor]) -> None:
        excess = cast(Shortcut, self._shortcut).excess
        slabs = [functools.cache(self._slabs(excess, row, None)) for row in rows]
        for (slab, index), fragment in zip(members, fragments, strict=True):
            for at, factors in enumerate(_fragment([load(slab) for load in slabs], index)):
                fragment[at] = ptx.multiply_pairs(fragment[at], factors, self._dtype)

    def _consume(self, scaling: list[Any], segment: Segment, stage: Int32) -> None:
        """One stage of the weight. Its last wgmmas are still running at the end.

        `scaling` has, for each row, its table or its step's scale.
        """
        tile, x, per_slab = self.tile, self.layout.x, self._wgmmas_a_slab
        wgmmas = list(itertools.product(range(self.layout.depth // SLAB), range(per_slab)))
        self._weights.await_full()
        rows = [self._stage_row(segment, stage, *row) for row in self.rows]
        format = self._format if self._shortcut is None else self._shortcut.clamped
        slabs = [self._slabs(format, row, own) for row, own in zip(rows, scaling, strict=True)]
        has_excess = self._shortcut is not None and self._shortcut.has_excess(rows)

        @functools.cache
        def loaded(slab: int) -> list[Decode]:
            return [load(slab) for load in slabs]

        for group, first in enumerate(range(0, len(wgmmas), tile.group)):
            members, products = wgmmas[first : first + tile.group], []
            fragments = [fragment_of(_fragment(loaded(slab), index), Uint32) for slab, index in members]
            # The next group's codes are on their way while this one waits for the tensor cores.
            for slab, _ in wgmmas[first + tile.group : first + 2 * tile.group]:
                loaded(slab)
            when(has_excess, functools.partial(self._add_excess, rows, members, fragments))
            when(self._ends_x_stage(group - 1), self._x.await_full)
            descriptor = self._first_descriptor + self._x.stage * (x.size // 16)
            for (slab, index), fragment in zip(members, fragments, strict=True):
                offset = x.unswizzled(0, (slab * per_slab + index) * _WGMMA_BYTES % x.row_bytes)
                products.append(mma.Product(elements(fragment), descriptor + offset // 16))
            mma.start_wgmmas(self.sums, products, "e4m3" if self.problem.has_fp8_x else ptx.HALVES[self._dtype])
            when(self._ends_x_stage(group), self._x.advance)
            if first + tile.group == len(wgmmas):
                when(self.lane == 0, lambda: tma.arrive(self._weights.empty))
                self._weights.advance()
            mma.await_wgmmas(self.layout.pending)
            if self._ends_x_stage(group - self.layout.pending):
                when(group >= self.layout.pending or stage > segment.first_stage, self._release_x)
