"""A block's share of the product, and how it lies in shared memory."""

from dataclasses import dataclass
from typing import Any

from cute_kernels.core.tile import ceil_div

# A warp's step along K. Each of a row's four threads takes 32 neighbouring values: 16 bytes of codes, and two scales.
STEP = 128
# The tensor cores take 16 rows of the weight, and 8 of x.
BAND, GROUP = 16, 8


@dataclass(frozen=True)
class Panel:
    """One operand's rows in a stage. `flips` keeps the threads of a load in different banks."""

    start: int
    rows: int
    row_bytes: int
    pitch: int
    flips: str = ""

    @property
    def end(self) -> int:
        return ceil_div(self.start + self.rows * self.pitch, 128) * 128

    def place(self, row: Any, offset: Any, more_rows: int = 0, more_bytes: int = 0) -> Any:
        """The flips repeat, so most of the two constants stays outside them and costs no register."""
        row, offset = row + more_rows % 2, offset + more_bytes % 256
        if self.flips == "by_row":
            offset ^= (row & 1) * 64
        elif self.flips == "by_line":
            offset ^= offset >> 2 & 32
        return row * self.pitch + offset + (self.start + (more_rows & -2) * self.pitch + (more_bytes & -256))


@dataclass(frozen=True)
class ProductTile:
    """A block multiplies `rows` rows of x by `outputs` rows of the weight, a stage of `depth` values at a time.

    Its warps stand `across` the weight's rows, with `bands` bands each, and `along` K, with `steps` steps each. The
    `parts` blocks of a cluster take stages in turn.
    """

    rows: int
    bands: int
    across: int
    along: int
    steps: int
    stages: int
    parts: int = 1
    # How much of K goes to L2 while the kernel before this one finishes.
    prefetch: int = 0
    neighbours: bool = False
    hint: str = ""
    blocks: int = 1

    @property
    def outputs(self) -> int:
        return self.across * self.bands * BAND

    @property
    def depth(self) -> int:
        return self.along * self.steps * STEP

    @property
    def groups(self) -> int:
        return ceil_div(self.rows, GROUP)

    @property
    def threads(self) -> int:
        return 32 * self.across * self.along

    @property
    def panels(self) -> tuple[Panel, Panel, Panel]:
        """Of the codes, the scales and x."""
        depth = self.depth
        data = Panel(0, self.outputs, depth // 2, depth // 2, "by_row" if depth > STEP else "")
        scales = Panel(data.end, self.outputs, depth // 16, depth // 16 | 16 if depth > STEP else depth // 16)
        return data, scales, Panel(scales.end, self.rows, 2 * depth, 2 * depth + 16, "by_line")

    @property
    def stage_bytes(self) -> int:
        return self.panels[-1].end

    def sum_place(self, share: Any, row: Any, output: Any) -> Any:
        """Where the warps leave their sums, over the stages."""
        return 4 * ((share * self.rows + row) * (self.outputs + 4) + output)

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.sum_place(self.along, 0, 0))
