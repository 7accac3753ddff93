from dataclasses import dataclass
from typing import Any

from cute_kernels.core.tile import ceil_div

# TMA swizzles lines of at most this many bytes, in a pattern that repeats after the second number.
LINE, PATTERN = 128, 1024


@dataclass(frozen=True)
class Panel:
    """One operand's rows in a stage of shared memory, cut into columns of `span` bytes that lie one after another."""

    start: int
    rows: int
    row_bytes: int
    span: int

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
        return (place ^ place >> 3 & self.line - 16) + (self.start + (more & -PATTERN))
