"""The tensors that a product streams through shared memory, and their TMA descriptions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, Uint8, Uint32
from cutlass.experimental.cuda import tensor_map

from cute_kernels.core.control import pick
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.gemm.panel import LINE, CopiedPanel, Panel
from cute_kernels.gemm.problem import Arguments, Problem
from cute_kernels.gemm.scheduler import Work


@dataclass(frozen=True)
class Operand:
    """A contiguous tensor that fills a panel, or one of `factors` equal shares of its rows."""

    panel: Any
    row_bytes: int
    factors: int = 1

    @property
    def alignment(self) -> int:
        return math.gcd(self.row_bytes, self.panel.row_bytes, VECTOR_BYTES)

    @property
    def box_rows(self) -> int:
        return self.panel.rows // self.factors

    @property
    def shares_lines(self) -> bool:
        """Whether several stages read from one line of the cache, as they do of scales."""
        return self.panel.span < LINE

    @property
    def reads_lines_once(self) -> bool:
        """In a row that starts within a line, each stage ends in the line that the next begins in."""
        return not self.shares_lines and self.row_bytes % LINE == 0

    @property
    def _box_bytes(self) -> int:
        """A share of the rows is contiguous only within a span, and only a box of one span may pass a row's end."""
        return self.panel.row_bytes if self.factors == 1 and not self._ends_in_a_span else self.panel.span

    @property
    def _ends_in_a_span(self) -> bool:
        return self.row_bytes % self.panel.span != 0

    @property
    def _is_one_line(self) -> bool:
        """Such a box may pass the row's end, which the tensor map's first dimension must then mark."""
        return self._box_bytes == self.panel.line

    def tensor_map(self, address: Int64, rows: Int64, box_rows: Int32 | None = None) -> tensor_map.TensorMap:
        """On the host. Its dimensions are a line's bytes, a span's lines, the rows, and a row's spans."""
        panel, swizzles = self.panel, tensor_map.TensorMapSwizzle
        line, lines = panel.line, panel.span // panel.line
        spans = [line, lines, rows, self.row_bytes // panel.span]
        if self._ends_in_a_span:
            spans = [line, self.row_bytes // line, rows, 1]
        return tensor_map.create_tensor_map_tiled(
            address,
            Uint8,
            [self.row_bytes, 1, rows, 1] if self._is_one_line else spans,
            [line // 16, self.row_bytes // 16, panel.span // 16],
            [line, lines, self.box_rows if box_rows is None else box_rows, self._box_bytes // panel.span],
            swizzle=swizzles[f"s{line}b"] if line > 16 else swizzles.none,
            l2_promotion=tensor_map.TensorMapL2Promotion["none" if self.shares_lines else "l2_128b"],
        )

    def boxes(self, first_row: Int64, stage: Int32) -> list[tuple[int, tuple[Any, ...]]]:
        """Each box's offset within a row of the panel, and its corner in the tensor."""
        panel = self.panel
        if panel.stages > 1:
            stage = Int32(Uint32(stage) // panel.stages)

        def corner(offset: int) -> tuple[Any, ...]:
            if self._is_one_line:
                return stage * panel.row_bytes + offset, 0, first_row, 0
            if self._ends_in_a_span:
                return 0, stage * (panel.row_bytes // panel.line) + offset // panel.line, first_row, 0
            return 0, 0, first_row, stage * (panel.row_bytes // panel.span) + offset // panel.span

        return [(offset, corner(offset)) for offset in range(0, panel.row_bytes, self._box_bytes)]


@dataclass(frozen=True)
class Source:
    """The rows that one CTA takes of an operand."""

    operand: Operand
    address: Int64
    # The address of its tensor map, if there is one.
    map: Any
    first_row: Int64
    rows: Int32
    is_weight: bool = False
    first_panel_row: int = 0

    def row_address(self, row: Int32) -> Int64:
        return self.address + (self.first_row + Int64(row)) * self.operand.row_bytes


def weight_panels(problem: Problem, rows: int, depth: int, *, tma: bool) -> list[Panel | CopiedPanel]:
    panels: list[Panel | CopiedPanel] = []
    for plane in problem.weights.planes:
        row_bytes, stored, start = (
            plane.row_bytes(depth),
            plane.row_bytes(problem.width),
            panels[-1].end if panels else 0,
        )
        if tma and stored % VECTOR_BYTES:
            panels.append(CopiedPanel(start, rows, row_bytes, stored))
        elif tma and row_bytes < VECTOR_BYTES:
            panels.append(Panel(start, rows, VECTOR_BYTES, VECTOR_BYTES, VECTOR_BYTES // row_bytes))
        else:
            panels.append(Panel(start, rows, row_bytes, min(plane.span or row_bytes, row_bytes)))
    return panels


def _weights(problem: Problem, panels: Sequence[Panel | CopiedPanel]) -> list[Operand]:
    """The last planes have no panel if they do not come in stages."""
    planes = zip(panels, problem.weights.planes, strict=False)
    return [Operand(panel, plane.row_bytes(problem.width), problem.factors) for panel, plane in planes]


def weight_maps(problem: Problem, panels: Sequence[Panel | CopiedPanel], call: Arguments) -> list[tensor_map.TensorMap]:
    """Matrix by matrix, for the planes that TMA loads, which come first."""
    depth = 1 if problem.stack is None else Int64(call.experts - 1) * problem.stack.pitch + 1
    return [
        operand.tensor_map(address, matrix.outputs * depth)
        for matrix in call.matrices
        for operand, address in zip(_weights(problem, panels), matrix.planes, strict=False)
        if isinstance(operand.panel, Panel)
    ]


def weight_sources(
    problem: Problem, panels: Sequence[Panel | CopiedPanel], work: Work, maps: Sequence[Int64]
) -> list[Source]:
    mapped, found = sum(isinstance(panel, Panel) for panel in panels) if maps else 0, []
    for factor, matrix in enumerate(work.matrices):
        for plane, (operand, address) in enumerate(zip(_weights(problem, panels), matrix.planes, strict=False)):
            own = None
            if plane < mapped:
                own = pick(work.index, maps[plane : problem.matrices * mapped : mapped][factor :: problem.factors])
            first_row = work.expert_row + work.first_output
            found.append(Source(operand, address, own, first_row, work.outputs, True, factor * operand.box_rows))
    return found
