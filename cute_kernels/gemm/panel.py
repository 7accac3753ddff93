import math
from dataclasses import dataclass
from typing import Any

from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import ceil_div

# TMA swizzles lines of at most this many bytes, in a pattern that repeats after the second number.
LINE, PATTERN = 128, 1024
# The least that cp.async copies.
WORD_BYTES = 4


@dataclass(frozen=True)
class Panel:
    """One operand's rows in a stage of shared memory, cut into columns of `span` bytes that lie one after another."""

    start: int
    rows: int
    row_bytes: int
    span: int
    # TMA moves at least 16 bytes of a row. If that is several stages' worth, each of them loads it all.
    stages: int = 1

    @property
    def line(self) -> int:
        return min(self.span, LINE)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def end(self) -> int:
        return ceil_div(self.start + self.size, PATTERN) * PATTERN

    def unswizzled(self, row: Any, offset: Any) -> Any:
        return (offset & -self.span) * self.rows + row * self.span + (offset & self.span - 1)

    def place(self, row: Any, offset: Any, more_rows: int = 0, more_bytes: int = 0) -> Any:
        """Most of the two constants stays outside the swizzle, and costs no register."""
        more = self.unswizzled(more_rows, more_bytes)
        place = self.unswizzled(row, offset) + more % PATTERN
        return (place ^ place >> 3 & max(self.line - 16, 0)) + (self.start + (more & -PATTERN))

    def own_part(self, stage: Any) -> Any:
        """Where a stage's own bytes begin in a row."""
        return (stage & self.stages - 1) * (self.row_bytes // self.stages) if self.stages > 1 else 0


@dataclass(frozen=True)
class CopiedPanel:
    """Scales that miss TMA's alignment. Threads copy whole words, so a row that starts inside one lies skewed."""

    start: int
    rows: int
    row_bytes: int
    # Of a whole row in memory.
    stored_bytes: int

    @property
    def copy_bytes(self) -> int:
        return max(math.gcd(self.stored_bytes, self.row_bytes, VECTOR_BYTES), WORD_BYTES)

    @property
    def filled_bytes(self) -> int:
        return self.row_bytes + WORD_BYTES * (self.stored_bytes % WORD_BYTES != 0)

    @property
    def pitch(self) -> int:
        """Long rows are padded, so that they start in different banks."""
        return self.filled_bytes + self.copy_bytes * (self.filled_bytes % 32 == 0)

    @property
    def size(self) -> int:
        return self.rows * self.pitch

    @property
    def end(self) -> int:
        return ceil_div(self.start + self.size, PATTERN) * PATTERN

    def skew(self, row: Any) -> Any:
        return row * self.stored_bytes & WORD_BYTES - 1 if self.stored_bytes % WORD_BYTES else 0

    def place(self, row: Any, offset: Any, more_rows: int = 0, more_bytes: int = 0) -> Any:
        moved = row * self.pitch + self.skew(row + more_rows % WORD_BYTES) + offset
        return moved + (self.start + more_rows * self.pitch + more_bytes)

    def own_part(self, stage: Any) -> int:
        return 0
