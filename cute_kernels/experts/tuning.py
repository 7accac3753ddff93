"""Which tile takes the experts' products. It follows the shapes alone, so that one graph serves any routing."""

from collections.abc import Sequence
from dataclasses import replace

from cute_kernels.gemm import tuning
from cute_kernels.gemm.many_rows.tile import RingLayout, WideTile
from cute_kernels.gemm.many_rows.tuning import starves
from cute_kernels.gemm.problem import Pacing, Problem
from cute_kernels.gemm.tile import SLAB, ProductTile
from cute_kernels.gemm.weights import Fp4Format

# By the most picks that an expert has on average. A busy one takes several tiles. To reorder its output, a gated
# product needs an even number of warpgroups.
SORTED = {
    2: WideTile(8, warpgroups=4, weight_stages=5, x_lines=2),
    9: WideTile(16, warpgroups=4, weight_stages=5, x_lines=2),
    20: WideTile(32, warpgroups=4, weight_stages=5, x_lines=2),
    36: WideTile(48, warpgroups=4, weight_stages=4, x_lines=2),
    76: WideTile(96, weight_stages=4, x_lines=2),
    106: WideTile(128, weight_stages=4, x_lines=2),
    300: WideTile(160),
    0: WideTile(192),
}
SORTED_FP8 = {100: WideTile(128, weight_stages=4, group=2), 300: WideTile(160, group=2), 0: WideTile(192, group=2)}
# From this many picks for each expert, FP8 activations are faster.
LEAST_FP8_PICKS = 96
_LEAST_X_STAGES = 3
# For a pick's row and a 4-bit weight, with up to this many values in a row and with more.
_SHORT_ROW = 1024
_FOR_SHORT_ROWS, _FOR_LONG_ROWS = (ProductTile(1, *warps, 1, stages=4, tma=True, rows=1) for warps in ((2, 2), (1, 4)))


def sorts(tokens: int, top_k: int, experts: int) -> bool:
    """With fewer picks, few of them share an expert."""
    return tokens > 1 and 4 * tokens * top_k > experts


def for_picks(problem: Problem, picks: int, outputs: Sequence[int], multiprocessors: int) -> tuple[ProductTile, Pacing]:
    if isinstance(problem.weights, Fp4Format):
        tile = _FOR_SHORT_ROWS if problem.width <= _SHORT_ROW else _FOR_LONG_ROWS
        # If not all of a row can be on its way at once, more CTAs on a multiprocessor gain more than a fourth stage.
        tile = replace(tile, stages=3) if problem.width > tile.stages * tile.depth else tile
    else:
        tile, _ = tuning.choose(problem, 1, [picks * each for each in outputs], True, multiprocessors, False)
    return tile, Pacing(prefetch=int(problem.stack.index_is_early), opening=tile.stages)


def for_sorted(problem: Problem, tokens: int, top_k: int, experts: int) -> WideTile:
    tiles = SORTED_FP8 if problem.has_fp8_x else SORTED
    tile = next((each for most, each in tiles.items() if tokens * top_k <= most * experts), tiles[0])
    if starves(problem, tile):
        tile = replace(tile, warpgroups=2, weight_stages=8 if tile.rows < 48 else 6)
    # Scales that are held take the room of x's stages.
    if RingLayout(problem, tile).x_stages < _LEAST_X_STAGES:
        tile = replace(tile, weight_stages=tile.weight_stages - 1)
    return replace(tile, x_lines=min(tile.x_lines, RingLayout(problem, tile).depth // SLAB))
