import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cute_kernels.core import occupancy
from cute_kernels.core.operands import RowOperands, contiguous, describe
from cute_kernels.core.stages import SpanProducer
from cute_kernels.formats import fp8
from cute_kernels.quantize.fp8_tiles import OUTPUT_ROLES, TileKernel
from cute_kernels.quantize.scale_transpose import ROW_MULTIPLE, ScaleTransposeKernel
from cute_kernels.rowwise.kernel import StageCall, plan_kernel, producer_named
from cute_kernels.rowwise.producers import gated, norm
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

# The outputs come after the producer's tensors.
_SCALES, _TRANSPOSED, _TRANSPOSED_SCALES = -3, -2, -1
# In the "row" layout each scale of a tile is a write of its own. From here on that costs more than a second launch.
MANY_VALUES = 2**25


def _add_norm(
    steps: Steps, producer: norm.RmsNorm, encoder: fp8.Encode, geometries: Sequence[Any], scalars: Sequence[float]
) -> tuple[list[int | None], tuple[Any, ...]]:
    """A tile holds no whole row. So the row kernel writes the plain pair first, and leaves each row's factor.

    Return the places and geometries for the tiles, which make the rows again and write only their transpose.
    """
    x, residual, weight, h, data, scales, *transposed = geometries
    leading = x[1][:-1]
    place, factors = steps.scratch(math.prod(leading)), contiguous(torch.float32, (*leading, 1))
    own = x, residual, weight, h, factors, data, scales
    kernel, arguments = plan_kernel(replace(producer, stores_factors=True), encoder, own, steps.architecture)
    steps.add(kernel, (0, 1, 2, 3, place, 4, 5), [*arguments, *scalars])
    return [3 if h else 0, 2, place, None, None, 6, 7], (h or x, weight, factors, None, None, *transposed)


@functools.lru_cache(maxsize=1024)
def _plan(
    producer_name: tuple[Any, ...],
    scalars: tuple[float, ...],
    geometries: tuple[Any, ...],
    encoder: fp8.Encode,
    square: bool,
    eps: float,
    device_index: int,
) -> Steps:
    steps, (dtype, shape, *_) = Steps(geometries, device_index), geometries[0]
    (*batch, height, width), producer = shape, producer_named(producer_name)
    places: list[int | None] = [*range(len(geometries))]
    if isinstance(producer, norm.RmsNorm):
        places, geometries = _add_norm(steps, producer, encoder, geometries, (*scalars, eps))
        producer, scalars = norm.Scaled(producer.has_offset), scalars[1:]
    assert isinstance(producer, SpanProducer)
    # The source, target, rows and columns of each array of scales that is first written by columns.
    turned = []
    is_scattered = encoder.scale_layout == "row" and encoder.scale_format != "ue8m0" and not square
    is_large = math.prod(shape) >= MANY_VALUES and height % ROW_MULTIPLE == width % ROW_MULTIPLE == 0
    if is_scattered and is_large and geometries[_SCALES] and geometries[_TRANSPOSED]:
        encoder = replace(encoder, scale_layout="column")
        for place in (_SCALES, _TRANSPOSED_SCALES):
            *leading, columns = geometries[place][1]
            target, places[place] = places[place], steps.scratch(math.prod(leading) * columns)
            turned.append((places[place], target, math.prod(leading), columns))
    operands, arguments = RowOperands.plan(geometries, producer.roles() + OUTPUT_ROLES)
    access = geometries[_TRANSPOSED] and next(size for size in (16, 4, 1) if height % size == 0)
    few = math.prod(shape) < occupancy.FEW_VALUES
    ahead = occupancy.LOOK_AHEAD_BYTES // (fp8.BLOCK * width * dtype.itemsize) if access and not few else 0
    choices = few, ahead, bool(turned), isinstance(producer, gated.Gated)
    kernel = TileKernel(steps.architecture, producer, dtype, encoder, square, operands, width, access, *choices)
    steps.add(kernel, places, [*arguments, *scalars, math.prod(batch), height, eps])
    if turned:
        sources, targets, *sizes = zip(*turned, strict=True)
        steps.add(ScaleTransposeKernel(steps.architecture, len(turned)), sources + targets, sizes[0] + sizes[1])
    return steps


def launch(producer: StageCall, encoder: StageCall, square: bool) -> device.Launch | None:
    """The stages are the row kernel's, but the encoder has two pairs of data and scales, the second for the transpose.

    A pair that is not wanted is None twice.
    """
    (name, inputs, scalars), ((_, *options), outputs, (eps,)) = producer, encoder
    tensors: list[Any] = [*inputs, *outputs]
    if tensors[0].numel() == 0:
        return None
    for place, (role, geometry) in enumerate(zip(producer_named(name).roles(), describe(inputs), strict=True)):
        if geometry and not role.accepts(geometry):
            tensors[place] = tensors[place].contiguous()
    steps = _plan(name, scalars, describe(tensors), fp8.Encode(*options), square, eps, tensors[0].get_device())
    return steps.run(tensors)
