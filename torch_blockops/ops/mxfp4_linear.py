"""The product of floats and an MXFP4 weight, by cuBLAS after a decode."""

from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import casts, checks
from torch_blockops.ops.packed_linear import PackedLinear, TokensOutputsOrInputs, check_packed_weight
from torch_blockops.ops.registry import define
from torch_blockops.reference import mx as reference

_E8M0 = torch.float8_e8m0fnu


def _decode(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.ops.blockops.dequantize_mxfp4(data, scales.view(_E8M0), dtype=dtype)


class _Mxfp4Linear(PackedLinear):
    def __init__(self, op: str, x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        checks.floating(op, "x", x)
        # Checkpoints hold the scales as bytes.
        check_packed_weight(op, ("data", "scales"), data, scales, x, reference.BLOCK, _E8M0, torch.uint8)
        super().__init__(op, x, (data, scales), bias, _decode)

    def reference(self) -> Tensor:
        data, scales = self.weight
        return reference.linear(self.x, data, scales.view(_E8M0), self.bias)

    def run_on_cuda(self) -> tuple[Any, Any]:
        if self.needs_reference or not gpu.runs_kernels(self.device.index):
            return self.reference(), None
        return self.by_cublas(), None


define(
    "mxfp4_linear(Tensor x, Tensor data, Tensor scales, Tensor? bias=None) -> Tensor",
    _Mxfp4Linear,
    parallelism=TokensOutputsOrInputs(reference.BLOCK),
    autocast=casts.as_product(0),
)
