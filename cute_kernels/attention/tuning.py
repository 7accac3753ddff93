"""How a unit's keys are split, as measured on Hopper. The choice changes the order of the sums."""

from cute_kernels.attention.problem import Problem, SharedLayout, Tile
from cute_kernels.runtime.device import Architecture

_TOKEN_COUNTS = 1, 4, 16
# What every GPU since Ampere has, and what Hopper has.
_SHARED_BYTES, _HOPPER_SHARED_BYTES = 99 * 1024, 227 * 1024
# From here on, a second stage gains more than the next kernel loses by finding no room beside this one.
_LONG = 16384


def most_tokens(tokens: int) -> int:
    return next(count for count in _TOKEN_COUNTS if tokens <= count)


def choose(problem: Problem, units: int, slots: int, architecture: Architecture, multiprocessors: int) -> Tile:
    """Only its stages follow the cache's size, so a cache that grows changes no bits."""
    most = 8 if architecture.overlaps_launches and not architecture.is_hopper else 16
    # A cluster must lie within one group of multiprocessors, so large clusters cannot fill the card.
    usable = multiprocessors // 2 if architecture.overlaps_launches else multiprocessors
    counts = [count for count in (16, 8, 4) if count <= most and units * count <= usable]
    splits = counts[0] if counts else 2 if 2 * units <= multiprocessors else 1
    room = _HOPPER_SHARED_BYTES if architecture.is_hopper else _SHARED_BYTES
    in_cluster = splits > 1 and architecture.overlaps_launches
    depths = (2, 1) if splits > 2 and slots >= _LONG else (1,)
    tiles = (Tile(splits, warps, stages, in_cluster) for warps in (8, 4, 2) for stages in depths)
    return next(tile for tile in tiles if SharedLayout(problem, tile).size <= room)
