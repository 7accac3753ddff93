"""Where the scales of a row lie."""

import functools
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, Uint8, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import repeat, select, when
from cute_kernels.core.operands import Rows, global_pointer
from cute_kernels.core.tile import Lane, ceil_div

SWIZZLED_ROWS = 128


def _round_up(count: Any, multiple: int) -> Any:
    return ceil_div(count, multiple) * multiple


@dataclass(frozen=True)
class ScaleArray:
    """`row_count` rows of `columns` scales. If `packed`, a scale is a byte, and four make an element of the tensor."""

    tensor: Rows
    layout: str
    row_count: Int64
    columns: Int64 | int
    packed: bool = False

    @property
    def _dtype(self) -> Any:
        return Uint8 if self.packed else self.tensor.dtype

    @property
    def _group(self) -> int:
        """How many scales of a row always lie together."""
        return 4 if self.packed or self.layout == "swizzled" else 1

    def of_row(self, row: Int64) -> cute.Tensor:
        group, groups = self._group, ceil_div(self.columns, self._group)
        if self.layout == "row":
            start, by_group = row * (group * groups), group
        elif self.layout == "column":
            start, by_group = row * group, _round_up(self.row_count, 4) * group
        else:
            within_tile = cute.make_layout((32, 4), stride=(16, 4))(Int32(row & SWIZZLED_ROWS - 1))
            start, by_group = row // SWIZZLED_ROWS * (groups * 512) + within_tile, 512
        pointer = global_pointer(self._dtype, self.tensor.address, self._dtype.width // 8) + start
        # The spare group keeps the layout from collapsing to one mode when a row has a single group.
        return cute.make_tensor(pointer, cute.make_layout((group, groups + 1), stride=(1, by_group)))

    def write(self, row: Int64, column: Any, scale: Any) -> None:
        """The last row and the last column also write the few zeros after them, but for swizzled scales."""
        column = Int64(column)
        self.of_row(row)[column] = scale
        if self.layout == "swizzled":
            return
        padded_columns = _round_up(self.columns, self._group)
        stop = column + 1
        if self.packed:
            stop = select(stop == self.columns, Int64(padded_columns), stop)
            self._zero(row, column + 1, stop, 1)
        if self.layout == "column":
            padded_rows = _round_up(self.row_count, 4)
            zero_row = functools.partial(self._zero, start=column, stop=stop, step=1)
            when(row == self.row_count - 1, lambda: repeat(row + 1, padded_rows, 1, zero_row))

    def write_lingering(self, row: Int64, column: Any, scale: Any) -> None:
        """An fp32 scale, and no padding."""
        scales = self.of_row(row)
        ptx.store_lingering((scales.iterator + scales.layout(Int64(column))).toint(), scale)

    def zero_swizzled_padding(self, lane: Lane) -> None:
        """The threads of a row's first span write its padding, which is all of it past the last real row."""
        padded_columns = _round_up(self.columns, self._group)

        def write() -> None:
            first = select(lane.row < self.row_count, Int64(self.columns), Int64(0)) + lane.thread
            self._zero(lane.row, first, padded_columns, lane.tile.threads)

        has_padding = self.columns < padded_columns or lane.row >= self.row_count
        in_array = lane.row & -SWIZZLED_ROWS < self.row_count
        when(has_padding & in_array & (lane.span == 0), write)

    def _zero(self, row: Int64, start: Int64, stop: Any, step: int) -> None:
        repeat(start, stop, step, lambda column: self.of_row(row).__setitem__(column, self._dtype(0)))
