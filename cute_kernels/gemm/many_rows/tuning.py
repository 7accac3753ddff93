"""Which tile and schedule take a product of many rows. The choice changes the order of the sums.

Each candidate's time is estimated from a few figures, which were fitted to what `benchmarks.tuning` measures on Hopper.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm.many_rows.scheduler import Schedule
from cute_kernels.gemm.many_rows.tile import RingLayout, WideTile
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.weights import Fp4Format

LEAST_FP8_ROWS = 128
# The kernel for few rows keeps these, and twice as many if the weight has fewer values than the second number.
_FEW_ROWS, _SMALL_WEIGHT = 16, 40_000_000
# Beyond this one tile takes all, so that no longer prompt waits for the compiler.
_MOST_ROWS_WITH_A_CHOICE = 768


class Choice(NamedTuple):
    tile: WideTile
    schedule: Schedule
    # Whether a launch before the product reorders x.
    reorders: bool


class Option(NamedTuple):
    tile: WideTile
    # The microseconds of one stage.
    stage: float
    reorders: bool = False


OPTIONS = (
    Option(WideTile(32, weight_stages=8, x_lines=2), 0.76, reorders=True),
    Option(WideTile(64, weight_stages=5, x_lines=2), 0.9, reorders=True),
    Option(WideTile(96, weight_stages=4), 1.26),
    Option(WideTile(128, weight_stages=4), 1.42),
    Option(WideTile(192), 1.87),
    Option(WideTile(256), 2.42),
)
FP8_OPTIONS = Option(WideTile(128, weight_stages=4, group=2), 0.95), Option(WideTile(256, group=2), 1.36)


def takes(problem: Problem, rows: int, outputs: Sequence[int]) -> bool:
    most = _FEW_ROWS * (1 + (sum(outputs) * problem.width < _SMALL_WEIGHT))
    return problem.has_fp8_x or (isinstance(problem.weights, Fp4Format) and rows > most)


def tile_count(problem: Problem, tile: WideTile, rows: int, outputs: Sequence[int]) -> int:
    """A cluster's tiles count as one."""
    columns = sum(ceil_div(each, tile.outputs // problem.factors) for each in outputs[:: problem.factors])
    return ceil_div(rows, tile.rows) * ceil_div(columns, tile.cluster)


def schedules(tiles: int, stages: int, clusters: int) -> Iterator[Schedule]:
    """Whole tiles, even splits, and stream-K for the last wave or the last two."""
    yield Schedule(min(tiles, clusters), 0)
    splits = [Schedule(tiles * split, tiles) for split in (2, 4, 8) if tiles * split <= clusters]
    waves = [Schedule(clusters, tiles % clusters + more) for more in (0, clusters) if tiles % clusters]
    for each in (*splits, *waves):
        if each.shared_tiles <= tiles and each.shared_tiles * stages >= each.clusters:
            yield each


def _microseconds(option: Option, tiles: int, stages: int, schedule: Schedule) -> float:
    (clusters, shared), rows = schedule, option.tile.rows
    time = ceil_div(tiles - shared, clusters) * (stages * option.stage + 0.3 + 0.004 * rows) + 1.5 * option.reorders
    if shared:
        time += ceil_div(shared * stages, clusters) * option.stage
        is_even = clusters in (2 * shared, 4 * shared)
        others = ceil_div(clusters, shared) - (clusters % shared == 0)
        time += 1.8 + 0.008 * rows if is_even else 1.2 + 0.008 * rows + others * (0.9 + 0.0055 * rows)
    return time


def choose(problem: Problem, rows: int, outputs: Sequence[int], multiprocessors: int) -> Choice:
    options, times = FP8_OPTIONS if problem.has_fp8_x else OPTIONS, {}
    for option in options if rows <= _MOST_ROWS_WITH_A_CHOICE else options[-1:]:
        tile = option.tile
        tiles, stages = tile_count(problem, tile, rows, outputs), RingLayout(problem, tile).k_stages
        for schedule in schedules(tiles, stages, multiprocessors // tile.cluster):
            times[Choice(tile, schedule, option.reorders)] = _microseconds(option, tiles, stages, schedule)
    return min(times, key=times.__getitem__)
