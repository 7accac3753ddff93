"""The row kernels' tiles. No choice changes a result, but for the order in which a weight's gradient is summed."""

from dataclasses import dataclass, replace

from cute_kernels.core.occupancy import (
    LOOK_AHEAD_BYTES,
    even_share,
    resident_blocks,
)
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.stages import Encoder, Reduction
from cute_kernels.core.tile import Tile, ceil_div, power_of_two_at_least
from cute_kernels.runtime.device import Architecture

# A GPU starts under two blocks a nanosecond, so blocks that take fewer values than this cannot fill its memory bus.
_BLOCK_VALUES = 2048
# The bytes of one input's row that a block keeps in registers for an encoder that reduces.
_HELD_BYTES = 2**16
_HOPPER_SHARED_BYTES = 210 * 1024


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
    # Whether a producer that knows only its own span is run for each of a row's.
    loops_for_producer: bool = False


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


def whole_rows(width: int, item_bytes: int, inputs: int, encoder: Encoder, few: bool) -> Schedule:
    """For an elementwise producer before an encoder that reduces."""
    chunk = encoder.chunk or 1
    chunks = ceil_div(width, chunk)
    most_steps = _HELD_BYTES // (512 * chunk * item_bytes)
    steps = min(chunks, 2 if chunks <= 512 else most_steps)
    threads = min(ceil_div(chunks, steps), 512)
    threads = power_of_two_at_least(threads) if threads < 32 else ceil_div(threads, 32) * 32
    rows = power_of_two_at_least(ceil_div(_BLOCK_VALUES, threads * steps * chunk))
    tile = Tile(width, chunk, threads, steps, rows)
    if tile.spans > 1:
        return Schedule(tile, 1, None, loops_for_producer=True)
    return Schedule(tile, 1, 0 if few else _rows_ahead(inputs * width * item_bytes))


def _rows_ahead(row_bytes: int) -> int | None:
    """Few blocks of long rows share a multiprocessor, and none of them loads while it reduces and stores."""
    return LOOK_AHEAD_BYTES // row_bytes if row_bytes > 16384 else None


def norm_tile(width: int, order: Reduction, chunk: int, block_values: int) -> Tile:
    """A thread holds one of the row's accumulators for each vector in its chunk."""
    step_width = order.accumulators * order.vector
    steps = min(ceil_div(width, step_width), order.most_values // step_width)
    rows = power_of_two_at_least(ceil_div(block_values, step_width * steps))
    return Tile(width, chunk, step_width // chunk, steps, rows)


def reduction(width: int, order: Reduction, encoder: Encoder, few: bool, architecture: Architecture) -> Schedule:
    if encoder.reduces:
        order = order._replace(most_values=_HELD_BYTES // VECTOR_BYTES * order.vector)
    tile = norm_tile(width, order, encoder.chunk or order.vector, _BLOCK_VALUES)
    vector, inputs, rows = order.vector, order.inputs, tile.rows
    if tile.spans > 1:
        return Schedule(tile, 1, None)
    row_bytes = inputs * width * VECTOR_BYTES // vector
    if encoder.reduces and not few and (ahead := _rows_ahead(row_bytes)):
        return Schedule(tile, 1, ahead)
    if few or encoder.chunk is not None:
        # Encoding one input is bound by arithmetic, to which a prefetch only adds.
        return Schedule(tile, 1, 0 if few or inputs > 1 else None, spends_registers=encoder.gains_from_registers())
    ballast = None
    if order.stores_its_sum and architecture.capability == 90:
        # Two streams in and two out run 2 to 7% faster with about 48 KiB in flight than with all that would fit.
        ballast = _HOPPER_SHARED_BYTES // max(48 * 1024 // (rows * row_bytes), 3)
    return Schedule(tile, 1, LOOK_AHEAD_BYTES // row_bytes, ballast)


def softmax_tile(width: int, vector: int) -> Tile:
    """A block loops over one row, which is a vocabulary wide."""
    return Tile(width, vector, 256, min(ceil_div(width, 256 * vector), 4), 1)


def norm_backward(rows: int, width: int, order: Reduction, multiprocessors: int) -> tuple[Tile, int]:
    """The tile, and the number of blocks."""
    tile = norm_tile(width, order, order.vector, 1)
    if tile.spans > 1 or tile.steps > 4:
        tile = replace(tile, steps=2)
    tile = replace(tile, rows=max(256 // tile.threads, 1))
    return tile, even_share(ceil_div(rows, tile.rows), resident_blocks(tile, multiprocessors))
