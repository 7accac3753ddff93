"""Which tile takes the experts' products. It follows the shapes alone, so that one graph serves any routing."""

from collections.abc import Sequence
from dataclasses import replace

from cute_kernels.gemm import tuning
from cute_kernels.gemm.many_rows.tile import RingLayout, WideTile
from cute_kernels.gemm.problem import Pacing, Problem
from cute_kernels.gemm.tile import SLAB, ProductTile

# By the most picks that an expert has on average. A busy one takes several tiles. To reorder its output, a gated
# product needs an even number of warpgroups.
SORTED = {
    9: WideTile(16, warpgroups=4, weight_stages=5, x_lines=2),
    20: WideTile(32, warpgroups=4, weight_stages=5, x_lines=2),
    36: WideTile(48, warpgroups=4, weight_stages=4, x_lines=2),
    76: WideTile(96, weight_stages=4),
    300: WideTile(160),
    0: WideTile(192),
}


def sorts(tokens: int, top_k: int, experts: int) -> bool:
    """With fewer picks, few of them share an expert."""
    return tokens > 1 and 2 * tokens * top_k > experts


def for_picks(problem: Problem, picks: int, outputs: Sequence[int], multiprocessors: int) -> tuple[ProductTile, Pacing]:
    tile, pacing = tuning.choose(problem, 1, [picks * each for each in outputs], True, multiprocessors, True)
    return tile, pacing if problem.stack.index_is_early else pacing._replace(prefetch=0)


def for_sorted(problem: Problem, tokens: int, top_k: int, experts: int) -> WideTile:
    tile = next((each for most, each in SORTED.items() if tokens * top_k <= most * experts), SORTED[0])
    return replace(tile, x_lines=min(tile.x_lines, RingLayout(problem, tile).depth // SLAB))
