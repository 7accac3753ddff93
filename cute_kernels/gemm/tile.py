"""A block's share of the product, and how it lies in shared memory."""

from dataclasses import dataclass
from typing import Any

from cute_kernels.core.tensor_copies import BARRIER_BYTES
from cute_kernels.core.tile import ceil_div

# A warp's step along K. Each of a row's four threads takes 32 neighbouring values: 16 bytes of codes, and two scales.
STEP = 128
# The tensor cores take 16 rows of the weight, and 8 of x.
BAND, GROUP = 16, 8
# The copy engine swizzles lines of at most this many bytes, in a pattern that repeats after the second number.
LINE, PATTERN = 128, 1024


@dataclass(frozen=True)
class Panel:
    """One operand's rows in a stage, cut into columns of `span` bytes that lie one after another."""

    start: int
    rows: int
    row_bytes: int
    span: int

    @property
    def line(self) -> int:
        return min(self.span, LINE)

    @property
    def end(self) -> int:
        return ceil_div(self.start + self.rows * self.row_bytes, PATTERN) * PATTERN

    def _unswizzled(self, row: Any, offset: Any) -> Any:
        return (offset & -self.span) * self.rows + row * self.span + (offset & self.span - 1)

    def place(self, row: Any, offset: Any, more_rows: int = 0, more_bytes: int = 0) -> Any:
        """Most of the two constants stays outside the swizzle, and costs no register."""
        more = self._unswizzled(more_rows, more_bytes)
        place = self._unswizzled(row, offset) + more % PATTERN
        return (place ^ place >> 3 & self.line - 16) + (self.start + (more & -PATTERN))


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
    # Whether an extra warp drives the copy engine. Otherwise every thread copies.
    by_engine: bool = False
    # Whether warps multiply in fours, and leave x in shared memory. It must then come in the codes' order.
    by_warpgroups: bool = False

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
    def warps(self) -> int:
        """That multiply."""
        return self.across * self.along

    @property
    def threads(self) -> int:
        return 32 * (self.warps + self.by_engine)

    @property
    def panels(self) -> tuple[Panel, Panel, Panel]:
        """Of the codes, the scales and x. With a step of x in one span, a load's threads meet in no bank."""
        data = Panel(0, self.outputs, self.depth // 2, LINE)
        scales = Panel(data.end, self.outputs, self.depth // 16, self.depth // 16)
        return data, scales, Panel(scales.end, self.rows, 2 * self.depth, LINE if self.by_warpgroups else 2 * STEP)

    @property
    def stage_bytes(self) -> int:
        return self.panels[-1].end

    def sum_place(self, share: Any, row: Any, output: Any) -> Any:
        """Where the warps leave their sums, over the stages."""
        return 4 * ((share * self.rows + row) * (self.outputs + 4) + output)

    @property
    def barriers_start(self) -> int:
        return max(self.stages * self.stage_bytes, self.sum_place(self.along, 0, 0))

    @property
    def shared_bytes(self) -> int:
        return self.barriers_start + 2 * self.stages * BARRIER_BYTES
