"""How work is cut up among threads. The choices were measured on H100 and H200."""

from cute_kernels.core.tile import Tile, ceil_div

# Below this many values a launch is bound by latency, not by bandwidth.
FEW_VALUES = 2**21
# A GPU starts under two blocks a nanosecond, so blocks that take fewer values than this cannot fill its memory bus.
_BLOCK_VALUES = 2048
_WIDEST_CHUNK = 16
_MOST_VALUES_IN_REGISTERS = 16384


def _power_of_two_at_least(count: int) -> int:
    return 1 << (count - 1).bit_length()


def for_reduction(width: int, vector: int, chunk: int) -> Tile:
    """The number of accumulators sets the order of summing, so it must follow `width` and `vector` alone."""
    vectors = ceil_div(width, vector)
    accumulators = min(max(_power_of_two_at_least(ceil_div(vectors, 3)), _WIDEST_CHUNK // vector), 512)
    steps = min(ceil_div(vectors, accumulators), _MOST_VALUES_IN_REGISTERS // (accumulators * vector))
    threads = accumulators * vector // chunk
    return Tile(width, chunk, threads, steps, max(128 // threads, 1))


def for_elementwise(width: int, chunk: int, steps: int, block_threads: int | None = None) -> Tile:
    """Narrow the tile, and give it more rows, while it would leave many threads idle at the end of a row."""
    chunks = ceil_div(width, chunk)
    block_threads = block_threads or min(_BLOCK_VALUES // (chunk * steps), 256)
    threads = min(_power_of_two_at_least(ceil_div(chunks, steps)), block_threads)
    while threads > 16 and ceil_div(chunks, threads * steps) * threads * steps > 1.15 * chunks:
        threads //= 2
    return Tile(width, chunk, threads, min(steps, chunks), block_threads // threads)


def heads_per_thread(heads: int, interleaved: bool, few: bool) -> int:
    """For RoPE. More heads share the cost of their angles, and fewer finish sooner."""
    most = 1 if few else 4 if interleaved else 2
    return ceil_div(heads, ceil_div(heads, most))


def prefetch(default):
    return default
