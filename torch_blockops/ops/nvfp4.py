from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops import backend
from torch_blockops.ops import checks
from torch_blockops.ops.pipeline import Encoder, KernelStage, Pipeline, Producer
from torch_blockops.ops.registry import Call, define
from torch_blockops.reference import nvfp4 as reference
from torch_blockops.reference.scale_layouts import stored_shape

_BLOCK = reference.BLOCK


def _check_shared_arguments(op: str, rows: Producer, global_scale: Tensor, scale_layout: str) -> None:
    checks.dtype(op, "global_scale", global_scale.dtype, (torch.float32,))
    if global_scale.numel() != 1:
        raise checks.bad_shape(op, "global_scale", global_scale, "one element")
    checks.same_device(op, "global_scale", global_scale, rows.lead_name, rows.lead)
    checks.option(op, "scale_layout", scale_layout, ("row", "swizzled"))


def _scales_shape(shape: Sequence[int], scale_layout: str) -> tuple[int, ...]:
    return stored_shape((*shape[:-1], shape[-1] // _BLOCK), scale_layout)


class Nvfp4(Encoder):
    name = "nvfp4"
    tensor_arguments = ("Tensor global_scale",)
    keyword_arguments = ('str scale_layout="row"', 'str scale_rule="max"')

    def __init__(
        self, op: str, rows: Producer, global_scale: Tensor, *, scale_layout: str = "row", scale_rule: str = "max"
    ) -> None:
        if not rows.shape or rows.shape[-1] % _BLOCK:
            raise checks.bad_shape(op, rows.lead_name, rows.lead, f"[..., K] with K a multiple of {_BLOCK}")
        _check_shared_arguments(op, rows, global_scale, scale_layout)
        checks.option(op, "scale_rule", scale_rule, ("max",))
        self.global_scale, self.scale_layout = global_scale, scale_layout

    def allocate(self, rows: Producer) -> tuple[Tensor, ...]:
        return (
            rows.lead.new_empty((*rows.shape[:-1], rows.shape[-1] // 2), dtype=torch.uint8),
            rows.lead.new_empty(_scales_shape(rows.shape, self.scale_layout), dtype=torch.float8_e4m3fn),
        )

    def reference(self, rows: Tensor) -> tuple[Tensor, ...]:
        return reference.quantize(rows, self.global_scale, self.scale_layout)

    def kernel(self, *outputs: Tensor) -> KernelStage:
        return ("nvfp4", self.scale_layout), (*outputs, self.global_scale), ()


class _Decoded(Producer):
    lead_name = "data"

    def __init__(
        self,
        op: str,
        data: Tensor,
        scales: Tensor,
        global_scale: Tensor,
        *,
        scale_layout: str = "row",
        dtype: torch.dtype | None = None,
    ) -> None:
        checks.dtype(op, "data", data.dtype, (torch.uint8,))
        if data.ndim == 0 or data.shape[-1] % (_BLOCK // 2):
            raise checks.bad_shape(op, "data", data, f"[..., K/2] with K/2 a multiple of {_BLOCK // 2}")
        self.lead, self.shape, self.dtype = data, (*data.shape[:-1], 2 * data.shape[-1]), dtype or torch.bfloat16
        checks.dtype(op, "the result", self.dtype, checks.FLOAT_DTYPES)
        _check_shared_arguments(op, self, global_scale, scale_layout)
        checks.dtype(op, "scales", scales.dtype, (torch.float8_e4m3fn,))
        needed = _scales_shape(self.shape, scale_layout)
        if scales.shape != needed:
            raise checks.bad_shape(
                op, "scales", scales, f"{list(needed)} for data {list(data.shape)} and scale_layout {scale_layout!r}"
            )
        checks.same_device(op, "scales", scales, "data", data)
        self.scales, self.global_scale, self.scale_layout = scales, global_scale, scale_layout

    def allocate_rows(self) -> Tensor:
        return self.lead.new_empty(self.shape, dtype=self.dtype)

    def reference(self) -> tuple[Tensor, ...]:
        return (reference.dequantize(self.lead, self.scales, self.global_scale, self.scale_layout, self.dtype),)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("decode_nvfp4", self.scale_layout), (self.lead, self.scales, self.global_scale), ()


class _GlobalScale(Call):
    def __init__(self, op: str, x: Tensor) -> None:
        checks.floating(op, "x", x)
        self.x, self.device, self.dtype = x, x.device, x.dtype

    def allocate(self) -> Tensor:
        return self.x.new_empty((), dtype=torch.float32)

    def reference(self) -> Tensor:
        return reference.global_scale(self.x)

    def launch(self, outputs: Tensor) -> Any:
        return backend.kernels.global_scale.launch(self.x, outputs)


define("nvfp4_global_scale(Tensor x) -> Tensor", _GlobalScale, differentiable=False)
define(
    'dequantize_nvfp4(Tensor data, Tensor scales, Tensor global_scale, *, str scale_layout="row", '
    "ScalarType? dtype=None) -> Tensor",
    lambda *args, **kwargs: Pipeline(_Decoded(*args, **kwargs)),
    differentiable=False,
)
