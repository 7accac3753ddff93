"""The tile of a norm along an inner dimension. It sets the order of the sums."""

from cute_kernels.core.columns import ColumnTile
from cute_kernels.pool.tuning import column_tile


def normalized_columns(height: int, width: int, vector: int, inputs: int, item_bytes: int, few: bool) -> ColumnTile:
    """The first of a few tiles that holds whole columns. Otherwise the columns are read twice."""
    if vector == 8 and inputs == 1 and 256 < height <= 512 and not few:
        # Half the columns a thread leave it half the sums to combine, which gains 5 to 7%.
        vector = 4
    vector_bytes = vector * item_bytes

    def tile(row_bytes: int, thread_bytes: int, threads: int) -> ColumnTile:
        steps = min(thread_bytes // vector_bytes, 32)
        return column_tile(height, width // vector, vector, min(row_bytes // vector_bytes, 32), steps, threads)

    most = 256 // inputs
    tiles = [tile(64, 4 * vector_bytes, 512)] if few else []
    tiles += [tile(128, most, 256), tile(128, most, 512), tile(64, most, 512)]
    return next((each for each in tiles if height <= each.height), tile(128, 128, 256))
