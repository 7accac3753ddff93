"""The pools' tiles. They set the order of the sums."""

from dataclasses import dataclass

from cute_kernels.core.columns import ColumnTile
from cute_kernels.core.occupancy import ENOUGH_BLOCKS, few_columns, rounds_a_part
from cute_kernels.core.tile import ceil_div, power_of_two_at_least


@dataclass(frozen=True)
class RunTile:
    """A block takes `runs` runs with `threads` threads each. In a round, a thread takes `steps` vectors."""

    threads: int
    steps: int
    runs: int
    prefetches: bool


def packed_maps(map_bytes: int) -> tuple[int, int] | None:
    """The threads of a block and the maps of a thread, or None if maps are too large to give a thread whole ones."""
    if map_bytes > 512:
        return None
    maps = max(power_of_two_at_least(ceil_div(64, map_bytes)), 2 if map_bytes % 4 else 1)
    return 64 if maps * map_bytes <= 256 else 32, maps


def runs(count: int, vectors: int, few: bool) -> tuple[RunTile, int]:
    """The tile, and the rounds of a part."""
    steps = 2 if vectors <= (1024 if few else 32) else 8
    threads = min(power_of_two_at_least(ceil_div(vectors, steps)), 512 if few else 256)
    tile = RunTile(threads, steps, max((128 if few else 256) // threads, 1), few)
    return tile, rounds_a_part(ceil_div(vectors, threads * steps), ceil_div(count, tile.runs))


def column_blocks(tile: ColumnTile, count: int, width: int) -> int:
    return ceil_div(count, tile.matrices) * ceil_div(width, tile.across * tile.vector)


def column_tile(height: int, vectors: int, vector: int, across: int, steps: int, threads: int) -> ColumnTile:
    """Threads that short columns would leave idle go across, and then to more matrices."""
    across, steps = min(across, vectors), min(steps, power_of_two_at_least(height))
    down = min(power_of_two_at_least(ceil_div(height, steps)), threads // power_of_two_at_least(across), 256)
    if vectors > across:
        across = min(max(across, 256 // down), power_of_two_at_least(vectors))
    return ColumnTile(vector, across, down, steps, max(256 // power_of_two_at_least(across * down), 1))


def summed_columns(width: int, vector: int) -> ColumnTile:
    return column_tile(512, width // vector, vector, 8, 8, 512)


def pooled_columns(count: int, height: int, width: int, vector: int) -> ColumnTile:
    """Narrow strips make more blocks, and wide ones less to combine in each, which counts in short columns."""
    wide, narrow = (column_tile(height, width // vector, vector, across, 8, 256) for across in (32, 8))
    if column_blocks(narrow, count, width) < ENOUGH_BLOCKS and few_columns(count * height * width):
        return column_tile(height, width // vector, vector, 8, 2 if height <= 128 else 8, 512)
    # Twice the threads keep a tall column's rounds few.
    best = wide if vector < 4 or height <= 2048 else column_tile(height, width // vector, vector, 16, 4, 512)
    return best if vector < 4 or column_blocks(best, count, width) >= ENOUGH_BLOCKS else narrow
