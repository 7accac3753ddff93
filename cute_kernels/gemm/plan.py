import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.gemm import tuning
from cute_kernels.gemm.kernel import ProductKernel
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.reorder import ReorderKernel
from cute_kernels.gemm.tile import STEP
from cute_kernels.gemm.weights import Nvfp4, Plain, WeightFormat
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

# Each is a weight's data, scales, global scale and bias, with None for those that it lacks.
Matrices = Sequence[Sequence[Any]]
_X = 0


def _format(matrices: Matrices, inverse: bool = False) -> WeightFormat:
    return Nvfp4(inverse) if matrices[0][0].dtype is torch.uint8 else Plain()


def _suits_tma(weights: WeightFormat, width: int, device_index: int) -> bool:
    is_aligned = all(plane.row_bytes(width) % VECTOR_BYTES == 0 for plane in weights.planes)
    return device.architecture(device_index).is_hopper and width % STEP == 0 and is_aligned


def _dtype(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def takes(x: Tensor, matrices: Matrices) -> bool:
    weights, (*leading, width) = _format(matrices), x.shape
    return (
        x.itemsize == 2
        and 2 * width % VECTOR_BYTES == 0
        and len({_dtype(bias) for *_, bias in matrices}) == 1
        and math.prod(leading) <= tuning.most_rows(weights, _suits_tma(weights, width, x.get_device()))
    )


def takes_norm(x: Tensor, matrices: Matrices) -> bool:
    weights, (*leading, width) = _format(matrices), x.shape
    rows = tuning.tile_rows(weights, _suits_tma(weights, width, x.get_device()), math.prod(leading))
    return rows <= tuning.MOST_NORM_ROWS and rows * width <= tuning.MOST_NORM_VALUES


@functools.lru_cache(maxsize=1024)
def _plan(
    problem: Problem,
    rows: int,
    outputs: tuple[int, ...],
    scalars: tuple[float, float],
    spreads: bool,
    count: int,
    device_index: int,
) -> Steps:
    """`count` tensors come, of which the first is x."""
    steps, x, tma = Steps([True] * count, device_index), _X, _suits_tma(problem.weights, problem.width, device_index)
    tile, pacing = tuning.choose(problem, rows, outputs, tma, device.multiprocessors(device_index), spreads)
    if tile.wgmma:
        x = steps.scratch(rows * problem.width // 2)
        steps.add(ReorderKernel(steps.architecture, problem.weights), (_X, x), [rows * problem.width // STEP])
    kernel = ProductKernel(steps.architecture, problem, tile)
    steps.add(kernel, (x, *range(_X + 1, count)), [rows, *outputs, *pacing, *scalars])
    return steps


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous, and as aligned as its rows' length allows, so that the layout cannot change the order of the sums."""
    aligned = tensor.data_ptr() % math.gcd(tensor.shape[-1] * tensor.itemsize, VECTOR_BYTES) == 0
    return tensor.contiguous() if aligned else tensor.clone(memory_format=torch.contiguous_format)


def launch(
    x: Tensor,
    matrices: Matrices,
    y: Tensor,
    inverse: bool,
    norm: tuple[Tensor, float, float] | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    spreads: bool = False,
) -> device.Launch | None:
    """`norm` is a weight, eps and the weight's offset. A launch among other large ones gains if it `spreads`."""
    if y.numel() == 0:
        return None
    (*leading, width), (norm_weight, *scalars) = x.shape, norm or (None, 0.0, 0.0)
    outputs = tuple(len(data) for data, *_ in matrices)
    problem = Problem(
        _format(matrices, inverse),
        x.dtype,
        width,
        len(matrices),
        1 if any(each % 4 for each in outputs) else 4,
        _dtype(matrices[0][-1]),
        _dtype(norm_weight),
        activation,
        residual is not None,
    )
    tensors = [_dense(x), y, *(_dense(each) for each in (norm_weight, residual) if each is not None)]
    for *planes, global_scale, bias in matrices:
        tensors += [_dense(plane) for plane in planes if plane is not None]
        tensors += [each.contiguous() for each in (global_scale, bias) if each is not None]
    steps = _plan(problem, math.prod(leading), outputs, tuple(scalars), spreads, len(tensors), x.get_device())
    return steps.run(tensors)
