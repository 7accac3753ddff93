"""Which tile takes the experts' products. It follows the shapes alone, so that one graph serves any routing."""

from dataclasses import replace

from cute_kernels.gemm.many_rows.tile import RingLayout, WideTile
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.tile import SLAB

_UNSORTED = WideTile(8, weight_stages=8, x_lines=2)
# By the most picks that an expert has on average. A busy one takes several tiles.
_SORTED = {
    20: WideTile(32, weight_stages=8, x_lines=2),
    48: WideTile(64, weight_stages=6, x_lines=2),
    0: WideTile(128, weight_stages=4),
}


def sorts(tokens: int, top_k: int, experts: int) -> bool:
    """With fewer picks, few of them share an expert."""
    return tokens > 1 and 4 * tokens * top_k > experts


def choose(problem: Problem, tokens: int, top_k: int, experts: int) -> WideTile:
    tile = _UNSORTED
    if sorts(tokens, top_k, experts):
        tile = next((each for most, each in _SORTED.items() if tokens * top_k <= most * experts), _SORTED[0])
    return replace(tile, x_lines=min(tile.x_lines, RingLayout(problem, tile).depth // SLAB))
