"""How much work fills a GPU, as measured on an H200 and an H100. Each family's `tuning.py` builds on it."""

from cute_kernels.core.tile import Tile, ceil_div

# Below this many values a launch is bound by latency, not by bandwidth.
FEW_VALUES = 2**21
# Prefetching this far ahead gains 2%, and five times as far loses 8%.
LOOK_AHEAD_BYTES = 3 * 2**19
# With fewer blocks than this, a long reduction is cut into parts, enough to make the second number of blocks.
ENOUGH_BLOCKS, _SPLIT_BLOCKS = 256, 2048
# A longer chain of additions would lose accuracy.
_MOST_ROUNDS = 32
# As many threads as a multiprocessor holds at 128 registers each.
ROOMY_THREADS = 512


def resident_blocks(tile: Tile, multiprocessors: int) -> int:
    """Of a backward kernel, which may take 128 registers a thread."""
    return multiprocessors * max(ROOMY_THREADS // tile.block_threads, 1)


def even_share(tasks: int, most_workers: int) -> int:
    """The fewest workers that finish in as few turns as the most would."""
    return ceil_div(tasks, ceil_div(tasks, max(most_workers, 1)))


def rounds_a_part(rounds: int, blocks: int) -> int:
    """How many of a reduction's rounds one block takes. Parts cost a second launch, which is worth a few rounds."""
    parts = 1 if blocks >= ENOUGH_BLOCKS or rounds <= 3 else ceil_div(_SPLIT_BLOCKS, blocks)
    return ceil_div(rounds, max(parts, ceil_div(rounds, _MOST_ROUNDS)))


def few_columns(values: int) -> bool:
    return values < 2 * FEW_VALUES
