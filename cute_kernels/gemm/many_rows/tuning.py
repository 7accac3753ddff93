"""Which tile and schedule take a product of many rows. The choice changes the order of the sums.

Each candidate's time is estimated from a few figures, which were fitted to what `benchmarks.tuning` measures on Hopper.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm.many_rows.producer import Pacing
from cute_kernels.gemm.many_rows.scheduler import Schedule
from cute_kernels.gemm.many_rows.tile import RingLayout, WideTile
from cute_kernels.gemm.panel import CopiedPanel
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.weights import Fp4Format

LEAST_FP8_ROWS = 128
# The kernel for few rows keeps these, and twice as many unless the weight has more rows than the second number.
_FEW_ROWS, _FEW_OUTPUTS = 16, 8192
# Beyond this one tile takes all, so that no longer prompt waits for the compiler.
_MOST_ROWS_WITH_A_CHOICE = 1023
_PACING = Pacing(prefetch=1, opening=2, x_opening=12, once=1)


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
    Option(WideTile(32, warpgroups=4, weight_stages=5, x_lines=2), 1.48, reorders=True),
    Option(WideTile(32, weight_stages=8, x_lines=2), 0.85, reorders=True),
    Option(WideTile(48, warpgroups=4, weight_stages=4, x_lines=2), 1.57, reorders=True),
    Option(WideTile(48, weight_stages=6, x_lines=2), 0.86, reorders=True),
    Option(WideTile(64, weight_stages=5, x_lines=2), 0.90, reorders=True),
    Option(WideTile(80, weight_stages=5, x_lines=2), 0.96, reorders=True),
    Option(WideTile(96, weight_stages=4, x_lines=2), 1.05, reorders=True),
    Option(WideTile(128, weight_stages=4, x_lines=2), 1.19, reorders=True),
    Option(WideTile(128, x_lines=2), 1.37),
    Option(WideTile(144, weight_stages=4), 1.32, reorders=True),
    Option(WideTile(160), 1.45, reorders=True),
    Option(WideTile(160), 1.6),
    Option(WideTile(192), 1.76),
    Option(WideTile(224), 1.99),
    Option(WideTile(256, cluster=2), 2.27),
)
FP8_OPTIONS = (
    Option(WideTile(128, weight_stages=4, group=2), 0.94),
    Option(WideTile(160, group=2), 1.03),
    Option(WideTile(192, group=2), 1.12),
    Option(WideTile(256, group=2), 1.34),
)


def takes(problem: Problem, rows: int, outputs: Sequence[int]) -> bool:
    most = _FEW_ROWS * (1 + (sum(outputs) <= _FEW_OUTPUTS))
    return problem.has_fp8_x or (isinstance(problem.weights, Fp4Format) and rows > most)


def starves(problem: Problem, tile: WideTile) -> bool:
    """One warp cannot copy scales as fast as four warpgroups use them."""
    return tile.warpgroups > 2 and isinstance(RingLayout(problem, tile).weights[-1], CopiedPanel)


def pacing(*, reads_once: bool) -> Pacing:
    return _PACING if reads_once else _PACING._replace(once=0)


def tile_count(problem: Problem, tile: WideTile, rows: int, outputs: Sequence[int]) -> int:
    """A cluster's tiles count as one."""
    columns = sum(ceil_div(each, tile.outputs // problem.factors) for each in outputs[:: problem.factors])
    return ceil_div(rows, tile.rows) * ceil_div(columns, tile.cluster)


def schedules(tiles: int, stages: int, clusters: int) -> Iterator[Schedule]:
    """Whole tiles, even splits, and stream-K for the last wave or the last two."""
    yield Schedule(min(tiles, clusters), 0)
    splits = [Schedule(tiles * split, tiles) for split in (2, 4, 8) if tiles * split <= clusters]
    waves = [Schedule(clusters, tiles % clusters + more) for more in (0, clusters) if tiles % clusters]
    for used, shared in (*splits, *waves):
        if shared <= tiles and shared * stages >= used:
            # With no whole tiles to follow, more clusters than make the longest run shorter only cut more tiles.
            is_spare = shared == tiles and used % shared != 0
            yield Schedule(ceil_div(tiles * stages, ceil_div(tiles * stages, used)) if is_spare else used, shared)


def _microseconds(option: Option, tiles: int, stages: int, schedule: Schedule, multiprocessors: int) -> float:
    (clusters, shared), tile = schedule, option.tile
    waves, sums = ceil_div(tiles - shared, clusters), tile.rows * tile.outputs / 2**15
    # With the whole card at work, the clock is slower and the first stages come later.
    load = clusters * tile.cluster / multiprocessors
    # Over long runs the clusters drift apart along K, and find less of x in L2.
    run = ceil_div(shared * stages, clusters) * (1.05 if shared > clusters else 1)
    time = (waves * stages + run) * option.stage * (1 + 0.05 * load) + 2.9 * load
    if clusters in (2 * shared, 4 * shared):
        time += 1.4 + 3.6 * sums
    elif shared:
        others = ceil_div(clusters, shared) - (clusters % shared == 0)
        time += 1 + (6.2 + 1.9 * (shared > clusters)) * sums + others * (0.3 + 0.7 * sums)
    return time + 1.9 * waves * sums


def choose(problem: Problem, rows: int, outputs: Sequence[int], multiprocessors: int) -> Choice:
    options = [each for each in (FP8_OPTIONS if problem.has_fp8_x else OPTIONS) if not starves(problem, each.tile)]
    times = {}
    for option in options if rows <= _MOST_ROWS_WITH_A_CHOICE else options[-1:]:
        tile = option.tile
        tiles, stages = tile_count(problem, tile, rows, outputs), RingLayout(problem, tile).k_stages
        for schedule in schedules(tiles, stages, multiprocessors // tile.cluster):
            product = _microseconds(option, tiles, stages, schedule, multiprocessors)
            times[Choice(tile, schedule, option.reorders)] = product + option.reorders * (
                1 + 6e-7 * rows * problem.width
            )
    return min(times, key=times.__getitem__)
