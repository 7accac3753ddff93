"""How work is cut up and scheduled, as measured on an H200 and an H100.

No choice changes a result, except for the order in which pools, inner-dimension norms and weight gradients are summed.
"""

import math
from dataclasses import dataclass, replace

from cute_kernels.core.columns import ColumnTile
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.stages import Encoder, Reduction
from cute_kernels.core.tile import Tile, ceil_div, power_of_two_at_least
from cute_kernels.runtime.device import Architecture

# Below this many values a launch is bound by latency, not by bandwidth.
FEW_VALUES = 2**21
# A GPU starts under two blocks a nanosecond, so blocks that take fewer values than this cannot fill its memory bus.
_BLOCK_VALUES = 2048
# Prefetching this far ahead gains 2%, and five times as far loses 8%.
_LOOK_AHEAD_BYTES = 3 * 2**19
_HOPPER_SHARED_BYTES = 210 * 1024
# With fewer blocks than this, a long reduction is cut into parts, enough to make the second number of blocks.
_ENOUGH_BLOCKS, _SPLIT_BLOCKS = 256, 2048
# A longer chain of additions would lose accuracy.
_MOST_ROUNDS = 32
# As many threads as a multiprocessor holds at 128 registers each.
ROOMY_THREADS = 512


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    # How many blocks share a row. Otherwise one block loops over the row's spans.
    spans_in_grid: int
    # How many rows ahead a block prefetches to L2, where 0 is its own rows, while the kernel before it finishes.
    prefetch: int | None
    # Unused shared memory, which limits how many blocks a multiprocessor takes.
    ballast_bytes: int | None = None
    # Lets the assembler take more registers, and so fit fewer blocks, for a better order of instructions.
    spends_registers: bool = False


@dataclass(frozen=True)
class RunTile:
    """A block takes `runs` runs with `threads` threads each. In a round, a thread takes `steps` vectors."""

    threads: int
    steps: int
    runs: int
    prefetches: bool


def elementwise_tile(width: int, chunk: int, steps: int, block_threads: int, most_threads: int = 256) -> Tile:
    """Narrow the tile, and give it more rows, while it would leave many threads idle at the end of a row."""
    chunks = ceil_div(width, chunk)
    threads = min(power_of_two_at_least(ceil_div(chunks, steps)), block_threads, most_threads)
    while threads > 16 and ceil_div(chunks, threads * steps) * threads * steps > 1.15 * chunks:
        threads //= 2
    return Tile(width, chunk, threads, min(steps, chunks), block_threads // threads)


def elementwise(width: int, vector: int, encoder: Encoder, decodes: bool, few: bool) -> Schedule:
    chunk = encoder.chunk or vector
    if encoder.interleaves_rows() and not few:
        # Neighbouring rows' scales share a sector, so a warp that spans several rows writes fewer sectors.
        tile = elementwise_tile(width, chunk, 1, block_threads=256, most_threads=8)
    else:
        steps = 2 if decodes and not few else 1
        tile = elementwise_tile(width, chunk, steps, block_threads=min(_BLOCK_VALUES // (chunk * steps), 256))
    return Schedule(tile, tile.spans, 0 if few or decodes else None)


def _norm_tile(width: int, order: Reduction, chunk: int, block_values: int) -> Tile:
    """A thread holds one of the row's accumulators for each vector in its chunk."""
    step_width = order.accumulators * order.vector
    steps = min(ceil_div(width, step_width), order.most_values // step_width)
    rows = power_of_two_at_least(ceil_div(block_values, step_width * steps))
    return Tile(width, chunk, step_width // chunk, steps, rows)


def reduction(width: int, order: Reduction, encoder: Encoder, few: bool, architecture: Architecture) -> Schedule:
    tile = _norm_tile(width, order, encoder.chunk or order.vector, _BLOCK_VALUES)
    vector, inputs, rows = order.vector, order.inputs, tile.rows
    if tile.spans > 1:
        return Schedule(tile, 1, None)
    if few or encoder.chunk is not None:
        # Encoding one input is bound by arithmetic, to which a prefetch only adds.
        return Schedule(tile, 1, 0 if few or inputs > 1 else None, spends_registers=encoder.gains_from_registers())
    row_bytes = inputs * width * VECTOR_BYTES // vector
    ballast = None
    if order.stores_its_sum and architecture.capability == 90:
        # Two streams in and two out run 2 to 7% faster with about 48 KiB in flight than with all that would fit.
        ballast = _HOPPER_SHARED_BYTES // max(48 * 1024 // (rows * row_bytes), 3)
    return Schedule(tile, 1, _LOOK_AHEAD_BYTES // row_bytes, ballast)


def softmax_tile(width: int, vector: int) -> Tile:
    """A block loops over one row, which is a vocabulary wide."""
    return Tile(width, vector, 256, min(ceil_div(width, 256 * vector), 4), 1)


def heads_per_thread(heads: int, interleaved: bool, computes_angles: bool, few: bool) -> int:
    """For RoPE. More heads share the cost of their angles, and fewer finish sooner."""
    most = 1 if few else (2 if interleaved else 1) * (2 if computes_angles else 1)
    return ceil_div(heads, ceil_div(heads, most))


def resident_blocks(tile: Tile, multiprocessors: int) -> int:
    """Of a backward kernel, which may take 128 registers a thread."""
    return multiprocessors * max(ROOMY_THREADS // tile.block_threads, 1)


def even_share(tasks: int, most_workers: int) -> int:
    """The fewest workers that finish in as few turns as the most would."""
    return ceil_div(tasks, ceil_div(tasks, max(most_workers, 1)))


def norm_backward(rows: int, width: int, order: Reduction, multiprocessors: int) -> tuple[Tile, int]:
    """The tile, and the number of blocks."""
    tile = _norm_tile(width, order, order.vector, 1)
    if tile.spans > 1 or tile.steps > 4:
        tile = replace(tile, steps=2)
    tile = replace(tile, rows=max(256 // tile.threads, 1))
    return tile, even_share(ceil_div(rows, tile.rows), resident_blocks(tile, multiprocessors))


def normalized_heads(width: int, order: Reduction) -> Tile:
    tile = _norm_tile(width, order, order.vector, 1)
    return replace(tile, rows=max(128 // tile.threads, 1))


def heads_sharing_a_weight(heads: int, backward: bool, few: bool) -> int:
    """For QK-norm: how many heads one thread takes."""
    return math.gcd(heads, 1 if few else 2 if backward else 4)


def bands_ahead(band_bytes: int) -> int:
    """For transposing: how many bands of 128 rows ahead to prefetch, or 0 if even the next is too far."""
    return _LOOK_AHEAD_BYTES // band_bytes


def rounds_a_part(rounds: int, blocks: int) -> int:
    """How many of a reduction's rounds one block takes. Parts cost a second launch, which is worth a few rounds."""
    parts = 1 if blocks >= _ENOUGH_BLOCKS or rounds <= 3 else ceil_div(_SPLIT_BLOCKS, blocks)
    return ceil_div(rounds, max(parts, ceil_div(rounds, _MOST_ROUNDS)))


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


def _column_tile(height: int, vectors: int, vector: int, across: int, steps: int, threads: int) -> ColumnTile:
    """Threads that short columns would leave idle go across, and then to more matrices."""
    across, steps = min(across, vectors), min(steps, power_of_two_at_least(height))
    down = min(power_of_two_at_least(ceil_div(height, steps)), threads // power_of_two_at_least(across), 256)
    if vectors > across:
        across = min(max(across, 256 // down), power_of_two_at_least(vectors))
    return ColumnTile(vector, across, down, steps, max(256 // power_of_two_at_least(across * down), 1))


def few_columns(values: int) -> bool:
    return values < 2 * FEW_VALUES


def summed_columns(width: int, vector: int) -> ColumnTile:
    return _column_tile(512, width // vector, vector, 8, 8, 512)


def pooled_columns(count: int, height: int, width: int, vector: int) -> ColumnTile:
    """Narrow strips make more blocks, and wide ones less to combine in each, which counts in short columns."""
    wide, narrow = (_column_tile(height, width // vector, vector, across, 8, 256) for across in (32, 8))
    if column_blocks(narrow, count, width) < _ENOUGH_BLOCKS and few_columns(count * height * width):
        return _column_tile(height, width // vector, vector, 8, 2 if height <= 128 else 8, 512)
    # Twice the threads keep a tall column's rounds few.
    best = wide if vector < 4 or height <= 2048 else _column_tile(height, width // vector, vector, 16, 4, 512)
    return best if vector < 4 or column_blocks(best, count, width) >= _ENOUGH_BLOCKS else narrow


def normalized_columns(height: int, width: int, vector: int, inputs: int, item_bytes: int, few: bool) -> ColumnTile:
    """The first of a few tiles that holds whole columns. Otherwise the columns are read twice."""
    if vector == 8 and inputs == 1 and 256 < height <= 512 and not few:
        # Half the columns a thread leave it half the sums to combine, which gains 5 to 7%.
        vector = 4
    vector_bytes = vector * item_bytes

    def tile(row_bytes: int, thread_bytes: int, threads: int) -> ColumnTile:
        steps = min(thread_bytes // vector_bytes, 32)
        return _column_tile(height, width // vector, vector, min(row_bytes // vector_bytes, 32), steps, threads)

    most = 256 // inputs
    tiles = [tile(64, 4 * vector_bytes, 512)] if few else []
    tiles += [tile(128, most, 256), tile(128, most, 512), tile(64, most, 512)]
    return next((each for each in tiles if height <= each.height), tile(128, 128, 256))
