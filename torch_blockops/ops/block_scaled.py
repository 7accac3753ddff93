import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.decoder import check_scales
from torch_blockops.ops.registry import Call, Derivative, define
from torch_blockops.reference import block_scaled as reference
from torch_blockops.reference.blocks import ceil_div


def _checked_lengths(op: str, count: int, block_size: int, encoding: str) -> tuple[int, int]:
    """Return the lengths of the data and the scales."""
    if block_size < 16 or block_size & (block_size - 1):
        raise checks.bad_value(op, "block_size", block_size, "a power of two, at least 16")
    checks.option(op, "encoding", encoding, ("e2m1", "int"))
    return count if encoding == "int" else ceil_div(count, 2), ceil_div(count, block_size)


class _Quantize(Call):
    def __init__(self, op: str, x: Tensor, block_size: int = 32, *, encoding: str = "e2m1") -> None:
        checks.floating(op, "x", x)
        self.lengths = _checked_lengths(op, x.numel(), block_size, encoding)
        self.x, self.options, self.device, self.dtype = x, (block_size, encoding), x.device, x.dtype

    def allocate(self) -> tuple[Tensor, Tensor]:
        data, scales = self.lengths
        return self.x.new_empty(data, dtype=torch.uint8), self.x.new_empty(scales, dtype=torch.float32)

    def reference(self) -> tuple[Tensor, Tensor]:
        return reference.quantize(self.x, *self.options)

    def launch(self, outputs: tuple[Tensor, Tensor]) -> Any:
        return gpu.kernels.quantize.block_scaled.quantize(self.x, *outputs, *self.options)


class _Dequantize(Call):
    def __init__(
        self,
        op: str,
        data: Tensor,
        scales: Tensor,
        shape: Sequence[int],
        block_size: int = 32,
        *,
        encoding: str = "e2m1",
        dtype: torch.dtype | None = None,
    ) -> None:
        if any(size < 0 for size in shape):
            raise checks.bad_value(op, "shape", list(shape), "without negative sizes")
        data_length, scale_count = _checked_lengths(op, math.prod(shape), block_size, encoding)
        checks.dtype(op, "data", data.dtype, (torch.uint8,))
        if data.shape != (data_length,):
            raise checks.bad_shape(op, "data", data, f"[{data_length}] for shape {list(shape)}, encoding {encoding!r}")
        check_scales(op, scales, torch.float32, (scale_count,), data, block_size=block_size)
        self.data, self.scales, self.shape, self.options = data, scales, shape, (block_size, encoding)
        self.device, self.dtype = data.device, checks.dtype_argument(op, dtype, checks.FLOAT_DTYPES)

    def allocate(self) -> Tensor:
        return self.data.new_empty(self.shape, dtype=self.dtype)

    def reference(self) -> Tensor:
        return reference.dequantize(self.data, self.scales, self.shape, *self.options, self.dtype)

    def launch(self, outputs: Tensor) -> Any:
        return gpu.kernels.quantize.block_scaled.dequantize(self.data, self.scales, outputs, *self.options)


_OPTIONS = 'int block_size=32, *, str encoding="e2m1"'
define(f"quantize_block_scaled(Tensor x, {_OPTIONS}) -> (Tensor, Tensor)", _Quantize, derivative=Derivative.ZERO)
define(
    f"dequantize_block_scaled(Tensor data, Tensor scales, SymInt[] shape, {_OPTIONS}, ScalarType? dtype=None) "
    "-> Tensor",
    _Dequantize,
    derivative=Derivative.ZERO,
)
