import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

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
    keyword_arguments: ClassVar[tuple[str, ...]] = (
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


class _Tiles(Fp8):
    """Quantizes the rows, their transpose or both, in tiles of 128 x 128."""

    def __init__(self, op: str, rows: Producer, transposes: Sequence[bool], **options: Any) -> None:
        super().__init__(op, rows, blocks=_TILED_BLOCKS, **options)
        checks.has_matrices(op, rows.lead_name, rows.lead)
        self.transposes = transposes

    def allocate(self, rows: Producer) -> tuple[Tensor, ...]:
        *batch, height, width = rows.shape
        shapes = [(*batch, width, height) if transposed else rows.shape for transposed in self.transposes]
        return tuple(tensor for shape in shapes for tensor in self.allocate_for(rows.lead, shape))

    def reference(self, rows: Tensor) -> tuple[Tensor, ...]:
        sources = [rows.mT if transposed else rows for transposed in self.transposes]
        return tuple(tensor for source in sources for tensor in Fp8.reference(self, source))

    def launch(self, rows: KernelStage, *outputs: Tensor) -> Any:
        plain = (None, None) if self.transposes[0] else outputs[:2]
        transposed = outputs[-2:] if self.transposes[-1] else (None, None)
        name, _, scalars = self.kernel()
        square = self.options.block == "128x128"
        return gpu.kernels.quantize.fp8_plan.launch(rows, (name, (*plain, *transposed), scalars), square)


class _FusedDual(_Tiles):
    suffix, transposes = "_dual", (False, True)
    # Its blocks are always 1x128.
    keyword_arguments = Fp8.keyword_arguments[:-1]

    def __init__(self, op: str, rows: Producer, **options: Any) -> None:
        super().__init__(op, rows, self.transposes, **options)


def _quantize(transposes: Sequence[bool], op: str, x: Tensor, *, eps: float = 0.0, **options: Any) -> Call:
    rows = Unchanged(op, x)
    if any(transposes) or options.get("block") == "128x128":
        return RowwiseCall(rows, _Tiles(op, rows, transposes, amax_eps=eps, eps_name="eps", **options))
    return RowwiseCall(rows, Fp8(op, rows, amax_eps=eps, eps_name="eps", blocks=_BLOCKS, **options))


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
define_quantizers(_FusedDual, FUSED_PRODUCERS)
define(
    f"dequantize_fp8(Tensor data, Tensor scales, *, {_LAYOUT}, ScalarType? dtype=None) -> Tensor",
    lambda *args, **kwargs: RowwiseCall(_Decoded(*args, **kwargs)),
    derivative=Derivative.ZERO,
    parallelism=Decoding(FP8),
)
