import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.decoder import Decoder, check_scales
from torch_blockops.ops.formats import FP8
from torch_blockops.ops.quantizers import FUSED_PRODUCERS, define_quantizers
from torch_blockops.ops.registry import Call, Derivative, define
from torch_blockops.ops.rowwise import Encoder, KernelStage, Producer, RowwiseCall, Unchanged
from torch_blockops.ops.scale_splits import Decoding, Quantizing
from torch_blockops.reference import fp8 as reference
from torch_blockops.reference.fp8 import Options

_FP32_MAX = torch.finfo(torch.float32).max
_BLOCKS, _TILED_BLOCKS, _FUSED_BLOCKS = ("1x128", "128x128", "row"), ("1x128", "128x128"), ("1x128", "row")


def _checked_options(op: str, name: str, tensor: Tensor, block: str, scale_layout: str, scale_format: str) -> Options:
    checks.option(op, "scale_layout", scale_layout, FP8.scale_layouts)
    checks.option(op, "scale_format", scale_format, ("fp32", "pow2", "ue8m0"))
    checks.has_rows(op, name, tensor)
    if block == "128x128":
        checks.has_matrices(op, name, tensor)
    return Options(block, scale_layout, scale_format)


class Fp8(Encoder):
    format = FP8
    tensor_arguments = ()
    keyword_arguments = (
        'str scale_layout="row"',
        'str scale_format="fp32"',
        "float amax_eps=0.0",
        "ScalarType? dtype=None",
        'str block="1x128"',
    )

    def __init__(
        self,
        op: str,
        rows: Producer,
        *,
        scale_layout: str = "row",
        scale_format: str = "fp32",
        amax_eps: float = 0.0,
        dtype: torch.dtype | None = None,
        block: str = "1x128",
        eps_name: str = "amax_eps",
        blocks: Sequence[str] = _FUSED_BLOCKS,
    ) -> None:
        checks.option(op, "block", block, blocks)
        self.options = _checked_options(op, rows.lead_name, rows.lead, block, scale_layout, scale_format)
        if not 0 <= amax_eps <= _FP32_MAX:
            raise checks.bad_value(op, eps_name, amax_eps, "at least 0 and finite in fp32")
        self.eps, self.data_dtype = amax_eps, checks.dtype_argument(op, dtype, FP8.data_dtypes)

    def allocate(self, rows: Producer) -> tuple[Tensor, ...]:
        return self.allocate_for(rows.lead, rows.shape)

    def allocate_for(self, like: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        return like.new_empty(shape, dtype=self.data_dtype), self.options.new_scales(like, shape)

    def reference(self, rows: Tensor) -> tuple[Tensor, ...]:
        return reference.quantize(rows, self.options, self.eps, self.data_dtype)

    def kernel(self, *outputs: Tensor) -> KernelStage:
        name = "fp8_rows" if self.options.block == "row" else "fp8"
        return (name, self.data_dtype, self.options.scale_layout, self.options.scale_format), outputs, (self.eps,)


class _Matrices(Call):
    """Quantizes x, its transpose or both, in tiles of 128 x 128."""

    def __init__(self, op: str, x: Tensor, encoder: Fp8, transposes: Sequence[bool]) -> None:
        checks.has_matrices(op, "x", x)
        self.x, self.encoder, self.transposes, self.device, self.dtype = x, encoder, transposes, x.device, x.dtype

    def allocate(self) -> tuple[Tensor, ...]:
        *batch, rows, width = self.x.shape
        shapes = [(*batch, width, rows) if transposed else self.x.shape for transposed in self.transposes]
        return tuple(tensor for shape in shapes for tensor in self.encoder.allocate_for(self.x, shape))

    def reference(self) -> tuple[Tensor, ...]:
        sources = [self.x.mT if transposed else self.x for transposed in self.transposes]
        return tuple(tensor for source in sources for tensor in self.encoder.reference(source))

    def launch(self, outputs: tuple[Tensor, ...]) -> Any:
        plain = (None, None) if self.transposes[0] else outputs[:2]
        transposed = outputs[-2:] if self.transposes[-1] else (None, None)
        square = self.encoder.options.block == "128x128"
        return gpu.kernels.quantize.fp8_plan.launch(self.x, (*plain, *transposed), self.encoder.kernel(), square)


def _quantize(transposes: Sequence[bool], op: str, x: Tensor, *, eps: float = 0.0, **options: Any) -> Call:
    rows = Unchanged(op, x)
    encoder = Fp8(
        op, rows, amax_eps=eps, eps_name="eps", blocks=_TILED_BLOCKS if any(transposes) else _BLOCKS, **options
    )
    if encoder.options.block != "128x128" and not any(transposes):
        return RowwiseCall(rows, encoder)
    return _Matrices(op, x, encoder, transposes)


class _Decoded(Decoder):
    def __init__(
        self,
        op: str,
        data: Tensor,
        scales: Tensor,
        *,
        block: str = "1x128",
        scale_layout: str = "row",
        scale_format: str = "fp32",
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(op, data, FP8, dtype, partial_blocks=True)
        checks.option(op, "block", block, _BLOCKS)
        self.scales, self.options = scales, _checked_options(op, "data", data, block, scale_layout, scale_format)
        needed = self.options.scales_shape(data.shape)
        check_scales(op, scales, self.options.scale_dtype, needed, data, **self.options._asdict())

    def reference(self) -> tuple[Tensor, ...]:
        return (reference.dequantize(self.lead, self.scales, self.options, self.dtype),)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        scales = self.scales
        if not self.options.scales_by_row:
            matrices = scales.reshape(math.prod(scales.shape[:-2]), *scales.shape[-2:])
            arrangement, scalars = "square", (self.shape[-2], *matrices.stride())
            # Unless that took a copy, pass the tensor that came, so that the launch can be replayed.
            scales = scales if matrices.data_ptr() == scales.data_ptr() else matrices
        elif self.options.scale_layout == "column":
            arrangement, scalars = "column", (0, 0, *scales.stride())
        else:
            arrangement, scalars = "rows", (0, 0, 0, 0)
        stage = (
            "decode_fp8",
            self.lead.dtype,
            self.options.scale_format == "ue8m0",
            arrangement,
            self.options.block == "row",
        )
        return stage, (self.lead, scales), scalars


_LAYOUT = 'str block="1x128", str scale_layout="row", str scale_format="fp32"'
for _suffix, _transposes in {"": (False,), "_transposed": (True,), "_dual": (False, True)}.items():
    define(
        f"quantize_fp8{_suffix}(Tensor x, *, {_LAYOUT}, float eps=0.0, ScalarType? dtype=None) "
        f"-> ({', '.join(['Tensor, Tensor'] * len(_transposes))})",
        functools.partial(_quantize, _transposes),
        derivative=Derivative.ZERO,
        parallelism=Quantizing(Unchanged.parallelism, FP8, _transposes),
    )
# `quantize_fp8`, above, takes more options than its fused forms.
define_quantizers(Fp8, FUSED_PRODUCERS)
define(
    f"dequantize_fp8(Tensor data, Tensor scales, *, {_LAYOUT}, ScalarType? dtype=None) -> Tensor",
    lambda *args, **kwargs: RowwiseCall(_Decoded(*args, **kwargs)),
    derivative=Derivative.ZERO,
    parallelism=Decoding(FP8),
)
