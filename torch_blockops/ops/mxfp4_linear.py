"""The product of floats and an MXFP4 weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.ops import casts, checks
from torch_blockops.ops.packed_linear import PackedLinear, TokensOutputsOrInputs, check_packed_weight
from torch_blockops.ops.registry import define
from torch_blockops.reference import mx as reference

_E8M0 = torch.float8_e8m0fnu
# Checkpoints hold the scales as bytes.
MXFP4_SCALE_DTYPES = _E8M0, torch.uint8


def check_mxfp4_weight(op: str, names: Sequence[str], data: Tensor, scales: Tensor, x: Tensor) -> None:
    check_packed_weight(op, names, data, scales, x, reference.BLOCK, *MXFP4_SCALE_DTYPES)


def _decode(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.ops.blockops.dequantize_mxfp4(data, scales.view(_E8M0), dtype=dtype)


class _Mxfp4Linear(PackedLinear):
    def __init__(self, op: str, x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        checks.floating(op, "x", x)
        check_mxfp4_weight(op, ("data", "scales"), data, scales, x)
        super().__init__(op, x, (data, scales), bias, _decode)

    def reference(self) -> Tensor:
        data, scales = self.weight
        return reference.linear(self.x, data, scales.view(_E8M0), self.bias)


define(
    "mxfp4_linear(Tensor x, Tensor data, Tensor scales, Tensor? bias=None) -> Tensor",
    _Mxfp4Linear,
    parallelism=TokensOutputsOrInputs(),
    autocast=casts.as_product(0),
)
