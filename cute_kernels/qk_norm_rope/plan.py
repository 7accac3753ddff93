import functools
from collections.abc import Sequence
from typing import Any

import torch

from cute_kernels import pool
from cute_kernels.core import occupancy
from cute_kernels.core.operands import Operand, alignment, describe, with_dense_rows
from cute_kernels.core.reduce import row_order
from cute_kernels.core.tile import ceil_div
from cute_kernels.qk_norm_rope import tuning
from cute_kernels.qk_norm_rope.kernel import QkNormRopeKernel, Side
from cute_kernels.rope.angles import Table
from cute_kernels.rope.plan import angle_source, head_strides, position_strides
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

# The places of q's tensors, each followed by k's, and then of the angles'.
_INPUT, _WEIGHT, _OUTPUT, _GRAD_WEIGHT, _GRAD, _COS, _SIN, _POSITIONS = 0, 2, 4, 6, 8, 10, 11, 12


@functools.lru_cache(maxsize=1024)
def _plan(geometries: tuple[Any, ...], interleaved: bool, eps: float, offset: float, device_index: int) -> Steps:
    steps, backward, positions = Steps(geometries, device_index), bool(geometries[_GRAD]), geometries[_POSITIONS]
    dtype, shape = geometries[_INPUT][:2]
    batch, length = (shape[0], shape[2]) if len(shape) == 4 else (1, shape[0])
    width, head_counts = shape[-1], [geometries[_INPUT + which][1][1] for which in (0, 1)]
    few = batch * length * sum(head_counts) * width < occupancy.FEW_VALUES
    tile = tuning.normalized_heads(width, row_order(width, dtype, 1))
    head_places = (_INPUT, _OUTPUT, _GRAD) if backward else (_INPUT, _OUTPUT)

    def operand(place: int) -> Operand:
        return Operand(geometries[place][0], alignment(geometries[place]), None)

    def side(which: int) -> Side:
        shared = tuning.heads_sharing_a_weight(head_counts[which], backward, few)
        heads = tuple(operand(place + which) for place in head_places)
        return Side(head_counts[which] // shared, shared, heads, operand(_WEIGHT + which))

    sides = {which: side(which) for which in (0, 1) if head_counts[which]}
    slots = ceil_div(batch * length, tile.rows)
    if backward:
        resident = occupancy.resident_blocks(tile, device.multiprocessors(device_index))
        slots = occupancy.even_share(slots, resident // sum(each.groups for each in sides.values()))
    partials = {which: steps.scratch(slots * each.groups * width) for which, each in sides.items() if backward}
    table, table_arguments = angle_source("table", geometries[_COS : _SIN + 1])
    assert isinstance(table, Table)
    pairs, position_dtype = geometries[_COS][1][-1], positions and positions[0]
    kernel = QkNormRopeKernel(
        steps.architecture,
        tuple(sides.values()),
        tile,
        pairs,
        interleaved,
        offset != 0,
        position_dtype,
        table,
        backward,
        few,
    )
    places: list[int | None] = []
    for which in sides:
        places += [*(place + which for place in (*head_places, _WEIGHT)), partials.get(which)]
    strides = [s for which in sides for place in head_places for s in head_strides(geometries[place + which])[:3]]
    counts = length, batch * length, slots
    arguments = [*strides, *position_strides(positions, length), *table_arguments, *counts, eps, offset]
    steps.add(kernel, [*places, _POSITIONS, _COS, _SIN], arguments)
    for which, source in partials.items():
        target = _GRAD_WEIGHT + which
        pool.add_column_sums(steps, source, (1, slots * sides[which].groups, width), target, geometries[target][0])
    return steps


def launch(
    heads: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    grads: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    angles: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    interleaved: bool,
    scalars: tuple[float, float],
) -> device.Launch | None:
    """With `grads` it is the backward, whose `outputs` end with the weights' gradients. Pairs are of q and k."""
    unwritten = [grad for x, grad in zip(heads, outputs[2:], strict=False) if x.numel() == 0]
    for grad in unwritten:
        grad.zero_()
    if not any(x.numel() for x in heads):
        return None
    given: list[Any] = [*heads, *weights, *outputs, *(grads or (None,) * 4), *angles[:2]]
    tensors: list[Any] = [*(None if tensor is None else with_dense_rows(tensor) for tensor in given), angles[2]]
    made = _plan(describe(tensors), interleaved, *scalars, heads[0].get_device()).run(tensors)
    for output, written in zip(outputs, tensors[_OUTPUT:], strict=False):
        if written is not output:
            output.copy_(written)
    return None if unwritten else made
