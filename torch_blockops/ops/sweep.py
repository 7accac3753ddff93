from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.parallelism import Rows
from torch_blockops.ops.registry import Call, Derivative, define
from torch_blockops.reference import sweep as reference


class _SweepFP4(Call):
    def __init__(self, op: str, weight: Tensor, factor: Tensor, *, format: str = "nvfp4") -> None:
        checks.option(op, "format", format, tuple(reference.FORMATS))
        checks.floating(op, "weight", weight)
        checks.whole_blocks(op, "weight", weight, reference.FORMATS[format].block)
        checks.dtype(op, "factor", factor.dtype, (torch.float32,))
        if not checks.has_one_of(factor, [shape := (weight.shape[-1],) * 2]):
            raise checks.bad_shape(op, "factor", factor, f"{list(shape)}, a row and a column for each column of weight")
        checks.same_device(op, "factor", factor, "weight", weight)
        self.weight, self.factor, self.format = weight, factor, format
        self.device, self.dtype = weight.device, weight.dtype

    def allocate(self) -> tuple[Tensor, Tensor]:
        (*rows, width), kind = self.weight.shape, reference.FORMATS[self.format]
        data = self.weight.new_empty(*rows, width // 2, dtype=torch.uint8)
        return data, self.weight.new_empty(*rows, width // kind.block, dtype=kind.scale_dtype)

    def reference(self) -> tuple[Tensor, Tensor]:
        outputs = self.allocate()
        if self.weight.numel():
            with torch.autocast(self.device.type, enabled=False):
                swept = reference.sweep_fp4(self.weight.reshape(-1, len(self.factor)), self.factor, self.format)
            for output, values in zip(outputs, swept, strict=True):
                output.view(torch.uint8).view(values.shape).copy_(values)
        return outputs

    def launch(self, outputs: tuple[Tensor, Tensor]) -> Any:
        return gpu.kernels.sweep.launch(self.weight, self.factor, *outputs, self.format)


define(
    'sweep_fp4(Tensor weight, Tensor factor, *, str format="nvfp4") -> (Tensor, Tensor)',
    _SweepFP4,
    derivative=Derivative.ZERO,
    parallelism=Rows("weight"),
)
