"""The product of floats and an NVFP4 weight: a kernel of ours for few rows, and cuBLAS after a decode for many."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import casts, checks
from torch_blockops.ops.nvfp4 import check_global_scale
from torch_blockops.ops.packed_linear import PackedLinear, TokensOutputsOrInputs, check_packed_weight
from torch_blockops.ops.registry import define
from torch_blockops.reference import nvfp4 as reference


def check_nvfp4_weight(
    op: str, names: tuple[str, str, str], data: Tensor, scales: Tensor, global_scale: Tensor, x: Tensor
) -> None:
    check_packed_weight(op, names[:2], data, scales, x, reference.BLOCK, torch.float8_e4m3fn)
    check_global_scale(op, names[2], global_scale, "x", x)


class _Nvfp4Linear(PackedLinear):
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
        decode = functools.partial(torch.ops.blockops.dequantize_nvfp4, inverse_global_scale=inverse_global_scale)
        super().__init__(op, x, (data, scales, global_scale), bias, decode)
        self.inverse = inverse_global_scale

    def reference(self) -> Tensor:
        data, scales, global_scale = self.weight
        return reference.linear(self.x, data, scales, reference.multiplier(global_scale, self.inverse), self.bias)

    def launch(self, outputs: Tensor) -> Any:
        return gpu.kernels.gemm.launch(self.x, [(*self.weight, self.bias)], outputs, self.inverse)

    def run_on_cuda(self) -> tuple[Any, Any]:
        if self.needs_reference:
            return self.reference(), None
        if not gpu.runs_kernels(self.device.index) or gpu.kernels.gemm.takes(self.x, [(*self.weight, self.bias)]):
            return super().run_on_cuda()
        return self.by_cublas(), None


define(
    "nvfp4_linear(Tensor x, Tensor data, Tensor scales, Tensor global_scale, Tensor? bias=None, *, "
    "bool inverse_global_scale=False) -> Tensor",
    _Nvfp4Linear,
    parallelism=TokensOutputsOrInputs(reference.BLOCK),
    autocast=casts.as_product(0),
)
