"""Which tile a row kernel takes."""

from cute_kernels.core.tile import Tile, ceil_div

# Below this many values a launch is bound by latency, and more threads with less work each finish sooner.
FEW_VALUES = 2**21
_BLOCK_THREADS = 128


def _power_of_two_at_least(count: int) -> int:
    return 1 << (count - 1).bit_length()


def for_reduction(width: int, vector: int, chunk: int) -> Tile:
    """The number of accumulators sets the order of summing, so it must follow `width` and `vector` alone."""
    vectors = ceil_div(width, vector)
    accumulators = min(max(_power_of_two_at_least(ceil_div(vectors, 4)), 16 // vector), 512)
    threads, steps = accumulators * vector // chunk, min(ceil_div(vectors, accumulators), 4 * 8 // vector)
    return Tile(width, chunk, threads, steps, max(_BLOCK_THREADS // threads, 1))


def for_elementwise(width: int, chunk: int, few: bool) -> Tile:
    """Of the tiles with about the wanted work for a thread, take the one that leaves the fewest threads idle."""
    chunks, wanted_steps = ceil_div(width, chunk), 1 if few else 2
    threads = min(_power_of_two_at_least(ceil_div(chunks, wanted_steps)), _BLOCK_THREADS)
    while threads > 16 and ceil_div(chunks, threads * wanted_steps) * threads * wanted_steps > 1.15 * chunks:
        threads //= 2
    return Tile(width, chunk, threads, min(wanted_steps, chunks), _BLOCK_THREADS // threads)


def prefetch(few: bool) -> int | None:
    return 0 if few else None


def for_rope(heads: int, interleaved: bool, few: bool) -> tuple[int, int, bool]:
    most = 1 if few else 4 if interleaved else 2
    return ceil_div(heads, ceil_div(heads, most)), 128, few
