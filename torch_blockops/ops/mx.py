import functools
from typing import Any

import torch
from torch import Tensor

from torch_blockops.ops import checks
from torch_blockops.ops.decoder import Decoder, check_scales
from torch_blockops.ops.formats import MXFP4, MXFP8, BlockFormat
from torch_blockops.ops.quantizers import define_quantizers
from torch_blockops.ops.registry import Derivative, define
from torch_blockops.ops.rowwise import Encoder, KernelStage, Producer, RowwiseCall
from torch_blockops.ops.scale_splits import Decoding
from torch_blockops.reference import mx as reference
from torch_blockops.reference.scale_layouts import stored_shape


class _Mx(Encoder):
    tensor_arguments = ()
    keyword_arguments = ('str scale_layout="row"', 'str scale_rule="floor"')

    def __init__(self, op: str, rows: Producer, *, scale_layout: str = "row", scale_rule: str = "floor") -> None:
        checks.whole_blocks(op, rows.lead_name, rows.lead, reference.BLOCK)
        checks.option(op, "scale_layout", scale_layout, self.format.scale_layouts)
        checks.option(op, "scale_rule", scale_rule, ("floor", "even", "rceil"))
        self.scale_layout, self.scale_rule = scale_layout, scale_rule
        (self.data_dtype,), self.packing = self.format.data_dtypes, self.format.packing

    def allocate(self, rows: Producer) -> tuple[Tensor, ...]:
        return (
            rows.lead.new_empty((*rows.shape[:-1], rows.shape[-1] // self.packing), dtype=self.data_dtype),
            rows.lead.new_empty(
                stored_shape(rows.shape, reference.BLOCK, self.scale_layout), dtype=torch.float8_e8m0fnu
            ),
        )

    def reference(self, rows: Tensor) -> tuple[Tensor, ...]:
        return reference.quantize(rows, self.data_dtype, self.scale_layout, self.scale_rule)

    def kernel(self, *outputs: Tensor) -> KernelStage:
        return ("mx", self.packing, self.scale_layout, self.scale_rule), outputs, ()


class Mxfp4(_Mx):
    format = MXFP4


class Mxfp8(_Mx):
    format = MXFP8


class _Decoded(Decoder):
    def __init__(
        self,
        format: BlockFormat,
        op: str,
        data: Tensor,
        scales: Tensor,
        *,
        scale_layout: str = "row",
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(op, data, format, dtype)
        checks.option(op, "scale_layout", scale_layout, format.scale_layouts)
        needed = stored_shape(self.shape, reference.BLOCK, scale_layout)
        check_scales(op, scales, torch.float8_e8m0fnu, needed, data, scale_layout=scale_layout)
        self.scales, self.scale_layout, self.packing = scales, scale_layout, format.packing

    def reference(self) -> tuple[Tensor, ...]:
        return (reference.dequantize(self.lead, self.scales, self.scale_layout, self.dtype),)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("decode_mx", self.scale_layout, self.packing), (self.lead, self.scales), ()


def _dequantize(*args: Any, **kwargs: Any) -> RowwiseCall:
    return RowwiseCall(_Decoded(*args, **kwargs))


for _encoder in (Mxfp4, Mxfp8):
    define_quantizers(_encoder)
    define(
        f'dequantize_{_encoder.format.name}(Tensor data, Tensor scales, *, str scale_layout="row", '
        "ScalarType? dtype=None) -> Tensor",
        functools.partial(_dequantize, _encoder.format),
        derivative=Derivative.ZERO,
        parallelism=Decoding(_encoder.format),
    )
