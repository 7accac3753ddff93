"""How a CTA lays out its shared memory."""

from dataclasses import dataclass
from typing import Any

from cute_kernels.core.tile import ceil_div
from cute_kernels.core.tma import BARRIER_BYTES
from cute_kernels.gemm.operands import weight_panels
from cute_kernels.gemm.panel import CopiedPanel, Panel
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.tile import STEP, ProductTile

# What a multiprocessor of Hopper has, and what each CTA costs beyond its own.
_HOPPER_BYTES, _SYSTEM_BYTES = 228 * 1024, 1024


def room(resident: int) -> int:
    """The most that each of this many CTAs can have on Hopper."""
    return _HOPPER_BYTES // resident - _SYSTEM_BYTES


@dataclass(frozen=True)
class SharedLayout:
    """The stages come first. After the main loop, the partial sums take their place."""

    problem: Problem
    tile: ProductTile

    @property
    def x_is_resident(self) -> bool:
        """Whether a prologue leaves all of x after the stages. Otherwise each stage brings its own part."""
        return self.problem.norm_dtype is not None

    @property
    def k_stages(self) -> int:
        return ceil_div(self.problem.width, self.tile.depth)

    @property
    def weights(self) -> list[Panel | CopiedPanel]:
        return weight_panels(self.problem, self.tile.outputs, self.tile.depth, tma=self.tile.tma)

    @property
    def x(self) -> Panel:
        """With a whole step in one span, the threads of a load meet in no bank."""
        tile, start = self.tile, 0 if self.x_is_resident else self.weights[-1].end
        return Panel(start, tile.rows, 2 * tile.depth, 2 * STEP)

    @property
    def stage_bytes(self) -> int:
        return (self.weights[-1] if self.x_is_resident else self.x).end

    def resident_x(self, stage: Any) -> Any:
        return self.tile.stages * self.stage_bytes + stage * self.x.size

    def sum_place(self, warp_k: Any, row: Any, output: Any) -> Any:
        return 4 * ((warp_k * self.tile.rows + row) * (self.tile.outputs + 4) + output)

    @property
    def squares(self) -> int:
        """A norm's sum for each row and warp."""
        return max(self.resident_x(self.k_stages * self.x_is_resident), self.sum_place(self.tile.warps_k, 0, 0))

    @property
    def squares_bytes(self) -> int:
        """Of one row."""
        return ceil_div(self.tile.consumers // 32, 4) * 16

    @property
    def barriers(self) -> int:
        return self.squares + self.x_is_resident * self.tile.rows * self.squares_bytes

    @property
    def size(self) -> int:
        return self.barriers + 2 * self.tile.stages * BARRIER_BYTES

    @property
    def reserved(self) -> int:
        """So much that one CTA more than the tile's `resident` does not fit."""
        return max(self.size, room(self.tile.resident + 1) + _SYSTEM_BYTES) if self.tile.resident else self.size
