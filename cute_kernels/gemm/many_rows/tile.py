"""A CTA's share of a product, and its shared memory."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Uint32

from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import ceil_div
from cute_kernels.core.tma import BARRIER_BYTES
from cute_kernels.gemm.operands import weight_panels
from cute_kernels.gemm.panel import LINE, PATTERN, CopiedPanel, Panel
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.shared import room
from cute_kernels.gemm.tile import SLAB, STEP, WEIGHT_ROWS, X_ROWS
from cute_kernels.gemm.weights.fp4 import ENTRY_BYTES, TABLE_ENTRIES

WARPGROUP = 128
# At most this many CTAs finish a part of one tile each.
PARTS = 4
_MOST_X_STAGES = 12
_MOST_HELD_BYTES = 24 * 1024


@dataclass(frozen=True)
class WideTile:
    """Each consumer warp multiplies `rows` rows of x by one MMA tile of the weight."""

    rows: int
    warpgroups: int = 2
    weight_stages: int = 3
    # How many lines of each row a stage of x holds.
    x_lines: int = 1
    # The CTAs of a cluster take the same rows of x, and each loads its part for all.
    cluster: int = 1
    # wgmmas start in groups of this many, and a warp decodes the next group while one runs.
    group: int = 4

    @property
    def warps(self) -> int:
        return 4 * self.warpgroups

    @property
    def outputs(self) -> int:
        return self.warps * WEIGHT_ROWS

    @property
    def x_tiles(self) -> int:
        return self.rows // X_ROWS

    @property
    def parts(self) -> list[range]:
        """The x tiles of each quarter of the rows."""
        return [range(self.x_tiles * at // PARTS, self.x_tiles * (at + 1) // PARTS) for at in range(PARTS)]

    @property
    def threads(self) -> int:
        return (self.warpgroups + 1) * WARPGROUP


@dataclass(frozen=True)
class RingLayout:
    """The table for FP8, the weight's stages, the scales that are held, as many stages of x as fit, and the barriers.

    The two have a ring each, since the weight is long in coming and small, and x is in L2 and large.
    """

    problem: Problem
    tile: WideTile

    @property
    def depth(self) -> int:
        """A stage of the weight has one line of each row's codes."""
        return STEP * LINE // self.problem.weights.planes[0].step_bytes

    @property
    def pending(self) -> int:
        """How many groups may still run while the next is decoded.

        A short stage would load a fragment's registers anew while a wgmma of the stage before still reads them.
        """
        return int(self.depth >= 4 * SLAB)

    @property
    def k_stages(self) -> int:
        return ceil_div(self.problem.width, self.depth)

    @property
    def weights(self) -> list[Panel | CopiedPanel]:
        panels = weight_panels(self.problem, self.tile.outputs, self.depth, tma=True)
        return panels[:-1] if self.held_row_bytes else panels

    @property
    def held_row_bytes(self) -> int:
        """Of scales that come all at once with a tile's first stage, or else 0.

        An expert's rows start on TMA's alignment every eight, so a tile's scales are one aligned run. Two tiles take
        turns in holding theirs, which is safe if the producer cannot get a whole tile ahead.
        """
        problem, scales = self.problem, self.problem.weights.planes[-1]
        row_bytes = scales.row_bytes(problem.width)
        # A thread loads longer scales as a vector, which needs the alignment too.
        suits = problem.stack is not None and row_bytes % VECTOR_BYTES and scales.row_bytes(self.depth) < VECTOR_BYTES
        fits = self.k_stages >= self.tile.weight_stages and self.tile.outputs * row_bytes <= _MOST_HELD_BYTES
        return row_bytes if suits and fits else 0

    def held_scales(self, turn: Any) -> Any:
        """Where the scales of a CTA's tile of this number begin."""
        return self._held + (turn & 1) * (self.tile.outputs * self.held_row_bytes)

    def height(self, rows: Any) -> Any:
        """The rows of x in a tile. Tiles share them evenly, since TMA is slow to fill a box with zeros."""
        if self.problem.stack is not None or self.tile.cluster > 1:
            return self.tile.rows
        tiles = Uint32(rows + (self.tile.rows - 1)) // self.tile.rows
        return Int32((Uint32(rows) + tiles - 1) // tiles)

    @property
    def x(self) -> Panel:
        return Panel(0, self.tile.rows, self.tile.x_lines * LINE, LINE)

    @property
    def x_turns(self) -> int:
        """The stages of x to one of the weight."""
        return self.depth * self.problem.x_bytes // self.x.row_bytes

    @property
    def weight_ring(self) -> int:
        return self.problem.has_fp8_x * TABLE_ENTRIES * ENTRY_BYTES

    @property
    def _held(self) -> int:
        return self.weight_ring + self.tile.weight_stages * self.weights[-1].end

    @property
    def x_ring(self) -> int:
        return self._held + ceil_div(2 * self.tile.outputs * self.held_row_bytes, PATTERN) * PATTERN

    @property
    def x_stages(self) -> int:
        barriers = 2 * BARRIER_BYTES * (self.tile.weight_stages + _MOST_X_STAGES)
        return min((room(1) - self.x_ring - barriers) // self.x.size, _MOST_X_STAGES)

    @property
    def weight_barriers(self) -> int:
        return self.x_ring + self.x_stages * self.x.size

    @property
    def x_barriers(self) -> int:
        return self.weight_barriers + 2 * BARRIER_BYTES * self.tile.weight_stages

    @property
    def size(self) -> int:
        return self.x_barriers + 2 * BARRIER_BYTES * self.x_stages
