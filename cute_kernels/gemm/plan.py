import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm import tuning
from cute_kernels.gemm.kernel import ProductKernel
from cute_kernels.gemm.many_rows import ManyRowsKernel
from cute_kernels.gemm.many_rows import tuning as many_rows_tuning
from cute_kernels.gemm.many_rows.stream_k import scratch_bytes
from cute_kernels.gemm.panel import WORD_BYTES
from cute_kernels.gemm.problem import Problem
from cute_kernels.gemm.reorder import ReorderKernel
from cute_kernels.gemm.tile import SLAB, STEP
from cute_kernels.gemm.weights import Fp4Format, Fp8, Mxfp4, Nvfp4, Plain, WeightFormat
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

# Each is a weight's data, scales, global scale and bias, with None for those that it lacks.
Matrices = Sequence[Sequence[Any]]
_X = 0


def format_of(matrix: Sequence[Any], inverse: bool = False) -> WeightFormat:
    data, scales, global_scale, _ = matrix
    if data.dtype is torch.uint8:
        return Mxfp4() if global_scale is None else Nvfp4(inverse)
    if data.dtype is not torch.float8_e4m3fn:
        return Plain()
    if scales.shape == tuple(ceil_div(size, STEP) for size in data.shape):
        return Fp8("block")
    return Fp8("channel" if scales.shape == (len(data), 1) else "tensor")


def suits_tma(width: int, device_index: int) -> bool:
    return device.architecture(device_index).is_hopper and width % SLAB == 0


def _dtype(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def takes(x: Tensor, matrices: Matrices) -> bool:
    weights, (*leading, width) = format_of(matrices[0]), x.shape
    tma = suits_tma(width, x.get_device())
    if len({(format_of(matrix), _dtype(matrix[-1])) for matrix in matrices}) > 1:
        return False
    if x.dtype is torch.float8_e4m3fn:
        return tma and isinstance(weights, Fp4Format)
    return x.itemsize == 2 and 2 * width % VECTOR_BYTES == 0 and math.prod(leading) <= tuning.most_rows(weights, tma)


def takes_norm(x: Tensor, matrices: Matrices) -> bool:
    weights, (*leading, width) = format_of(matrices[0]), x.shape
    rows = tuning.tile_rows(weights, suits_tma(width, x.get_device()), math.prod(leading))
    return x.itemsize == 2 and rows <= tuning.MOST_NORM_ROWS and rows * width <= tuning.MOST_NORM_VALUES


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
    steps, x, tma = Steps([True] * count, device_index), _X, suits_tma(problem.width, device_index)
    multiprocessors = device.multiprocessors(device_index)
    if not (tma and many_rows_tuning.takes(problem, rows, outputs)):
        tile, pacing = tuning.choose(problem, rows, outputs, tma, multiprocessors, spreads)
        steps.add(ProductKernel(steps.architecture, problem, tile), range(count), [rows, *outputs, *pacing, *scalars])
        return steps
    wide_tile, schedule, reorders = many_rows_tuning.choose(problem, rows, outputs, multiprocessors)
    if reorders:
        x = steps.scratch(rows * problem.width // 2)
        steps.add(ReorderKernel(steps.architecture), (_X, x), [2 * rows * problem.width // VECTOR_BYTES])
    scratch = steps.scratch(scratch_bytes(wide_tile, schedule.clusters) // 4 if schedule.shared_tiles else 1)
    wide_pacing = many_rows_tuning.pacing(reads_once=rows <= wide_tile.rows)
    program = ManyRowsKernel(steps.architecture, replace(problem, has_reordered_x=reorders), wide_tile)
    steps.add(program, (scratch, x, *range(_X + 1, count)), [rows, *outputs, *schedule, *scalars, *wide_pacing])
    return steps


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous, and as aligned as its rows' length allows, so that the layout cannot change the order of the sums."""
    aligned = tensor.data_ptr() % max(math.gcd(tensor.shape[-1] * tensor.itemsize, VECTOR_BYTES), WORD_BYTES) == 0
    return tensor.contiguous() if aligned else tensor.clone(memory_format=torch.contiguous_format)


def in_whole_words(plane: Tensor) -> Tensor:
    """Scales are copied in words, so the last must not reach past the memory that holds them."""
    if plane.nbytes % WORD_BYTES == 0:
        return plane
    return plane.new_empty(plane.numel() + WORD_BYTES)[: plane.numel()].view(plane.shape).copy_(plane)


def launch(
    x: Tensor,
    matrices: Matrices,
    y: Tensor,
    inverse: bool,
    norm: tuple[Tensor, float, float] | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    spreads: bool = False,
    x_scales: Tensor | None = None,
) -> device.Launch | None:
    """`norm` is a weight, eps and the weight's offset. A launch among other large ones gains if it `spreads`."""
    if y.numel() == 0:
        return None
    (*leading, width), (norm_weight, *scalars) = x.shape, norm or (None, 0.0, 0.0)
    outputs = tuple(len(data) for data, *_ in matrices)
    problem = Problem(
        format_of(matrices[0], inverse),
        y.dtype,
        width,
        len(matrices),
        1 if any(each % 4 for each in outputs) else 4,
        _dtype(matrices[0][-1]),
        _dtype(norm_weight),
        activation,
        residual is not None,
        x_scales is not None,
    )
    tensors = [_dense(x), y, *(_dense(each) for each in (norm_weight, residual) if each is not None)]
    tensors += [] if x_scales is None else [x_scales.contiguous()]
    planes = len(problem.weights.planes)
    for matrix in matrices:
        tensors += [_dense(matrix[0]), *(in_whole_words(_dense(each)) for each in matrix[1:planes])]
        tensors += [each.contiguous() for each in matrix[planes:] if each is not None]
    steps = _plan(problem, math.prod(leading), outputs, tuple(scalars), spreads, len(tensors), x.get_device())
    return steps.run(tensors)
