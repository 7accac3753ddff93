"""The product of floats and an NVFP4 weight."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.ops import casts, checks
from torch_blockops.ops.nvfp4 import check_global_scale
from torch_blockops.ops.packed_linear import PackedLinear, TokensOutputsOrInputs, check_packed_weight
from torch_blockops.ops.registry import define
from torch_blockops.reference import nvfp4 as reference


def check_nvfp4_weight(
    op: str, names: Sequence[str], data: Tensor, scales: Tensor, global_scale: Tensor, x: Tensor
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


define(
    "nvfp4_linear(Tensor x, Tensor data, Tensor scales, Tensor global_scale, Tensor? bias=None, *, "
    "bool inverse_global_scale=False) -> Tensor",
    _Nvfp4Linear,
    parallelism=TokensOutputsOrInputs(),
    autocast=casts.as_product(0),
)
