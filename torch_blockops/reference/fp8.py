"""Blockwise FP8. Each step is one fp32 operation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_blockops.reference import blocks
from torch_blockops.reference.blocks import ceil_div
from torch_blockops.reference.precision import rounded, widened

BLOCK = 128
_LARGEST_FACTOR = float.fromhex("0x1.FEp127")


class Options(NamedTuple):
    block: str
    scale_layout: str
    scale_format: str

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.int32 if self.scale_format == "ue8m0" else torch.float32

    @property
    def scales_by_row(self) -> bool:
        return self.block != "128x128" or self.scale_format == "ue8m0"

    def block_width(self, width: int) -> int:
        return max(width, 1) if self.block == "row" else BLOCK

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        columns = ceil_div(shape[-1], 4 * BLOCK if self.scale_format == "ue8m0" else BLOCK)
        if self.block == "row":
            columns = 1 if shape[-1] else 0
        if not self.scales_by_row:
            return *shape[:-2], ceil_div(shape[-2], BLOCK), columns
        return (*shape[:-1], columns) if self.scale_layout == "row" else (math.prod(shape[:-1]), columns)

    def new_scales(self, like: Tensor, shape: Sequence[int], zeroed: bool = False) -> Tensor:
        """Allocate the scales of a tensor of this shape, with their strides and their padding."""
        size = self.scales_shape(shape)
        new = like.new_zeros if zeroed else like.new_empty
        if self.scale_layout == "row":
            return new(size, dtype=self.scale_dtype)
        height = ceil_div(size[-2], 4) * 4 if self.scales_by_row else size[-2]
        buffer = new((*size[:-2], size[-1], height), dtype=self.scale_dtype)
        # In place, so that the result owns the padded storage and is no view.
        return buffer.as_strided_(size, (*buffer.stride()[:-2], 1, height))


ROWS, TILES = Options("1x128", "row", "fp32"), Options("128x128", "row", "fp32")


def _repeat_rows(by_block: Tensor, rows: int) -> Tensor:
    return by_block.repeat_interleave(BLOCK, -2)[..., :rows, :]


def quantize(x: Tensor, options: Options, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values = blocks.split(x, options.block_width(x.shape[-1]))
    largest = values.abs().amax(-1)
    if options.block == "128x128":
        largest = _repeat_rows(blocks.split(largest.mT, BLOCK).amax(-1).mT, x.shape[-2])
    broken, largest = ~largest.isfinite(), largest.clamp(min=eps)
    factors = torch.full_like(largest, torch.finfo(dtype).max) / largest
    factors = torch.where(largest == 0, 1.0, torch.where(factors.isinf(), _LARGEST_FACTOR, factors))
    if options.scale_format != "fp32":
        factors = (factors.view(torch.int32) & 0x7F800000).view(torch.float32)
    scaled = (values * factors.unsqueeze(-1)).masked_fill(broken.unsqueeze(-1), 0)
    scales = (torch.ones_like(factors) / factors).masked_fill(broken, torch.nan)
    if options.scale_format == "ue8m0":
        exponents = blocks.split(scales.view(torch.int32) >> 23, 4).to(torch.uint8)
        scales = exponents.view(torch.int32).squeeze(-1)
    elif options.block == "128x128":
        scales = scales[..., ::BLOCK, :]
    stored = options.new_scales(x, x.shape, zeroed=True)
    return blocks.to_fp8(blocks.join(scaled, x.shape[-1]), dtype), stored.copy_(scales.reshape(stored.shape))


def dequantize(data: Tensor, scales: Tensor, options: Options, dtype: torch.dtype) -> Tensor:
    values = blocks.split(data, options.block_width(data.shape[-1]))
    if options.scale_format == "ue8m0":
        exponents = torch.stack([scales >> shift & 0xFF for shift in (0, 8, 16, 24)], -1).flatten(-2)
        scales = exponents[..., : values.shape[-2]].to(torch.uint8).view(torch.float8_e8m0fnu).float()
    elif options.block == "128x128":
        scales = _repeat_rows(scales, data.shape[-2])
    return blocks.join(values * scales.reshape(*values.shape[:-1], 1), data.shape[-1]).to(dtype)


def linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, options: Options, dtype: torch.dtype
) -> Tensor:
    rows = dequantize(x, x_scales, ROWS, torch.float64)
    columns = dequantize(weight, weight_scales, options, torch.float64)
    return torch.nn.functional.linear(rows, columns).to(dtype)


def as_blockwise(weight: Tensor, scales: Tensor) -> tuple[Tensor, Options]:
    """Scales by channel or for the whole weight become ones of 1x128."""
    if scales.ndim == 2 and scales.shape == TILES.scales_shape(weight.shape):
        return scales, TILES
    return scales.expand(ROWS.scales_shape(weight.shape)).contiguous(), ROWS


def weight_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    scales, options = as_blockwise(weight, scales)
    y = widened(x) @ dequantize(weight, scales.double(), options, torch.float64).contiguous().t()
    return rounded(y if bias is None else y + bias, x.dtype)
