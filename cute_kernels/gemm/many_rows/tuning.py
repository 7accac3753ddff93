"""Which tile and schedule take a product of many rows. The choice changes the order of the sums."""

from collections.abc import Sequence

from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm.many_rows.scheduler import Schedule
from cute_kernels.gemm.many_rows.tile import WideTile
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.weights import Fp4Format

LEAST_ROWS, LEAST_FP8_ROWS = 33, 128
TILES = WideTile(64, weight_stages=5, x_lines=2), WideTile(128, weight_stages=4), WideTile(256)


def takes(problem: Problem, rows: int) -> bool:
    return problem.has_fp8_x or (isinstance(problem.weights, Fp4Format) and rows >= LEAST_ROWS)


def tile_count(problem: Problem, tile: WideTile, rows: int, outputs: Sequence[int]) -> int:
    """A cluster's tiles count as one."""
    columns = sum(ceil_div(each, tile.outputs // problem.factors) for each in outputs[:: problem.factors])
    return ceil_div(rows, tile.rows) * ceil_div(columns, tile.cluster)


def choose(problem: Problem, rows: int, outputs: Sequence[int], multiprocessors: int) -> tuple[WideTile, Schedule]:
    tile = next((each for each in TILES if rows <= each.rows), TILES[-1])
    tiles, clusters = tile_count(problem, tile, rows, outputs), multiprocessors // tile.cluster
    return tile, Schedule(clusters, tiles % clusters)
