"""How work is cut up and scheduled. The choices were measured on an H200, and none of them changes a result."""

from dataclasses import dataclass

from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.stages import Encoder, Reduction
from cute_kernels.core.tile import Tile, ceil_div
from cute_kernels.runtime.device import Architecture

# Below this many values a launch is bound by latency, not by bandwidth.
FEW_VALUES = 2**21
# A GPU starts under two blocks a nanosecond, so blocks that take fewer values than this cannot fill its memory bus.
_BLOCK_VALUES = 2048
# Prefetching this far ahead gains 2%, and five times as far loses 8%.
_LOOK_AHEAD_BYTES = 3 * 2**19
_MOST_VALUES_IN_REGISTERS = 16384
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


def _power_of_two_at_least(count: int) -> int:
    return 1 << (count - 1).bit_length()


def elementwise_tile(width: int, chunk: int, steps: int, block_threads: int, most_threads: int = 256) -> Tile:
    """Narrow the tile, and give it more rows, while it would leave many threads idle at the end of a row."""
    chunks = ceil_div(width, chunk)
    threads = min(_power_of_two_at_least(ceil_div(chunks, steps)), block_threads, most_threads)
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


def reduction(width: int, order: Reduction, encoder: Encoder, few: bool, architecture: Architecture) -> Schedule:
    """A thread holds one of the row's accumulators for each vector in its chunk."""
    vector, accumulators, inputs = order
    chunk, step_width = encoder.chunk or vector, accumulators * vector
    steps = min(ceil_div(width, step_width), _MOST_VALUES_IN_REGISTERS // step_width)
    rows = _power_of_two_at_least(ceil_div(_BLOCK_VALUES, step_width * steps))
    tile = Tile(width, chunk, step_width // chunk, steps, rows)
    if tile.spans > 1:
        return Schedule(tile, 1, None)
    if few or encoder.chunk is not None:
        # Encoding one input is bound by arithmetic, to which a prefetch only adds.
        return Schedule(tile, 1, 0 if few or inputs > 1 else None, spends_registers=encoder.gains_from_registers())
    row_bytes = inputs * width * VECTOR_BYTES // vector
    ballast = None
    if inputs > 1 and architecture.capability == 90:
        # Two streams in and two out run 2 to 7% faster with about 48 KiB in flight than with all that would fit.
        ballast = _HOPPER_SHARED_BYTES // max(48 * 1024 // (rows * row_bytes), 3)
    return Schedule(tile, 1, _LOOK_AHEAD_BYTES // row_bytes, ballast)


def heads_per_thread(heads: int, interleaved: bool, computes_angles: bool, few: bool) -> int:
    """For RoPE. More heads share the cost of their angles, and fewer finish sooner."""
    most = 1 if few else (2 if interleaved else 1) * (2 if computes_angles else 1)
    return ceil_div(heads, ceil_div(heads, most))


def bands_ahead(band_bytes: int) -> int:
    """For transposing: how many bands of 128 rows ahead to prefetch, or 0 if even the next is too far."""
    return _LOOK_AHEAD_BYTES // band_bytes
