import functools
import math

import torch
from torch import Tensor

from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.gemm import tuning
from cute_kernels.gemm.kernel import ProductKernel
from cute_kernels.gemm.reorder import ReorderKernel
from cute_kernels.gemm.tile import STEP
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

_BLOCK = 16
_X, _TENSORS = 0, 6


def _suits_the_engine(width: int, device_index: int) -> bool:
    return device.architecture(device_index).is_hopper and width // _BLOCK % VECTOR_BYTES == 0


def takes(x: Tensor) -> bool:
    return x.itemsize == 2 and math.prod(x.shape[:-1]) <= tuning.most_rows(
        _suits_the_engine(x.shape[-1], x.get_device())
    )


@functools.lru_cache(maxsize=1024)
def _plan(
    rows: int,
    outputs: int,
    width: int,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    inverse: bool,
    device_index: int,
) -> Steps:
    steps, x = Steps([*[dtype] * (_TENSORS - 1), bias_dtype], device_index), _X
    tile = tuning.choose(
        rows, outputs, width, _suits_the_engine(width, device_index), device.multiprocessors(device_index)
    )
    if tile.by_warpgroups:
        x = steps.scratch(rows * width // 2)
        steps.add(ReorderKernel(steps.architecture), (_X, x), [rows * width // STEP])
    kernel = ProductKernel(steps.architecture, tile, dtype, bias_dtype, width, 1 if outputs % 4 else 4, inverse)
    steps.add(kernel, (x, *range(_X + 1, _TENSORS)), [rows, outputs])
    return steps


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous, and as aligned as its rows' length allows, so that the layout cannot change the order of the sums."""
    aligned = tensor.data_ptr() % math.gcd(tensor.shape[-1] * tensor.itemsize, VECTOR_BYTES) == 0
    return tensor.contiguous() if aligned else tensor.clone(memory_format=torch.contiguous_format)


def launch(
    x: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None, y: Tensor, inverse: bool
) -> device.Launch | None:
    if y.numel() == 0:
        return None
    *leading, width = x.shape
    steps = _plan(
        math.prod(leading), len(data), width, x.dtype, None if bias is None else bias.dtype, inverse, x.get_device()
    )
    return steps.run((*map(_dense, (x, data, scales)), global_scale, y, None if bias is None else bias.contiguous()))
