"""The product of E4M3 rows, each with one scale, and an NVFP4 or MXFP4 weight."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.nvfp4_linear import check_nvfp4_weight
from torch_blockops.ops.packed_linear import check_bias, check_packed_weight
from torch_blockops.ops.parallelism import Arguments, Rows, Split
from torch_blockops.ops.registry import Backward, Call, Gradients, define
from torch_blockops.reference import fp8, mx, nvfp4
from torch_blockops.reference import w4a8 as reference
from torch_blockops.reference.precision import gradient_dtype, rounded, widened

_BY_ROW = fp8.Options("row", "row", "fp32")


def bias_gradient(grad: Tensor) -> Tensor:
    return grad.unsqueeze(0).sum(tuple(range(grad.ndim)), dtype=gradient_dtype(grad))


def _gradients(needs_grad: Sequence[bool], grad: Tensor) -> Gradients:
    return *[None] * 5, bias_gradient(grad) if any(needs_grad[5:]) else None


class _W4a8Linear(Call):
    def __init__(
        self,
        op: str,
        x: Tensor,
        x_scales: Tensor,
        data: Tensor,
        scales: Tensor,
        global_scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        inverse_global_scale: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        checks.dtype(op, "x", x.dtype, (torch.float8_e4m3fn,))
        if global_scale is not None:
            check_nvfp4_weight(op, ("data", "scales", "global_scale"), data, scales, global_scale, x)
        elif scales.dtype is torch.float8_e4m3fn:
            raise TypeError(f"blockops.{op}: global_scale is None, but must be a tensor for NVFP4's E4M3 scales")
        elif inverse_global_scale:
            raise checks.bad_value(op, "inverse_global_scale", True, "False, since there is no global_scale")
        else:
            check_packed_weight(op, ("data", "scales"), data, scales, x, mx.BLOCK, torch.float8_e8m0fnu, torch.uint8)
        checks.dtype(op, "x_scales", x_scales.dtype, (torch.float32,))
        if not checks.has_one_of(x_scales, [needed := _BY_ROW.scales_shape(x.shape)]):
            raise checks.bad_shape(op, "x_scales", x_scales, f"{list(needed)}, as block='row' gives")
        checks.same_device(op, "x_scales", x_scales, "x", x)
        if bias is not None:
            check_bias(op, "bias", bias, "data", data, x)
        self.dtype = checks.dtype_argument(op, dtype, (torch.bfloat16, torch.float16, torch.float32))
        self.x, self.x_scales, self.device, self.shape = x, x_scales, x.device, (*x.shape[:-1], data.shape[0])
        self.data, self.scales, self.global_scale, self.bias = data, scales, global_scale, bias
        self.inverse = inverse_global_scale

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.shape, dtype=self.dtype)

    def _rounded_weight(self) -> tuple[Tensor, Tensor]:
        if self.global_scale is None:
            return reference.mxfp4_weight(self.data, self.scales)
        return reference.nvfp4_weight(self.data, self.scales, nvfp4.multiplier(self.global_scale, self.inverse))

    def reference(self) -> Tensor:
        weight, factors = self._rounded_weight()
        y = reference.scaled(widened(self.x) @ widened(weight).t(), factors, self.x_scales, self.bias)
        return rounded(y, self.dtype).contiguous()

    def _by_cublas(self) -> Tensor:
        """E4M3 values are exact in bf16."""
        weight, factors = self._rounded_weight()
        rows = self.x.reshape(math.prod(self.shape[:-1]), self.x.shape[-1])
        with torch.autocast("cuda", enabled=False):
            sums = torch.mm(rows.contiguous().bfloat16(), weight.bfloat16().t(), out_dtype=torch.float32)
        return self.allocate().copy_(reference.scaled(sums.view(self.shape), factors, self.x_scales, self.bias))

    def run_on_cuda(self) -> tuple[Any, Any]:
        if self.x.numel() == 0 or self.data.numel() == 0 or not gpu.runs_kernels(self.device.index):
            return self.reference(), None
        gemm, matrices = gpu.kernels.gemm, [(self.data, self.scales, self.global_scale, self.bias)]
        if self.dtype is torch.float32 or not gemm.takes(self.x, matrices):
            return self._by_cublas(), None
        y = self.allocate()
        return y, gemm.launch(self.x, matrices, y, self.inverse, x_scales=self.x_scales)

    def backward(self, outputs: Tensor) -> Backward:
        return Backward(_gradients, ())


class _TokensOrOutputs(Rows):
    """A cut of K would change an MXFP4 row's largest scale, and so its rounding."""

    def splits(self, call: Arguments) -> Iterator[Split]:
        yield from super().splits(call)
        yield Split(call.along(0, "data", "scales", "bias"), (len(call.shape) - 1,))


define(
    "w4a8_linear(Tensor x, Tensor x_scales, Tensor data, Tensor scales, Tensor? global_scale=None, Tensor? bias=None, "
    "*, bool inverse_global_scale=False, ScalarType? dtype=None) -> Tensor",
    _W4a8Linear,
    parallelism=_TokensOrOutputs("x", "x_scales"),
)
