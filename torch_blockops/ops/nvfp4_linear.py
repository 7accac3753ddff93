"""The product of floats and an NVFP4 weight: a kernel of ours for few rows, and cuBLAS after a decode for many."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import casts, checks
from torch_blockops.ops.nvfp4 import check_global_scale
from torch_blockops.ops.parallelism import SUM, Arguments, Rows, Split
from torch_blockops.ops.registry import Backward, Call, Gradients, define
from torch_blockops.reference import nvfp4 as reference
from torch_blockops.reference.precision import gradient_dtype


def _gradients(
    inverse: bool, needs_grad: Sequence[bool], data: Tensor, scales: Tensor, g: Tensor, grad: Tensor
) -> Gradients:
    grad_x = grad_bias = None
    if needs_grad[0]:
        grad_x = grad @ torch.ops.blockops.dequantize_nvfp4(
            data, scales, g, dtype=grad.dtype, inverse_global_scale=inverse
        )
    if any(needs_grad[4:]):
        grad_bias = grad.unsqueeze(0).sum(tuple(range(grad.ndim)), dtype=gradient_dtype(grad))
    return grad_x, None, None, None, grad_bias


def check_nvfp4_weight(
    op: str, names: tuple[str, str, str], data: Tensor, scales: Tensor, global_scale: Tensor, x: Tensor
) -> None:
    data_name, scales_name, global_scale_name = names
    checks.whole_blocks(op, "x", x, reference.BLOCK)
    checks.dtype(op, data_name, data.dtype, (torch.uint8,))
    if data.ndim != 2 or 2 * data.shape[1] != x.shape[-1]:
        raise checks.bad_shape(op, data_name, data, f"[N, {x.shape[-1] // 2}], half the last dimension of x")
    outputs, blocks = data.shape[0], x.shape[-1] // reference.BLOCK
    checks.dtype(op, scales_name, scales.dtype, (torch.float8_e4m3fn,))
    if not checks.has_one_of(scales, [(outputs, blocks)]):
        raise checks.bad_shape(op, scales_name, scales, f"[{outputs}, {blocks}], in the 'row' layout")
    checks.same_device(op, data_name, data, "x", x)
    checks.same_device(op, scales_name, scales, "x", x)
    check_global_scale(op, global_scale_name, global_scale, "x", x)


def check_bias(op: str, name: str, bias: Tensor, weight_name: str, weight: Tensor, x: Tensor) -> None:
    checks.floating(op, name, bias)
    if not checks.has_one_of(bias, [(weight.shape[0],)]):
        raise checks.bad_shape(op, name, bias, f"[{weight.shape[0]}], the rows of {weight_name}")
    checks.same_device(op, name, bias, "x", x)


class _Nvfp4Linear(Call):
    def __init__(
        self,
        op: str,
        x: Tensor,
        data: Tensor,
        scales: Tensor,
        global_scale: Tensor,
        bias: Tensor | None = None,
        *,
        inverse_global_scale: bool = False,
    ) -> None:
        checks.floating(op, "x", x)
        check_nvfp4_weight(op, ("data", "scales", "global_scale"), data, scales, global_scale, x)
        if bias is not None:
            check_bias(op, "bias", bias, "data", data, x)
        self.x, self.weight, self.bias, self.inverse = x, (data, scales, global_scale), bias, inverse_global_scale
        self.device, self.dtype, self.shape = x.device, x.dtype, (*x.shape[:-1], data.shape[0])

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.shape)

    def reference(self) -> Tensor:
        data, scales, global_scale = self.weight
        return reference.linear(self.x, data, scales, reference.multiplier(global_scale, self.inverse), self.bias)

    def launch(self, outputs: Tensor) -> Any:
        return gpu.kernels.gemm.launch(self.x, [(*self.weight, self.bias)], outputs, self.inverse)

    def run_on_cuda(self) -> tuple[Any, Any]:
        rows, width = math.prod(self.shape[:-1]), self.x.shape[-1]
        if width == 0 or self.dtype is torch.float64:
            return self.reference(), None
        if not gpu.runs_kernels(self.device.index) or gpu.kernels.gemm.takes(self.x, [(*self.weight, self.bias)]):
            return super().run_on_cuda()
        weight = torch.ops.blockops.dequantize_nvfp4(*self.weight, dtype=self.dtype, inverse_global_scale=self.inverse)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        with torch.autocast("cuda", enabled=False):
            # This gives the leading dimensions back without making a view.
            return F.linear(self.x.reshape(rows, width), weight, bias).resize_(self.shape), None

    def backward(self, outputs: Tensor) -> Backward:
        return Backward(functools.partial(_gradients, self.inverse), self.weight)


class _TokensOutputsOrInputs(Rows):
    def splits(self, call: Arguments) -> Iterator[Split]:
        last = len(call.shape) - 1
        yield from super().splits(call)
        yield Split(call.along(0, "data", "scales", "bias"), (last,))
        if call["bias"] is None:
            yield Split({"x": last, "data": 1, "scales": 1}, (SUM,), ((call.shape[-1], reference.BLOCK),))


define(
    "nvfp4_linear(Tensor x, Tensor data, Tensor scales, Tensor global_scale, Tensor? bias=None, *, "
    "bool inverse_global_scale=False) -> Tensor",
    _Nvfp4Linear,
    parallelism=_TokensOutputsOrInputs("x"),
    autocast=casts.as_product(0),
)
