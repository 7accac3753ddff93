import functools
import math
from typing import Any

import torch
from torch import Tensor

from cute_kernels.core.operands import alignment, describe
from cute_kernels.nvfp4_linear import tuning
from cute_kernels.nvfp4_linear.kernel import ProductKernel
from cute_kernels.runtime import cache, device


def takes(rows: int, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and rows <= tuning.MOST_ROWS


@functools.lru_cache(maxsize=1024)
def _plan(geometries: tuple[Any, ...], device_index: int) -> tuple[Any, int, int]:
    x, data, scales, _, _, bias = geometries
    (*leading, width), outputs, architecture = x[1], data[1][0], device.architecture(device_index)
    rows = math.prod(leading)
    tile = tuning.choose(rows, outputs, width, architecture, device.multiprocessors(device_index))
    # A row's end must be aligned too, even if no row follows it.
    alignments = tuple(math.gcd(alignment(each), each[1][-1] * each[0].itemsize) for each in (data, scales, x))
    kernel = ProductKernel(architecture, tile, x[0], bias and bias[0], width, alignments, 1 if outputs % 4 else 4)
    return cache.load(kernel), rows, outputs


def launch(
    x: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None, y: Tensor
) -> device.Launch | None:
    if y.numel() == 0:
        return None
    tensors = [None if each is None else each.contiguous() for each in (x, data, scales, global_scale, y, bias)]
    function, rows, outputs = _plan(describe(tensors), x.get_device())
    return device.run(function, tensors, rows, outputs)
