"""How a stage of the weight lies in shared memory, and how a producer warp asks for it."""

import functools
import math
from collections.abc import Callable, Sequence

import cutlass
from cutlass import Int32, Int64, cute

from cute_kernels.core import ptx, tma
from cute_kernels.core.control import repeat, select, when
from cute_kernels.gemm.operands import Source
from cute_kernels.gemm.panel import CopiedPanel, Panel


def arrivals(panels: Sequence[Panel | CopiedPanel]) -> int:
    """That a stage's barrier must expect: one for TMA, and one for each thread that copies."""
    return 1 + 32 * any(isinstance(panel, CopiedPanel) for panel in panels)


def produce(panels: Sequence[Panel | CopiedPanel], body: Callable[[], None]) -> None:
    """Run a producer's loop in one thread of the calling warp, or in all of them if they must copy."""
    when(arrivals(panels) > 1 or tma.is_elected(), body)


def request(sources: Sequence[Source], stage: Int32, slot: Int32, barrier: Int32, *, once: bool) -> None:
    """Within `produce`. Weights that are read `once` are the first to leave L2."""
    mapped = [source for source in sources if source.map is not None]

    def request_boxes() -> None:
        tma.arrive_expecting(barrier, sum(source.operand.panel.size // source.operand.factors for source in mapped))
        for source in mapped:
            panel, leaves_first = source.operand.panel, once and source.is_weight and source.operand.reads_lines_once
            for offset, corner in source.operand.boxes(source.first_row, stage):
                target = slot + (panel.start + panel.unswizzled(source.first_panel_row, offset))
                tma.copy_box(target, source.map, corner, barrier, once=leaves_first)

    when(len(mapped) == len(sources) or tma.is_elected(), request_boxes)
    if len(mapped) < len(sources):
        for source in sources:
            if source.map is None:
                _copy(source, source.operand.panel, stage, slot)
        tma.arrive_after_copies(barrier)
        cute.arch.sync_warp()


def prefetch_boxes(sources: Sequence[Source], stage: Int32) -> None:
    """By one thread. It only fills L2, so it is safe while an earlier kernel may still write the weight."""
    for source in sources:
        if source.is_weight and source.map is not None:
            for _, corner in source.operand.boxes(source.first_row, stage):
                tma.prefetch_box(source.map, corner)


def prefetch_copies(sources: Sequence[Source], stage: Int32) -> None:
    """By a whole warp. A row's line serves several stages."""

    def prefetch(source: Source, row: Int32) -> None:
        ptx.prefetch_line_to_l2(source.row_address(row) + Int64(stage * source.operand.panel.row_bytes))

    for source in sources:
        if source.map is None:
            repeat(cute.arch.thread_idx()[0] & 31, source.rows, 32, functools.partial(prefetch, source))


def _copy(source: Source, panel: CopiedPanel, stage: Int32, slot: Int32) -> None:
    """Bytes past a row's end arrive as zeros: the next row's scale could be NaN."""
    lane, size, copies = cute.arch.thread_idx()[0] & 31, panel.copy_bytes, panel.filled_bytes // panel.copy_bytes
    # A lane's rows lie a multiple of four apart, so they have one skew.
    in_a_row = min(1 << math.ceil(math.log2(copies)), 8)
    row, offset = lane >> in_a_row.bit_length() - 1, (lane & in_a_row - 1) * size
    in_row = stage * panel.row_bytes + offset - panel.skew(row)
    start, rows_left = source.row_address(row) + Int64(in_row), source.rows - row
    target = slot + panel.start + (row + source.first_panel_row) * panel.pitch + offset
    for more_bytes in range(0, panel.filled_bytes, in_a_row * size):
        is_wanted = more_bytes + in_a_row * size <= panel.filled_bytes or offset < panel.filled_bytes - more_bytes
        present, first = Int32(size), start + more_bytes
        if panel.stored_bytes % panel.row_bytes:
            present = cutlass.max(cutlass.min(panel.stored_bytes - more_bytes - in_row, size), 0)
            # To compute-sanitizer, even a copy of no bytes reads its source.
            first = select(present > 0, first, source.row_address(row) - panel.skew(row))
        for more_rows in range(0, source.operand.box_rows, 32 // in_a_row):
            places = target + (more_rows * panel.pitch + more_bytes), first + more_rows * panel.stored_bytes
            copy = functools.partial(ptx.copy_part_to_shared, *places, size, present)
            when((more_rows < rows_left) & is_wanted, copy)
