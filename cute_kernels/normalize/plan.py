import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from cute_kernels import pool, rowwise
from cute_kernels.core import occupancy
from cute_kernels.core.columns import Extent, Matrices, widest_vector
from cute_kernels.core.operands import Geometry, contiguous, describe, merge
from cute_kernels.core.tile import ceil_div
from cute_kernels.normalize import tuning
from cute_kernels.normalize.columns import NormalizeColumns, Pass
from cute_kernels.pool.tuning import column_blocks
from cute_kernels.rowwise.producers.lp import Faithful, Lp, LpGradient
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

_RULES = {"lp": Lp, "lp_gradient": LpGradient, "faithful": Faithful}


def _as_matrices(geometries: Sequence[Geometry], dim: int) -> list[Geometry] | None:
    """Columns run along `dim`, and a row is as many of the last dimensions as are dense in every tensor."""
    shape, inner = geometries[0][1], slice(dim + 1, None)
    (width, *extents), dims = merge(shape[inner], [geometry[2][inner] for geometry in geometries])
    if any(geometry[2][inner][dims[0]] != 1 for geometry in geometries):
        return None
    return [
        (
            dtype,
            (*shape[:dim], *extents, shape[dim], width),
            (*strides[:dim], *(strides[inner][each] for each in dims[1:]), strides[dim], 1),
            address,
        )
        for dtype, _, strides, address in geometries
    ]


@functools.lru_cache(maxsize=1024)
def _plan(rule: Lp, geometries: tuple[Any, ...], dim: int, eps: float, device_index: int) -> Steps | None:
    if (tensors := _as_matrices(geometries, dim)) is None:
        return None
    steps, (dtype, (*leading, height, width), _, _) = Steps(geometries, device_index), tensors[0]
    count, inputs, output = math.prod(leading), range(rule.count), rule.count
    few = occupancy.few_columns(count * height * width)
    tile = tuning.normalized_columns(height, width, widest_vector(tensors), rule.count, dtype.itemsize, few)

    def add(which: Pass, rounds: int, places: Sequence[int], own: Sequence[Geometry]) -> None:
        matrices, arguments = Matrices.plan(tile, own, Extent.cut(height, width, tile, rounds))
        kernel = NormalizeColumns(steps.architecture, rule, matrices, which, few)
        steps.add(kernel, (*inputs, *places), [*arguments, eps])

    def sums_geometry(parts: int) -> Geometry:
        return contiguous(torch.float32, (*leading, parts * rule.count, width))

    if height <= tile.height:
        add(Pass.ONLY, 1, [output], tensors)
        return steps
    rounds = ceil_div(height, tile.height)
    if not isinstance(rule, Faithful):  # Whose order allows no parts.
        rounds = occupancy.rounds_a_part(rounds, column_blocks(tile, count, width))
    parts = Extent.cut(height, width, tile, rounds).parts
    sums = steps.scratch(count * parts * rule.count * width)
    add(Pass.SUM, rounds, [sums], [*tensors[:-1], sums_geometry(parts)])
    if parts > 1:
        partials, sums = sums, steps.scratch(count * rule.count * width)
        pool.add_column_sums(steps, partials, (count, parts, rule.count * width), sums, torch.float32)
    add(Pass.APPLY, 1, [output, sums], [*tensors, sums_geometry(1)])
    return steps


def launch(
    rule_name: tuple[Any, ...], inputs: Sequence[torch.Tensor], y: torch.Tensor, dim: int, eps: float
) -> device.Launch | None:
    """`dim` is not negative."""
    if y.numel() == 0:
        return None
    rule, tensors = _RULES[rule_name[0]](*rule_name[1:]), (*inputs, y)
    if math.prod(y.shape[dim + 1 :]) == 1:
        *views, y_view = (tensor.flatten(dim) for tensor in tensors)
        made = rowwise.launch((("normalize", rule), tuple(views), (eps,)), (("store",), (y_view,), ()))
        # A view has its tensor's address, so a replay needs none.
        return made and made._replace(tensors=tensors)
    if steps := _plan(rule, describe(tensors), dim, eps, y.get_device()):
        return steps.run(tensors)
    return launch(rule_name, [tensor.contiguous() for tensor in inputs], y, dim, eps)
