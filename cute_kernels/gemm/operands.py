"""The tensors that a product streams through shared memory, and their TMA descriptions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, Uint8
from cutlass.experimental.cuda import tensor_map

from cute_kernels.core.control import pick
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.gemm.panel import LINE, Panel
from cute_kernels.gemm.problem import Arguments
from cute_kernels.gemm.scheduler import Work
from cute_kernels.gemm.shared import SharedLayout


@dataclass(frozen=True)
class Operand:
    """A contiguous tensor that fills a panel, or one of `factors` equal shares of its rows."""

    panel: Panel
    row_bytes: int
    factors: int = 1

    @property
    def alignment(self) -> int:
        return math.gcd(self.row_bytes, VECTOR_BYTES)

    @property
    def box_rows(self) -> int:
        return self.panel.rows // self.factors

    @property
    def shares_lines(self) -> bool:
        """Whether several stages read from one line of the cache, as they do of scales."""
        return self.panel.span < LINE

    @property
    def _box_bytes(self) -> int:
        """A share of the rows is contiguous only within a span."""
        return self.panel.row_bytes if self.factors == 1 else self.panel.span

    @property
    def _is_one_line(self) -> bool:
        """Such a box may pass the row's end, which the tensor map's first dimension must then mark."""
        return self._box_bytes == self.panel.line

    def tensor_map(self, address: Int64, rows: Int64) -> tensor_map.TensorMap:
        """On the host. Its dimensions are a line's bytes, a span's lines, the rows, and a row's spans."""
        panel, swizzles = self.panel, tensor_map.TensorMapSwizzle
        line, lines = panel.line, panel.span // panel.line
        spans = [line, lines, rows, self.row_bytes // panel.span]
        return tensor_map.create_tensor_map_tiled(
            address,
            Uint8,
            [self.row_bytes, 1, rows, 1] if self._is_one_line else spans,
            [line // 16, self.row_bytes // 16, panel.span // 16],
            [line, lines, self.box_rows, self._box_bytes // panel.span],
            swizzle=swizzles[f"s{line}b"] if line > 16 else swizzles.none,
            l2_promotion=tensor_map.TensorMapL2Promotion["none" if self.shares_lines else "l2_128b"],
        )

    def boxes(self, first_row: Int64, stage: Int32) -> list[tuple[int, tuple[Any, ...]]]:
        """Each box's offset within a row of the panel, and its corner in the tensor."""
        panel = self.panel

        def corner(offset: int) -> tuple[Any, ...]:
            if self._is_one_line:
                return stage * panel.row_bytes + offset, 0, first_row, 0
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


def _weights(layout: SharedLayout) -> list[Operand]:
    problem = layout.problem
    planes = zip(layout.weights, problem.weights.planes, strict=True)
    return [Operand(panel, plane.row_bytes(problem.width), problem.factors) for panel, plane in planes]


def _x(layout: SharedLayout) -> Operand:
    return Operand(layout.x, 2 * layout.problem.width)


def tensor_maps(layout: SharedLayout, call: Arguments) -> tuple[tensor_map.TensorMap, ...]:
    """Those of each matrix's planes, and then that of x."""
    maps = [
        operand.tensor_map(address, matrix.outputs)
        for matrix in call.matrices
        for operand, address in zip(_weights(layout), matrix.planes, strict=True)
    ]
    return tuple(maps if layout.x_is_resident else [*maps, _x(layout).tensor_map(call.x, call.rows)])


def sources(layout: SharedLayout, call: Arguments, work: Work, maps: Sequence[Int64]) -> list[Source]:
    weights, problem, found = _weights(layout), layout.problem, []
    for factor, matrix in enumerate(work.matrices):
        for plane, (operand, address) in enumerate(zip(weights, matrix.planes, strict=True)):
            of_plane = maps[plane : problem.matrices * len(weights) : len(weights)]
            own = pick(work.index, of_plane[factor :: problem.factors]) if maps else None
            found.append(
                Source(operand, address, own, work.first_output, work.outputs, True, factor * operand.box_rows)
            )
    if layout.x_is_resident:
        return found
    return [*found, Source(_x(layout), call.x, maps[-1] if maps else None, work.first_row, work.rows)]
