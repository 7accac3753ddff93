"""Which tile takes a product, as `benchmarks.tuning` found on Hopper. The choice changes the order of the sums."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm.problem import Pacing, Problem
from cute_kernels.gemm.shared import SharedLayout, room
from cute_kernels.gemm.tile import ProductTile
from cute_kernels.gemm.weights import Fp4Format, Fp8, Plain, WeightFormat

# The first tile that keeps this share of the multiprocessors' time busy is taken, or else the one that comes nearest.
_FULL_ENOUGH = 0.75
# A norm's prologue holds all of x in registers.
MOST_NORM_ROWS, MOST_NORM_VALUES = 4, 16384

_mma = ProductTile

# A shape is weight_tiles, warps_n, warps_k and k_steps. The widest come first, since every CTA reads x anew.
_TINY = _mma(2, 7, 2, 1, stages=3), _mma(1, 1, 4, 1, stages=4)
_SMALL = (
    _mma(2, 7, 2, 1, stages=3),
    _mma(2, 2, 2, 2, stages=3),
    _mma(3, 1, 4, 1, stages=3),
    _mma(2, 1, 4, 1, stages=4),
    _mma(1, 1, 8, 1, stages=3),
)
_FP8 = (_mma(1, 1, 4, 1, stages=4),)
_FP8_WIDER = (
    _mma(2, 7, 2, 1, stages=3),
    _mma(3, 1, 4, 1, stages=3),
    _mma(2, 1, 4, 1, stages=3),
    _mma(1, 1, 8, 1, stages=2),
)
_PLAIN = (_mma(1, 1, 4, 1, stages=3),)
# By format and by whether TMA loads, and then by the most rows of x. Without TMA they fit Ampere's 99 KiB.
TILES: dict[tuple[type[WeightFormat], bool], dict[int, Sequence[ProductTile]]] = {
    (Fp4Format, True): {
        1: _TINY,
        4: _TINY,
        8: _SMALL,
        16: _SMALL,
        32: (_mma(3, 1, 4, 1, stages=4), _mma(2, 1, 4, 1, stages=5), _mma(1, 1, 8, 1, stages=3)),
    },
    (Fp4Format, False): {
        1: (_mma(2, 2, 4, 1, stages=3), _mma(1, 1, 4, 1, stages=6)),
        16: (_mma(2, 4, 2, 1, stages=3), _mma(1, 2, 4, 1, stages=3)),
        32: (_mma(2, 4, 2, 1, stages=2), _mma(1, 2, 2, 1, stages=4)),
    },
    (Fp8, True): {1: _FP8, 4: _FP8, 8: _FP8_WIDER, 16: _FP8_WIDER, 32: _FP8_WIDER},
    (Fp8, False): {
        1: (_mma(1, 1, 4, 1, stages=4),),
        16: (_mma(1, 2, 4, 1, stages=3),),
        32: (_mma(1, 2, 2, 1, stages=3),),
    },
    (Plain, True): {1: _PLAIN, 4: _PLAIN, 16: (_mma(2, 1, 4, 1, stages=2),)},
    (Plain, False): {1: (_mma(1, 1, 4, 1, stages=3),), 16: (_mma(1, 2, 2, 1, stages=3),)},
}

# A CTA that starts early goes wherever there is room, so a few multiprocessors would take several and finish late. A
# launch that is `spread` takes one of these tiles, and leaves each multiprocessor room for just its share of the CTAs.
# Of those that give the busiest multiprocessor equally many rows, the first is taken.
_WIDE = (
    _mma(2, 7, 2, 1, stages=3),
    _mma(3, 3, 4, 1, stages=2),
    _mma(1, 7, 1, 2, stages=3),
    _mma(2, 3, 4, 1, stages=4),
    _mma(2, 2, 4, 1, stages=4),
    _mma(1, 15, 1, 2, stages=4),
)
_OF_48, _OF_32, _OF_16 = (_mma(weight_tiles, 1, 8, 1, stages=4) for weight_tiles in (3, 2, 1))
_SPREAD_PLAIN = _mma(1, 2, 4, 1, stages=3), _mma(1, 1, 4, 1, stages=3)
SPREAD_TILES: dict[type[WeightFormat], dict[int, Sequence[ProductTile]]] = {
    Fp4Format: {1: (*_WIDE, _OF_32, _OF_16, _OF_48)} | dict.fromkeys((4, 8, 16), (*_WIDE, _OF_48, _OF_32, _OF_16)),
    Fp8: dict.fromkeys((1, 4, 8, 16), (*_WIDE, _OF_48, _OF_32, _OF_16)),
    Plain: {1: _SPREAD_PLAIN, 4: _SPREAD_PLAIN, 16: (_mma(1, 2, 4, 1, stages=4), _mma(1, 1, 2, 1, stages=3))},
}
# From this K on, twice the warps gain more in the loop than they lose in adding up their sums.
_LONG = 8192
_FOR_LONG_ROWS = {_mma(2, 1, 4, 1, stages=4): _mma(2, 1, 8, 1, stages=3)}
_FOR_ONE_LONG_ROW = {_OF_32: _mma(2, 1, 16, 1, stages=3)}
# More CTAs to a multiprocessor even themselves out.
_LARGEST_SHARE = 3
_REGISTERS = 65536
# A CTA that must wait for another's place loses the time of about this many rows of the weight.
_RESTART_ROWS = 32
# The memory delivers about this much between the start of a CTA and the end of the kernel before it.
_PREFETCHED_BYTES = 5_000_000
_OPENING = 2


def _kind(weights: WeightFormat) -> type[WeightFormat]:
    """Formats of one size share their tiles."""
    return Fp4Format if isinstance(weights, Fp4Format) else type(weights)


def most_rows(weights: WeightFormat, tma: bool) -> float:
    """With more, cuBLAS is faster, even if the weight must first be decoded."""
    return {Plain: 16, Fp8: 32, Fp4Format: math.inf if tma else 96}[_kind(weights)]


def tile_rows(weights: WeightFormat, tma: bool, rows: int) -> int:
    table = TILES[_kind(weights), tma]
    return next((most for most in table if rows <= most), max(table))


def cta_count(problem: Problem, tile: ProductTile, rows: int, outputs: Sequence[int]) -> int:
    column_tiles = sum(ceil_div(each, tile.outputs // problem.factors) for each in outputs[:: problem.factors])
    return ceil_div(rows, tile.rows) * column_tiles


def fullness(problem: Problem, tile: ProductTile, rows: int, outputs: Sequence[int], multiprocessors: int) -> float:
    """The share of the multiprocessors' time that has work."""
    ctas = cta_count(problem, tile, rows, outputs)
    return ctas / (ceil_div(ctas, multiprocessors) * multiprocessors)


def _fits(problem: Problem, tile: ProductTile) -> bool:
    """With fewer registers than estimated here, a thread spills."""
    registers = 48 + 8 * tile.weight_tiles * tile.x_tiles
    if problem.norm_dtype is not None:
        registers = max(registers, 32 + 8 * (tile.rows + 1) * ceil_div(problem.width, 8 * tile.consumers))
    threads = ceil_div(tile.resident * tile.threads, 128) * 128
    has_registers = tile.resident == 1 or threads * registers <= _REGISTERS
    return has_registers and SharedLayout(problem, tile).size <= room(tile.resident)


def _share(problem: Problem, tile: ProductTile, outputs: Sequence[int], multiprocessors: int) -> int:
    return ceil_div(cta_count(problem, tile, tile.rows, outputs), multiprocessors)


def spread(problem: Problem, tile: ProductTile, outputs: Sequence[int], multiprocessors: int) -> ProductTile | None:
    """The tile with as many of its stages as fit, and with room for a multiprocessor's whole share or else for one."""
    share = _share(problem, tile, outputs, multiprocessors)
    sizes = itertools.product((share, 1), range(tile.stages, 1, -1)) if share <= _LARGEST_SHARE else ()
    options = (replace(tile, resident=resident, stages=stages) for resident, stages in sizes)
    return next((each for each in options if _fits(problem, each)), None)


def _pacing(problem: Problem, tile: ProductTile, outputs: Sequence[int]) -> Pacing:
    layout = SharedLayout(problem, tile)
    if tile.resident:
        prefetch = max(round(_PREFETCHED_BYTES / (sum(outputs) * sum(each.row_bytes for each in layout.weights))), 1)
    else:
        # A wide tile's own stages already keep the memory busy.
        prefetch = ceil_div(1024, tile.depth) if tile.outputs < 128 else 0
    return Pacing(min(prefetch, layout.k_stages), _OPENING if tile.resident else tile.stages)


def choose(
    problem: Problem, rows: int, outputs: Sequence[int], tma: bool, multiprocessors: int, spreads: bool
) -> tuple[ProductTile, Pacing]:
    kind, most = _kind(problem.weights), tile_rows(problem.weights, tma, rows)

    def merit(tile: ProductTile) -> float:
        return min(fullness(problem, replace(tile, rows=most), rows, outputs, multiprocessors), _FULL_ENOUGH)

    def busiest_rows(tile: ProductTile) -> int:
        share = _share(problem, tile, outputs, multiprocessors)
        return share * tile.outputs + (share - tile.resident) * _RESTART_ROWS

    shapes = SPREAD_TILES[kind].get(most, ()) if spreads and tma else ()
    if most == 1 and problem.width >= _LONG:
        shapes = [_FOR_ONE_LONG_ROW.get(each, each) for each in shapes]
    spread_tiles = [spread(problem, replace(each, rows=most, tma=True), outputs, multiprocessors) for each in shapes]
    tile = min(filter(None, spread_tiles), key=busiest_rows, default=None)
    if tile is None:
        tile = max(TILES[kind, tma][most], key=merit)
        tile = replace(_FOR_LONG_ROWS.get(tile, tile) if problem.width >= _LONG else tile, rows=most, tma=tma)
    return tile, _pacing(problem, tile, outputs)
