import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cute_kernels.core import occupancy
from cute_kernels.core.operands import RowOperands, describe, with_dense_rows
from cute_kernels.formats import fp8
from cute_kernels.quantize.fp8_tiles import ROLES, TileKernel
from cute_kernels.quantize.scale_transpose import ROW_MULTIPLE, ScaleTransposeKernel
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

_SCALES, _TRANSPOSED, _TRANSPOSED_SCALES = 2, 3, 4
# In the "row" layout each scale of a tile is a write of its own. From here on that costs more than a second launch.
MANY_VALUES = 2**25


@functools.lru_cache(maxsize=1024)
def _plan(geometries: tuple[Any, ...], encoder: fp8.Encode, square: bool, eps: float, device_index: int) -> Steps:
    steps, (dtype, shape, *_) = Steps(geometries, device_index), geometries[0]
    (*batch, height, width), places = shape, list(range(len(geometries)))
    # The source, target, rows and columns of each array of scales that is first written by columns.
    turned = []
    is_scattered = encoder.scale_layout == "row" and encoder.scale_format != "ue8m0" and not square
    is_large = math.prod(shape) >= MANY_VALUES and height % ROW_MULTIPLE == width % ROW_MULTIPLE == 0
    if is_scattered and is_large and geometries[_SCALES] and geometries[_TRANSPOSED]:
        encoder = replace(encoder, scale_layout="column")
        for place in (_SCALES, _TRANSPOSED_SCALES):
            *leading, columns = geometries[place][1]
            places[place] = steps.scratch(math.prod(leading) * columns)
            turned.append((places[place], place, math.prod(leading), columns))
    operands, arguments = RowOperands.plan(geometries, ROLES)
    access = geometries[_TRANSPOSED] and next(size for size in (16, 4, 1) if height % size == 0)
    few = math.prod(shape) < occupancy.FEW_VALUES
    ahead = occupancy.LOOK_AHEAD_BYTES // (fp8.BLOCK * width * dtype.itemsize) if access and not few else 0
    kernel = TileKernel(steps.architecture, encoder, square, operands, width, access, few, ahead, bool(turned))
    steps.add(kernel, places, [*arguments, math.prod(batch), height, eps])
    if turned:
        sources, targets, *sizes = zip(*turned, strict=True)
        steps.add(ScaleTransposeKernel(steps.architecture, len(turned)), sources + targets, sizes[0] + sizes[1])
    return steps


def launch(
    x: torch.Tensor, outputs: Sequence[torch.Tensor | None], encoder: tuple[Any, ...], square: bool
) -> device.Launch | None:
    """`outputs` are the data and scales of x and of its transpose, and `encoder` is the row kernel's stage."""
    if x.numel() == 0:
        return None
    tensors = [with_dense_rows(x), *outputs]
    (_, *options), _, (eps,) = encoder
    return _plan(describe(tensors), fp8.Encode(*options), square, eps, x.get_device()).run(tensors)
