"""The producer warpgroup: one warp asks for the weight's stages, and one thread of another for those of x."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64
from cutlass.experimental.cuda import tensor_map

from cute_kernels.core import tma
from cute_kernels.core.control import repeat, when
from cute_kernels.gemm import operands, staging
from cute_kernels.gemm.many_rows.ring import Cursor, Ring
from cute_kernels.gemm.many_rows.scheduler import Scheduler, Segment
from cute_kernels.gemm.many_rows.tile import RingLayout
from cute_kernels.gemm.panel import LINE, Panel
from cute_kernels.gemm.problem import Arguments


class Pacing(NamedTuple):
    """How a CTA starts its loads, in stages."""

    # This many of the weight go to L2 while the kernel before this one finishes.
    prefetch: Any
    # How many of each ring may be on their way while it first fills.
    opening: Any
    x_opening: Any
    # 1 if the weight is read once, and so should be the first to leave L2.
    once: Any


def _x(layout: RingLayout) -> operands.Operand:
    """A CTA's part of one line of the tile's rows."""
    tile, problem = layout.tile, layout.problem
    return operands.Operand(Panel(0, tile.rows, LINE, LINE), problem.x_bytes * problem.width, tile.cluster)


def tensor_maps(layout: RingLayout, call: Arguments) -> tuple[tensor_map.TensorMap, ...]:
    x = _x(layout).tensor_map(call.x, call.rows, layout.height(call.rows) // layout.tile.cluster)
    return *operands.weight_maps(layout.problem, layout.weights, call), x


class Producer:
    def __init__(self, layout: RingLayout, scheduler: Scheduler, maps: Sequence[Int64], pacing: Pacing) -> None:
        self._layout, self._scheduler, self._maps, self._pacing = layout, scheduler, maps, pacing

    def _weights(self, segment: Segment) -> list[operands.Source]:
        return operands.weight_sources(self._layout.problem, self._layout.weights, segment.work, self._maps)

    def prefetch(self) -> None:
        def first_stages() -> None:
            segment = self._scheduler.segment(Int32(0))
            sources, first = self._weights(segment), segment.first_stage
            end = cutlass.min(segment.end_stage, first + self._pacing.prefetch)
            when(tma.is_elected(), lambda: repeat(first, end, 1, lambda stage: staging.prefetch_boxes(sources, stage)))
            staging.prefetch_copies(sources, first)

        when(self._scheduler.count > 0, first_stages)

    def _request_held_scales(self, segment: Segment, shared: Int32, barrier: Int32) -> None:
        layout, work, row_bytes = self._layout, segment.work, self._layout.held_row_bytes
        size, offset = work.outputs * row_bytes, (work.expert_row + work.first_output) * row_bytes
        tma.expect(barrier, len(work.matrices) * size)
        for factor, matrix in enumerate(work.matrices):
            target = shared + layout.held_scales(segment.turn) + factor * (layout.tile.outputs // 2 * row_bytes)
            tma.copy_bytes(target, matrix.planes[-1] + offset, size, barrier)

    def load_weights(self, ring: Ring, shared: Int32) -> None:
        cursor = Cursor(ring)

        def load(segment: Segment) -> None:
            sources = self._weights(segment)

            def request(stage: Int32) -> None:
                cursor.await_empty(self._pacing.opening)
                brings_scales = self._layout.held_row_bytes > 0 and stage == segment.first_stage
                when(brings_scales, lambda: self._request_held_scales(segment, shared, cursor.full))
                ask = functools.partial(staging.request, sources, stage, cursor.slot, cursor.full)
                when(self._pacing.once != 0, lambda: ask(once=True), lambda: ask(once=False))
                cursor.advance()

            repeat(segment.first_stage, segment.end_stage, 1, request)

        staging.produce(self._layout.weights, lambda: self._scheduler.each_segment(load))

    def load_x(self, ring: Ring) -> None:
        layout, cursor, part = self._layout, Cursor(ring), _x(self._layout)
        tile, first_row = layout.tile, self._scheduler.rank * part.box_rows

        def load(segment: Segment) -> None:
            def request(turn: Int32) -> None:
                cursor.await_empty(self._pacing.x_opening)
                tma.arrive_expecting(cursor.full, self._scheduler.height * layout.x.row_bytes)
                for line in range(tile.x_lines):
                    ((_, corner),) = part.boxes(segment.work.x_row + first_row, turn * tile.x_lines + line)
                    target = cursor.slot + layout.x.unswizzled(first_row, line * LINE)
                    tma.copy_box(target, self._maps[-1], corner, cursor.full, once=False, ctas=tile.cluster)
                cursor.advance()

            repeat(segment.first_stage * layout.x_turns, segment.end_stage * layout.x_turns, 1, request)

        when(tma.is_elected(), lambda: self._scheduler.each_segment(load))
