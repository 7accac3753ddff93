"""The gated MLPs of a mixture of experts, from the tokens' picks to their weighted sum."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import casts, checks
from torch_blockops.ops.mxfp4_linear import MXFP4_SCALE_DTYPES
from torch_blockops.ops.parallelism import Rows
from torch_blockops.ops.registry import Call, Derivative, define
from torch_blockops.ops.stacked_linear import stacked_linear
from torch_blockops.reference import experts as reference
from torch_blockops.reference import fp8, mx, nvfp4, w4a8
from torch_blockops.reference.blocks import ceil_div
from torch_blockops.reference.precision import gradient_dtype, rounded

_E4M3 = torch.float8_e4m3fn
_PROJECTIONS = "gate", "up", "down"
_ACTIVATIONS = "swiglu", "geglu", "clamped_swiglu"
_FP4_BLOCKS = {"NVFP4": nvfp4.BLOCK, "MXFP4": mx.BLOCK}

# The dtypes and the shapes that a tensor may have.
_Allowed = tuple[Sequence[torch.dtype], Sequence[tuple[int, ...]]]


def _format(weights: Sequence[Tensor], scales: Sequence[Tensor], global_scales: Sequence[Tensor]) -> str:
    if weights[0].dtype is not torch.uint8:
        return "FP8" if weights[0].dtype is _E4M3 else "plain"
    return "MXFP4" if scales and scales[0].dtype in MXFP4_SCALE_DTYPES and not global_scales else "NVFP4"


def _allowed(format: str, dtype: torch.dtype, count: int, outputs: int, inputs: int) -> dict[str, _Allowed]:
    """By list, for one projection. A list that is not named must be empty."""
    allowed: dict[str, _Allowed] = {"weights": ([dtype], [(count, outputs, inputs)])}
    if format == "FP8":
        by_block = count, ceil_div(outputs, fp8.BLOCK), ceil_div(inputs, fp8.BLOCK)
        allowed["weights"] = [_E4M3], [(count, outputs, inputs)]
        allowed["scales"] = [torch.float32], [by_block, (count, outputs, 1)]
    elif format in _FP4_BLOCKS:
        scale_dtypes = [_E4M3] if format == "NVFP4" else MXFP4_SCALE_DTYPES
        allowed["weights"] = [torch.uint8], [(count, outputs, inputs // 2)]
        allowed["scales"] = scale_dtypes, [(count, outputs, inputs // _FP4_BLOCKS[format])]
    if format == "NVFP4":
        allowed["global_scales"] = [torch.float32], [(count,), (count, 1)]
    return allowed | {"biases": (checks.FLOAT_DTYPES, [(count, outputs)])}


def _check_experts(op: str, x: Tensor, lists: dict[str, Sequence[Tensor]]) -> None:
    weights = lists["weights"]
    if len(weights) != len(_PROJECTIONS):
        raise checks.bad_value(op, "the length of weights", len(weights), "3, for gate, up and down")
    if weights[0].ndim != 3 or weights[0].shape[0] == 0:
        raise checks.bad_shape(op, "weights[0]", weights[0], "[E, N, K], with at least one expert")
    format = _format(weights, lists["scales"], lists["global_scales"])
    (count, width, _), hidden = weights[0].shape, x.shape[-1]
    if format in _FP4_BLOCKS:
        checks.whole_blocks(op, "x", x, block := _FP4_BLOCKS[format])
        if width % block:
            raise checks.bad_shape(op, "weights[0]", weights[0], f"[E, N, K] with N a multiple of {block}")
    for at, sizes in enumerate([(width, hidden), (width, hidden), (hidden, width)]):
        allowed = _allowed(format, x.dtype, count, *sizes)
        for name, tensors in lists.items():
            lengths = (0, 3) if name == "biases" else (3 * (name in allowed),)
            if len(tensors) not in lengths:
                needed = f"{' or '.join(map(str, lengths))} with {format} weights"
                raise checks.bad_value(op, f"the length of {name}", len(tensors), needed)
            if tensors:
                (dtypes, shapes), why = allowed[name], f", for the {_PROJECTIONS[at]} projection of {format} experts"
                checks.dtype(op, f"{name}[{at}]", tensors[at].dtype, dtypes, why)
                if not checks.has_one_of(tensors[at], shapes):
                    raise checks.bad_shape(op, f"{name}[{at}]", tensors[at], checks.listed(shapes) + why)
                checks.same_device(op, f"{name}[{at}]", tensors[at], "x", x)


def _rounded_to_fp8(rows: Tensor) -> Tensor:
    """The gradient passes straight through."""
    data, scales = torch.ops.blockops.quantize_fp8.default(rows.detach(), block="row")
    dtype = gradient_dtype(rows) if rows.is_cuda else torch.float64
    values = (data.to(dtype) * scales.to(dtype)).to(rows.dtype if rows.is_cuda else dtype)
    return values + (rows - rows.detach())


class _ExpertsMlp(Call):
    def __init__(
        self,
        op: str,
        x: Tensor,
        indices: Tensor,
        routing_weights: Tensor,
        weights: Sequence[Tensor],
        scales: Sequence[Tensor],
        global_scales: Sequence[Tensor],
        biases: Sequence[Tensor],
        *,
        activation: str = "swiglu",
        alpha: float = 1.702,
        limit: float = 7.0,
        inverse_global_scale: bool = False,
        fp8_activations: bool = False,
    ) -> None:
        checks.floating(op, "x", x)
        checks.has_rows(op, "x", x)
        checks.dtype(op, "indices", indices.dtype, (torch.int64, torch.int32))
        if indices.ndim != x.ndim or indices.shape[:-1] != x.shape[:-1]:
            raise checks.bad_shape(op, "indices", indices, f"[..., k], with x's leading {list(x.shape[:-1])}")
        checks.same_device(op, "indices", indices, "x", x)
        checks.floating(op, "routing_weights", routing_weights)
        checks.same_shape_and_device(op, "routing_weights", routing_weights, "indices", indices)
        lists = {"weights": weights, "scales": scales, "global_scales": global_scales, "biases": biases}
        _check_experts(op, x, lists)
        checks.option(op, "activation", activation, _ACTIVATIONS)
        for name, number in (("alpha", alpha), ("limit", limit)):
            if not 0 < number < math.inf:
                raise checks.bad_value(op, name, number, "finite and above 0")
        if fp8_activations and weights[0].dtype is not torch.uint8:
            raise checks.bad_value(op, "fp8_activations", True, "False, unless the weights are NVFP4 or MXFP4")
        self.x, self.indices, self.routing_weights, self.in_fp8 = x, indices, routing_weights, fp8_activations
        self.device, self.dtype = x.device, x.dtype
        absent: list[Any] = [None] * len(weights)
        self.matrices: list[Any] = list(zip(*(each or absent for each in lists.values()), strict=True))
        self.activation, self.clamping, self.inverse = activation, (alpha, limit), inverse_global_scale

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def reference(self) -> Tensor:
        """In fp64 on the CPU. On a GPU it serves the calls that no kernel takes, and it carries the gradient."""
        weights = self.routing_weights.to(gradient_dtype(self.x) if self.x.is_cuda else torch.float64)
        y = reference.mixed(self.x, self.indices, weights, len(self.matrices[0][0]), self._mlp)
        return rounded(y, self.dtype).contiguous()

    def _mlp(self, rows: Tensor, owners: Tensor) -> Tensor:
        def projected(rows: Tensor, at: int) -> Tensor:
            *stack, bias = self.matrices[at]
            if self.in_fp8:
                rows, stack = _rounded_to_fp8(rows), w4a8.stacked_weight(*stack, inverse=self.inverse)
            y = stacked_linear(rows if rows.is_cuda else rows.double(), owners, stack, self.inverse)
            return reference.biased(y, bias, owners)

        gate, up = projected(rows, 0), projected(rows, 1)
        if self.activation == "clamped_swiglu":
            hidden = reference.clamped_swiglu(gate.to(gradient_dtype(gate)), up.to(gradient_dtype(up)), *self.clamping)
        else:
            hidden = getattr(torch.ops.blockops, self.activation).default(gate, up)
        return rounded(projected(rounded(hidden, self.dtype), 2), self.dtype)

    def run_on_cuda(self) -> tuple[Any, Any]:
        *first, down = self.matrices
        if 0 in (self.indices.numel(), down[0].numel()) or not gpu.runs_kernels(self.device.index):
            return self.reference(), None
        given = self.x, self.indices, self.routing_weights, self.allocate()
        x, indices, weights, y = flat = [each if each.ndim == 2 else each.reshape(-1, each.shape[-1]) for each in given]
        if not gpu.kernels.experts.takes(x, first, down):
            return self.reference(), None
        activation = (self.activation, *self.clamping) if self.activation == "clamped_swiglu" else self.activation
        launch = gpu.kernels.experts.launch(x, indices, weights, first, down, y, self.inverse, activation, self.in_fp8)
        # A replay knows only the call's own tensors.
        own = {view: each for view, each in zip(flat, given, strict=True) if view.data_ptr() == each.data_ptr()}
        return given[-1], launch and launch._replace(tensors=[own.get(each, each) for each in launch.tensors])


define(
    "experts_mlp(Tensor x, Tensor indices, Tensor routing_weights, Tensor[] weights, Tensor[] scales, "
    'Tensor[] global_scales, Tensor[] biases, *, str activation="swiglu", float alpha=1.702, float limit=7.0, '
    "bool inverse_global_scale=False, bool fp8_activations=False) -> Tensor",
    _ExpertsMlp,
    derivative=Derivative.COMPOSED,
    parallelism=Rows("x", "indices", "routing_weights"),
    autocast=casts.as_product(0, 3),
)
