from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.decoder import Decoder, check_scales
from torch_blockops.ops.formats import NVFP4
from torch_blockops.ops.quantizers import define_quantizers
from torch_blockops.ops.registry import Call, Derivative, define
from torch_blockops.ops.rowwise import Encoder, KernelStage, Producer, RowwiseCall
from torch_blockops.ops.scale_splits import Decoding
from torch_blockops.reference import nvfp4 as reference
from torch_blockops.reference.scale_layouts import stored_shape


def check_global_scale(op: str, name: str, global_scale: Tensor, lead_name: str, lead: Tensor) -> None:
    checks.dtype(op, name, global_scale.dtype, (torch.float32,))
    if global_scale.numel() != 1:
        raise checks.bad_shape(op, name, global_scale, "one element")
    checks.same_device(op, name, global_scale, lead_name, lead)


def _check_shared_arguments(op: str, rows: Producer, global_scale: Tensor, scale_layout: str) -> None:
    check_global_scale(op, "global_scale", global_scale, rows.lead_name, rows.lead)
    checks.option(op, "scale_layout", scale_layout, NVFP4.scale_layouts)


class Nvfp4(Encoder):
    format = NVFP4
    tensor_arguments = ("Tensor global_scale",)
    keyword_arguments = ('str scale_layout="row"', 'str scale_rule="max"')

    def __init__(
        self, op: str, rows: Producer, global_scale: Tensor, *, scale_layout: str = "row", scale_rule: str = "max"
    ) -> None:
        checks.whole_blocks(op, rows.lead_name, rows.lead, NVFP4.block)
        _check_shared_arguments(op, rows, global_scale, scale_layout)
        checks.option(op, "scale_rule", scale_rule, ("max", "mse"))
        self.global_scale, self.scale_layout, self.scale_rule = global_scale, scale_layout, scale_rule

    def allocate(self, rows: Producer) -> tuple[Tensor, ...]:
        return (
            rows.lead.new_empty((*rows.shape[:-1], rows.shape[-1] // 2), dtype=torch.uint8),
            rows.lead.new_empty(stored_shape(rows.shape, NVFP4.block, self.scale_layout), dtype=torch.float8_e4m3fn),
        )

    def reference(self, rows: Tensor) -> tuple[Tensor, ...]:
        return reference.quantize(rows, self.global_scale, self.scale_layout, self.scale_rule)

    def kernel(self, *outputs: Tensor) -> KernelStage:
        return ("nvfp4", self.scale_layout, self.scale_rule), (*outputs, self.global_scale), ()


class _Decoded(Decoder):
    def __init__(
        self,
        op: str,
        data: Tensor,
        scales: Tensor,
        global_scale: Tensor,
        *,
        scale_layout: str = "row",
        dtype: torch.dtype | None = None,
        inverse_global_scale: bool = False,
    ) -> None:
        super().__init__(op, data, NVFP4, dtype)
        _check_shared_arguments(op, self, global_scale, scale_layout)
        needed = stored_shape(self.shape, NVFP4.block, scale_layout)
        check_scales(op, scales, torch.float8_e4m3fn, needed, data, scale_layout=scale_layout)
        self.scales, self.global_scale, self.scale_layout = scales, global_scale, scale_layout
        self.inverse = inverse_global_scale

    def reference(self) -> tuple[Tensor, ...]:
        g = reference.multiplier(self.global_scale, self.inverse)
        return (reference.dequantize(self.lead, self.scales, g, self.scale_layout, self.dtype),)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("decode_nvfp4", self.scale_layout, self.inverse), (self.lead, self.scales, self.global_scale), ()


class _GlobalScale(Call):
    def __init__(self, op: str, x: Tensor) -> None:
        checks.floating(op, "x", x)
        self.x, self.device, self.dtype = x, x.device, x.dtype

    def allocate(self) -> Tensor:
        return self.x.new_empty((), dtype=torch.float32)

    def reference(self) -> Tensor:
        return reference.global_scale(self.x)

    def launch(self, outputs: Tensor) -> Any:
        return gpu.kernels.quantize.global_scale.launch(self.x, outputs)


define_quantizers(Nvfp4)
define("nvfp4_global_scale(Tensor x) -> Tensor", _GlobalScale, derivative=Derivative.ZERO)
define(
    'dequantize_nvfp4(Tensor data, Tensor scales, Tensor global_scale, *, str scale_layout="row", '
    "ScalarType? dtype=None, bool inverse_global_scale=False) -> Tensor",
    lambda *args, **kwargs: RowwiseCall(_Decoded(*args, **kwargs)),
    derivative=Derivative.ZERO,
    parallelism=Decoding(NVFP4),
)
