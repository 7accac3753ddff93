"""What the layers with a 4-bit weight share: their product with FP8 activations."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_blockops import _compat, gpu
from torch_blockops.functional.fp8 import quantize_fp8
from torch_blockops.functional.mx import dequantize_mxfp4
from torch_blockops.functional.nvfp4 import dequantize_nvfp4
from torch_blockops.functional.w4a8 import w4a8_linear
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import checks
from torch_blockops.ops.w4a8_linear import bias_gradient

FP8_INPUT_DTYPES: tuple[torch.dtype, ...] = torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Fp8Rows:
    """Stands for an input of `dtype` that is already quantized. It is no tensor, so that any other use of it raises."""

    data: Tensor
    scales: Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def size(self, *dim: int) -> Any:
        return self.data.size(*dim)


@functools.cache
def least_fp8_rows(device: torch.device, width: int) -> int | None:
    """From how many rows FP8 activations are faster, if they ever are."""
    if device.type != "cuda" or not gpu.runs_kernels(device.index):
        return None
    gemm = gpu.kernels.gemm
    x = torch.empty(0, width, dtype=torch.float8_e4m3fn, device=device)
    # Both formats take the same widths.
    data, scales = x.new_empty(0, width // 2, dtype=torch.uint8), x.new_empty(0, width // 32, dtype=torch.uint8)
    return gemm.LEAST_FP8_ROWS if gemm.takes(x, [(data, scales, None, None)]) else None


@_compat.constant_when_compiled
def _least_rows(device: torch.device, width: int) -> Any:
    return least_fp8_rows(device, width)


def product_dtype(x: Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(device) and x.dtype in (torch.bfloat16, torch.float16, torch.float32)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def suits_fp8(x: Tensor, width: int) -> bool:
    """`width` is the last dimension of x, as a plain number."""
    least = _least_rows(x.device, width)
    if least is None or product_dtype(x) not in FP8_INPUT_DTYPES:
        return False
    are_few = math.prod(x.shape[:-1]) < least
    if not torch.compiler.is_compiling():
        return not are_few
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    # A dynamic number of rows counts as many, as in `FP8Linear`.
    return not statically_known_true(are_few)


def _product(rows: Fp8Rows, bias: Tensor | None, data: Tensor, scales: Tensor, inverse: Tensor | None = None) -> Tensor:
    is_nvfp4 = inverse is not None
    return w4a8_linear(
        rows.data, rows.scales, data, scales, inverse, bias, inverse_global_scale=is_nvfp4, dtype=rows.dtype
    )


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, x_data: Tensor, x_scales: Tensor, bias: Tensor | None, *weight: Tensor) -> Tensor:
        ctx.save_for_backward(*weight)
        return _product(Fp8Rows(x_data, x_scales, x.dtype), bias, *weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, scales, *inverse = weight = ctx.saved_tensors
        if inverse:
            decoded = dequantize_nvfp4(data, scales, inverse[0], dtype=grad.dtype, inverse_global_scale=True)
        else:
            decoded = dequantize_mxfp4(data, scales.view(torch.float8_e8m0fnu), dtype=grad.dtype)
        grad_bias = bias_gradient(grad) if ctx.needs_input_grad[3] else None
        return grad @ decoded, None, None, grad_bias, *[None] * len(weight)


class FP4Linear(QuantizedLinear):
    # Until then, a patched model spends no time on looking for such layers.
    any_has_fp8_activations: ClassVar[bool] = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activations" and value is not None:
            checks.option(type(self).__name__, name, value, ("fp8",))
            FP4Linear.any_has_fp8_activations = True
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        FP4Linear.any_has_fp8_activations |= self.activations is not None

    def _takes_fp8(self, x: Any) -> bool:
        return self.activations == "fp8" and (isinstance(x, Fp8Rows) or suits_fp8(x, self.in_features))

    def _fp8_product(self, x: Tensor | Fp8Rows, *weight: Tensor) -> Tensor:
        if isinstance(x, Fp8Rows):
            return _product(x, self.bias, *weight)
        if (dtype := product_dtype(x)) is not x.dtype:
            x = x.to(dtype)
        data, scales = quantize_fp8(x, block="row")
        if x.requires_grad and torch.is_grad_enabled():
            return _StraightThrough.apply(x, data, scales, self.bias, *weight)
        return _product(Fp8Rows(data, scales, dtype), self.bias, *weight)
