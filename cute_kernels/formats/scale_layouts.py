"""Where a row's scales lie, for a format with `columns` scales a row."""

from cutlass import Int32, Int64, cute

from cute_kernels.core.control import repeat, select, when
from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.tile import Lane, ceil_div

SWIZZLED_ROWS, _SWIZZLED_COLUMNS = 128, 4


def role(layout: str, by_row: Role) -> Role:
    return by_row if layout == "row" else Role.WHOLE


def scales_of_row(scales: Rows, layout: str, row: Int64, columns: int) -> cute.Tensor:
    if layout == "row":
        return cute.make_tensor(scales.pointer(row), cute.make_layout(columns))
    column_tiles = ceil_div(columns, _SWIZZLED_COLUMNS)
    within_tile = cute.make_layout((32, 4), stride=(16, 4))(Int32(row % SWIZZLED_ROWS))
    start = scales.pointer() + (row // SWIZZLED_ROWS * (column_tiles * 512) + within_tile)
    # The spare tile keeps the layout from collapsing to one mode when a row has only four scales.
    return cute.make_tensor(start, cute.make_layout((_SWIZZLED_COLUMNS, column_tiles + 1), stride=(1, 512)))


def zero_swizzled_padding(lane: Lane, scales: Rows, columns: int) -> None:
    """The threads of a row's first span write its padding, which is all of it past the last real row."""
    padded_columns = ceil_div(columns, _SWIZZLED_COLUMNS) * _SWIZZLED_COLUMNS

    def write() -> None:
        row = scales_of_row(scales, "swizzled", lane.row, columns)
        first = select(lane.row < lane.row_count, Int64(columns), Int64(0)) + lane.thread
        repeat(first, padded_columns, lane.tile.threads, lambda column: row.__setitem__(column, scales.dtype(0)))

    has_padding = columns < padded_columns or lane.row >= lane.row_count
    in_array = lane.row - lane.row % SWIZZLED_ROWS < lane.row_count
    when(has_padding & in_array & (lane.span == 0), write)
