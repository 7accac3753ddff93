"""Which tile takes a product, as `benchmarks.tuning` found on an H100. The choice changes the order of the sums."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm.pacing import MEGABYTE, Pacing
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.tile import ProductTile
from cute_kernels.gemm.weights import Nvfp4, Plain, WeightFormat

# The first tile that keeps this share of the multiprocessors' time busy is taken, or else the one that comes nearest.
_FULL_ENOUGH = 0.75
# A norm's prologue holds all of x in registers.
MOST_NORM_ROWS, MOST_NORM_VALUES = 4, 16384

_mma = ProductTile


def _wgmma(*shape: int, stages: int, split_k: int = 1) -> ProductTile:
    weight_tiles, warps_n, warps_k, k_steps = shape
    return ProductTile(weight_tiles, warps_n, warps_k, k_steps, stages, split_k, wgmma=True)


# A shape is weight_tiles, warps_n, warps_k and k_steps. The widest come first, since every CTA reads x anew.
_TINY = _mma(2, 7, 2, 1, stages=3), _mma(1, 1, 4, 1, stages=4)
_SMALL = (
    _mma(2, 7, 2, 1, stages=3),
    _mma(2, 2, 2, 2, stages=3),
    _mma(3, 1, 4, 1, stages=3),
    _mma(2, 1, 4, 1, stages=4),
    _mma(1, 1, 8, 1, stages=3),
)
_PLAIN = (_mma(1, 1, 4, 1, stages=3),)
# By format and by whether TMA loads, and then by the most rows of x. Without TMA they fit Ampere's 99 KiB.
TILES: dict[tuple[type[WeightFormat], bool], dict[int, Sequence[ProductTile]]] = {
    (Nvfp4, True): {
        1: _TINY,
        4: _TINY,
        8: _SMALL,
        16: _SMALL,
        32: (
            _wgmma(2, 8, 1, 2, stages=4),
            _wgmma(1, 8, 2, 1, stages=6),
            _wgmma(1, 4, 4, 1, stages=4),
            _mma(3, 1, 4, 1, stages=4),
            _mma(2, 1, 4, 1, stages=5),
            _mma(1, 1, 8, 1, stages=3),
        ),
        64: (
            _wgmma(2, 8, 1, 2, stages=3),
            _wgmma(2, 4, 2, 1, stages=4),
            _wgmma(1, 4, 2, 1, stages=4),
            _wgmma(1, 4, 2, 1, stages=5, split_k=2),
            _wgmma(1, 4, 1, 2, stages=5, split_k=4),
        ),
        128: (
            _wgmma(1, 8, 1, 2, stages=2),
            _wgmma(1, 4, 2, 1, stages=3),
            _wgmma(1, 4, 2, 1, stages=3, split_k=2),
            _wgmma(1, 4, 1, 2, stages=3, split_k=4),
        ),
    },
    (Nvfp4, False): {
        1: (_mma(2, 2, 4, 1, stages=3), _mma(1, 1, 4, 1, stages=6)),
        16: (_mma(2, 4, 2, 1, stages=3), _mma(1, 2, 4, 1, stages=3)),
        32: (_mma(2, 4, 2, 1, stages=2), _mma(1, 2, 2, 1, stages=4)),
    },
    (Plain, True): {1: _PLAIN, 4: _PLAIN, 16: (_mma(2, 1, 4, 1, stages=2),)},
    (Plain, False): {1: (_mma(1, 1, 4, 1, stages=3),), 16: (_mma(1, 2, 2, 1, stages=3),)},
}
# From this K on, twice the warps gain more in the loop than they lose in adding up their sums.
_LONG = 8192
_FOR_LONG_ROWS = {_mma(2, 1, 4, 1, stages=4): _mma(2, 1, 8, 1, stages=3)}


def most_rows(weights: WeightFormat, tma: bool) -> int:
    """With more, cuBLAS is faster, even if the weight must first be decoded."""
    return 16 if isinstance(weights, Plain) else 384 if tma else 96


def tile_rows(weights: WeightFormat, tma: bool, rows: int) -> int:
    table = TILES[type(weights), tma]
    return next((most for most in table if rows <= most), max(table))


def cta_count(problem: Problem, tile: ProductTile, rows: int, outputs: Sequence[int]) -> int:
    column_tiles = sum(ceil_div(each, tile.outputs // problem.factors) for each in outputs[:: problem.factors])
    return ceil_div(rows, tile.rows) * column_tiles * tile.split_k


def fullness(problem: Problem, tile: ProductTile, rows: int, outputs: Sequence[int], multiprocessors: int) -> float:
    """The share of the multiprocessors' time that has work."""
    ctas = cta_count(problem, tile, rows, outputs)
    # Splitting K pays only while the card takes all the CTAs at once.
    if tile.split_k > 1 and ctas > multiprocessors:
        return 0.0
    return ctas / (ceil_div(ctas, multiprocessors) * multiprocessors)


def choose(
    problem: Problem, rows: int, outputs: Sequence[int], tma: bool, multiprocessors: int
) -> tuple[ProductTile, Pacing]:
    most = tile_rows(problem.weights, tma, rows)

    def merit(tile: ProductTile) -> float:
        return min(fullness(problem, replace(tile, rows=most), rows, outputs, multiprocessors), _FULL_ENOUGH)

    tile = max(TILES[type(problem.weights), tma][most], key=merit)
    tile = _FOR_LONG_ROWS.get(tile, tile) if problem.width >= _LONG else tile
    # A wide tile's own stages already keep the memory busy.
    prefetch = sum(outputs) * sum(plane.row_bytes(1024) for plane in problem.weights.planes) / MEGABYTE
    return replace(tile, rows=most, tma=tma), Pacing(prefetch if tile.outputs < 128 else 0, False, math.inf, False)
