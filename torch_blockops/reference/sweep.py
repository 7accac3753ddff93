"""GPTQ's column sweep: round the columns in turn, and let those still to come make up for each one's error.

Rows are independent. A row's loss is `e @ H @ e`, where `e` is its error and `H` is the Hessian. `weight` is `[N, K]`.
`factor` is fp32 `[K, K]` and upper triangular, and `factor.T @ factor` is a multiple of the inverse of `H`, whose rows
and columns are in the order of the sweep.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_blockops.reference import blocks, e2m1, fp8, mx, nvfp4

# The scale bytes that are tried, counted from that of the rule "max" or "floor".
_NVFP4_STEPS = (0, -1, -2, 1, 2, 3, 4, 5, 6)
_MXFP4_STEPS = (0, -1, 1)


class _Format(NamedTuple):
    block: int
    scales_to_try: Callable[[Tensor], Tensor]
    scale_dtype: torch.dtype
    nan_byte: int


def sweep_fp4(weight: Tensor, factor: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Return the data and the scales' bytes. A block keeps the first of the scales that give the least loss."""
    block, scales_to_try, dtype, nan_byte = FORMATS[format]
    # The products' order of summing follows their operands' layout.
    factor = factor.t().contiguous().t()
    # Once a column is rounded, its place holds its error over the factor's diagonal.
    columns = weight.t().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    codes = torch.empty_like(columns, dtype=torch.uint8)
    scale_bytes = codes.new_empty(len(columns) // block, len(weight))
    for first in range(0, len(columns), block):
        here = slice(first, first + block)
        values = columns[here].addmm(factor[:first, here].t(), columns[:first], alpha=-1)
        tried = scales_to_try(largest := values.abs().amax(0))
        scales, pivots = tried.view(dtype).float(), factor[here, here].diagonal()[:, None]
        rounded, errors = _sweep_block(values[:, None] / scales, factor[here, here] / pivots)
        # Relative pivots and scales keep the squares in range.
        losses = torch.tensordot((pivots[0] / pivots[:, 0]).square(), errors.square(), 1) * (scales / scales[0]) ** 2
        best = losses.min(0, keepdim=True).indices
        in_block = best.expand(block, 1, -1)
        codes[here] = e2m1.encode(rounded.gather(1, in_block)[:, 0]) * largest.isfinite()
        columns[here] = errors.gather(1, in_block)[:, 0] * scales.gather(0, best) / pivots
        scale_bytes[first // block] = tried.gather(0, best)[0].where(largest.isfinite(), nan_byte)
    return e2m1.pack(codes.t()), scale_bytes.t()


def sweep_fp8(weight: Tensor, factor: Tensor, order: Tensor, scales: Tensor) -> Tensor:
    """Return the E4M3 data for `scales`, which are those of 128x128 blocks. The columns go in `order`."""
    columns = weight.t()[order].contiguous()
    by_row = scales.t().repeat_interleave(fp8.BLOCK, 1)[:, : len(weight)]
    data = torch.empty_like(columns, dtype=torch.uint8)
    for first in range(0, len(columns), fp8.BLOCK):
        here = slice(first, first + fp8.BLOCK)
        columns[here].addmm_(factor[:first, here].t(), columns[:first], alpha=-1)
        for index, scale in enumerate(by_row[order[here] // fp8.BLOCK], first):
            column = columns[index].addmv_(columns[first:index].t(), factor[first:index, index], alpha=-1)
            rounded = blocks.to_fp8(column / scale, torch.float8_e4m3fn)
            data[index] = rounded.view(torch.uint8)
            column.sub_(rounded.float() * scale).div_(factor[index, index])
    return data[order.argsort()].t().contiguous().view(torch.float8_e4m3fn)


def _sweep_block(values: Tensor, feedback: Tensor) -> tuple[Tensor, Tensor]:
    """`values` is `[block, scales tried, N]`, in units of those scales. Return it rounded, and the errors."""
    errors = values.flatten(1)
    rounded = torch.empty_like(errors)
    for index, column in enumerate(errors):
        column.addmv_(errors[:index].t(), feedback[:index, index], alpha=-1)
        rounded[index] = _nearest(column)
        column -= rounded[index]
    return rounded.view_as(values), errors.view_as(values)


def _nearest(values: Tensor) -> Tensor:
    """The value of `e2m1.encode`, in fewer steps: adding a large number drops all but one bit of the mantissa."""
    values = values.clamp(-e2m1.LARGEST, e2m1.LARGEST)
    large = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(1.5 * 2**22)
    return values.add_(large).sub_(large)


def _nvfp4_scales(largest: Tensor) -> Tensor:
    wanted = (largest / torch.full_like(largest, e2m1.LARGEST)).clamp(2.0**-6, 448.0)
    own = wanted.to(torch.float8_e4m3fn).view(torch.uint8).int()
    return torch.stack([own + step for step in _NVFP4_STEPS]).clamp(0x08, 0x7E).to(torch.uint8)


def _mxfp4_scales(largest: Tensor) -> Tensor:
    own = (largest.view(torch.int32) >> 23) - 2
    return torch.stack([own + step for step in _MXFP4_STEPS]).clamp(1, 252).to(torch.uint8)


FORMATS = {
    "nvfp4": _Format(nvfp4.BLOCK, _nvfp4_scales, torch.float8_e4m3fn, 0x7F),
    "mxfp4": _Format(mx.BLOCK, _mxfp4_scales, torch.float8_e8m0fnu, 0xFF),
}
