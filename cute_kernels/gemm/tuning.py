"""Which tile takes a product, as measured on an H100 and an H200. The choice changes the order of the sums."""

from dataclasses import replace

from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm.tile import ProductTile

# The first tile that keeps this share of the multiprocessors' time busy is taken, or else the one that comes nearest.
_FULL_ENOUGH = 0.75


def _warps(*shape: int, stages: int) -> ProductTile:
    bands, across, along, steps = shape
    return ProductTile(0, bands, across, along, steps, stages)


def _warpgroups(*shape: int, stages: int, parts: int = 1) -> ProductTile:
    return replace(_warps(*shape, stages=stages), parts=parts, by_warpgroups=True)


# By the most rows of x, and widest first, since every block reads x anew. A shape is bands, across, along and steps.
_TINY = _warps(2, 7, 2, 1, stages=3), _warps(1, 1, 4, 1, stages=4)
_SMALL = (
    _warps(2, 7, 2, 1, stages=3),
    _warps(2, 2, 2, 2, stages=3),
    _warps(3, 1, 4, 1, stages=3),
    _warps(2, 1, 4, 1, stages=4),
    _warps(1, 1, 8, 1, stages=3),
)
_BY_ENGINE = {
    1: _TINY,
    4: _TINY,
    8: _SMALL,
    16: _SMALL,
    32: (
        _warpgroups(2, 8, 1, 2, stages=4),
        _warpgroups(1, 8, 2, 1, stages=6),
        _warpgroups(1, 4, 4, 1, stages=4),
        _warps(3, 1, 4, 1, stages=4),
        _warps(2, 1, 4, 1, stages=5),
        _warps(1, 1, 8, 1, stages=3),
    ),
    64: (
        _warpgroups(2, 8, 1, 2, stages=3),
        _warpgroups(2, 4, 2, 1, stages=4),
        _warpgroups(1, 4, 2, 1, stages=4),
        _warpgroups(1, 4, 2, 1, stages=5, parts=2),
        _warpgroups(1, 4, 1, 2, stages=5, parts=4),
    ),
    128: (
        _warpgroups(1, 8, 1, 2, stages=2),
        _warpgroups(1, 4, 2, 1, stages=3),
        _warpgroups(1, 4, 2, 1, stages=3, parts=2),
        _warpgroups(1, 4, 1, 2, stages=3, parts=4),
    ),
}
# From this K on, twice the warps gain more in the loop than they lose in adding up their sums.
_LONG = 8192
_FOR_LONG_ROWS = {_warps(2, 1, 4, 1, stages=4): _warps(2, 1, 8, 1, stages=3)}
# These fit the 99 KiB of shared memory that every GPU since Ampere has.
_BY_THREADS = {
    1: (_warps(2, 2, 4, 1, stages=3), _warps(1, 1, 4, 1, stages=6)),
    16: (_warps(2, 4, 2, 1, stages=3), _warps(1, 2, 4, 1, stages=3)),
    32: (_warps(2, 4, 2, 1, stages=2), _warps(1, 2, 2, 1, stages=4)),
}


def most_rows(by_engine: bool) -> int:
    """With more, decoding the weight for cuBLAS is faster."""
    return 384 if by_engine else 96


def choose(rows: int, outputs: int, width: int, by_engine: bool, multiprocessors: int) -> ProductTile:
    table = _BY_ENGINE if by_engine else _BY_THREADS
    tile_rows = next((most for most in table if rows <= most), max(table))

    def fullness(tile: ProductTile) -> float:
        blocks = ceil_div(rows, tile_rows) * ceil_div(outputs, tile.outputs) * tile.parts
        # Splitting K pays only while the card takes all the blocks at once.
        if tile.parts > 1 and blocks > multiprocessors:
            return 0.0
        return min(blocks / (ceil_div(blocks, multiprocessors) * multiprocessors), _FULL_ENOUGH)

    tile = max(table[tile_rows], key=fullness)
    tile = _FOR_LONG_ROWS.get(tile, tile) if width >= _LONG else tile
    # A wide tile's own stages already keep the memory busy.
    return replace(tile, rows=tile_rows, by_engine=by_engine, prefetch=1024 if tile.outputs < 128 else 0)
