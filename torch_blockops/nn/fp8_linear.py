import math
from typing import Any

import torch
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.functional.fp8 import dequantize_fp8, fp8_linear, fp8_weight_linear, quantize_fp8
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops.fp8_linear import has_blockwise_gemm
from torch_blockops.reference.blocks import ceil_div
from torch_blockops.reference.fp8 import BLOCK

# The product kernel takes this many. With more, cuBLAS's FP8 product is faster than decoding the weight.
FEW_ROWS = 32
UNROUNDED_ON = ("cuda",)


@_compat.constant_when_compiled
def _multiplies_fp8(device: torch.device) -> bool:
    return has_blockwise_gemm(device.index)


def _has_few_rows(x: Tensor) -> bool:
    are_few = math.prod(x.shape[:-1]) <= FEW_ROWS
    if not torch.compiler.is_compiling():
        return are_few
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    # A dynamic number of rows counts as many. A guard on it would recompile, and break `mark_dynamic` and `export`.
    return statically_known_true(are_few)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, data: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(weight, weight_scales)
        return fp8_linear(data, scales, weight, weight_scales, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad @ dequantize_fp8(*ctx.saved_tensors, block="128x128", dtype=grad.dtype), *[None] * 5


class FP8Linear(QuantizedLinear):
    """A linear layer in E4M3, with blocks of 128x128 for its weight and of 1x128 for its input.

    On a GPU the input is left unrounded where FP8 would not be faster, so the result depends on the batch. With
    `activations = "fp8"` it is always rounded.

    The buffers `weight` and `weight_scale_inv` are the pair that `quantize_fp8` returns, under the names that blockwise
    FP8 checkpoints give them. They do not learn, and keep their dtypes when the module is cast. The input's gradient
    is that of a plain product with the decoded weight. A new layer is all zeros, and `dtype` is its bias's.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    _weight_buffers = "weight", "weight_scale_inv"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        blocks = ceil_div(out_features, BLOCK), ceil_div(in_features, BLOCK)
        self.register_buffer("weight", torch.zeros(out_features, in_features, dtype=torch.float8_e4m3fn, device=device))
        self.register_buffer("weight_scale_inv", torch.ones(blocks, dtype=torch.float32, device=device))

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> "FP8Linear":
        """Quantize a layer's weight, on its device, and copy its bias."""
        layer = cls._like(linear)
        layer.weight, layer.weight_scale_inv = quantize_fp8(linear.weight.detach(), block="128x128")
        return layer

    def forward(self, x: Tensor) -> Tensor:
        device = "cuda" if x.is_cuda else "cpu"
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        if not self._rounds_input(x, dtype):
            return fp8_weight_linear(x, self.weight, self.weight_scale_inv, self.bias)
        y, bias = self._product(x, dtype), self.bias
        return y if bias is None else y + bias.to(dtype)

    def _rounds_input(self, x: Tensor, dtype: torch.dtype) -> bool:
        if self.activations == "fp8" or x.device.type not in UNROUNDED_ON:
            return True
        return _multiplies_fp8(x.device) and (dtype is torch.float32 or not _has_few_rows(x))

    def _product(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._blockwise_product(x, self.weight_scale_inv, dtype)

    def _blockwise_product(self, x: Tensor, weight_scales: Tensor, dtype: torch.dtype) -> Tensor:
        operands = *quantize_fp8(x, scale_layout="column"), self.weight, weight_scales
        learns = x.requires_grad and torch.is_grad_enabled()
        return _StraightThrough.apply(x, *operands, dtype) if learns else fp8_linear(*operands, dtype=dtype)

    def _decoded_weight(self, dtype: torch.dtype) -> Tensor:
        return dequantize_fp8(self.weight, self.weight_scale_inv, block="128x128", dtype=dtype)
