"""Products that share an input, with the norm before them and the activation or the residual after them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import casts, checks
from torch_blockops.ops.fp8_weight_linear import check_fp8_weight
from torch_blockops.ops.mxfp4_linear import MXFP4_SCALE_DTYPES, check_mxfp4_weight
from torch_blockops.ops.nvfp4_linear import check_nvfp4_weight
from torch_blockops.ops.packed_linear import check_bias, with_scales
from torch_blockops.ops.parallelism import SUM, Arguments, Rows, Split
from torch_blockops.ops.registry import Call, Derivative, define

_OPS = torch.ops.blockops
_MOST_WEIGHTS = 3
_ACTIVATIONS = ("swiglu", "geglu")


def _check_count(op: str, name: str, tensors: Sequence[Tensor], allowed: Sequence[int], why: str) -> None:
    if len(tensors) not in allowed:
        raise checks.bad_value(op, f"the length of {name}", len(tensors), f"{' or '.join(map(str, allowed))}, {why}")


def _check_plain_weight(op: str, name: str, weight: Tensor, x: Tensor) -> None:
    checks.dtype(op, name, weight.dtype, (x.dtype,), ", that of x, unless all the weights are quantized alike")
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise checks.bad_shape(op, name, weight, f"[N, {x.shape[-1]}], with the last dimension of x")
    checks.same_device(op, name, weight, "x", x)


def _format(weights: Sequence[Tensor], scales: Sequence[Tensor], global_scales: Sequence[Tensor]) -> str:
    if weights[0].dtype is not torch.uint8:
        return "FP8" if weights[0].dtype is torch.float8_e4m3fn else "plain"
    return "MXFP4" if scales and scales[0].dtype in MXFP4_SCALE_DTYPES and not global_scales else "NVFP4"


class _FusedLinear(Call):
    def __init__(
        self,
        op: str,
        x: Tensor,
        weights: Sequence[Tensor],
        scales: Sequence[Tensor],
        global_scales: Sequence[Tensor],
        biases: Sequence[Tensor],
        norm_weight: Tensor | None = None,
        residual: Tensor | None = None,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        activation: str | None = None,
        inverse_global_scale: bool = False,
    ) -> None:
        checks.floating(op, "x", x)
        checks.has_rows(op, "x", x)
        _check_count(op, "weights", weights, range(1, _MOST_WEIGHTS + 1), "the products that share x")
        count, self.format = len(weights), _format(weights, scales, global_scales)
        _check_count(op, "scales", scales, [count * (self.format != "plain")], "one for each quantized weight")
        _check_count(op, "global_scales", global_scales, [count * (self.format == "NVFP4")], "one for each in NVFP4")
        _check_count(op, "biases", biases, (0, count), "none or one for each weight")
        for at, weight in enumerate(weights):
            names = f"weights[{at}]", f"scales[{at}]"
            if self.format == "NVFP4":
                check_nvfp4_weight(op, (*names, f"global_scales[{at}]"), weight, scales[at], global_scales[at], x)
            elif self.format == "MXFP4":
                check_mxfp4_weight(op, names, weight, scales[at], x)
            elif self.format == "FP8":
                check_fp8_weight(op, names, weight, scales[at], x)
            else:
                _check_plain_weight(op, names[0], weight, x)
            if biases:
                check_bias(op, f"biases[{at}]", biases[at], f"weights[{at}]", weight, x)
        if norm_weight is not None:
            checks.weight(op, "norm_weight", norm_weight, "x", x)
        checks.eps(op, eps)
        if activation is not None:
            checks.option(op, "activation", activation, _ACTIVATIONS)
            _check_count(op, "weights", weights, [2], f"the gate's and the up projection's, for {activation!r}")
            checks.same_shape_and_device(op, "weights[1]", weights[1], "weights[0]", weights[0])
        self.shape = (*x.shape[:-1], sum(weight.shape[0] for weight in weights[: 1 if activation else count]))
        if residual is not None:
            checks.dtype(op, "residual", residual.dtype, (x.dtype,))
            if not checks.has_one_of(residual, [self.shape]):
                raise checks.bad_shape(op, "residual", residual, f"{list(self.shape)}, that of the result")
            checks.same_device(op, "residual", residual, "x", x)
        absent = [None] * count
        self.matrices = list(zip(weights, scales or absent, global_scales or absent, biases or absent, strict=True))
        self.x, self.device, self.dtype, self.inverse = x, x.device, x.dtype, inverse_global_scale
        self.norm_weight, self.eps, self.weight_offset = norm_weight, eps, weight_offset
        self.activation, self.residual = activation, residual

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.shape)

    def reference(self) -> Tensor:
        """The unfused ops in a row. They also serve the calls that no kernel takes, and carry the gradient."""
        x = self._normalized()
        products = [self._product(x, *matrix) for matrix in self.matrices]
        if self.activation is not None:
            y = getattr(_OPS, self.activation).default(*products)
        else:
            y = torch.cat(products, -1) if len(products) > 1 else products[0]
        return y if self.residual is None else (y + self.residual).contiguous()

    def _normalized(self) -> Tensor:
        if self.norm_weight is None:
            return self.x
        return _OPS.rms_norm.default(self.x, self.norm_weight, self.eps, weight_offset=self.weight_offset)

    def _product(self, x: Tensor, weight: Tensor, scales: Any, global_scale: Any, bias: Tensor | None) -> Tensor:
        if self.format == "NVFP4":
            return _OPS.nvfp4_linear.default(x, weight, scales, global_scale, bias, inverse_global_scale=self.inverse)
        if self.format == "MXFP4":
            return _OPS.mxfp4_linear.default(x, weight, scales, bias)
        if self.format == "FP8":
            return _OPS.fp8_weight_linear.default(x, weight, scales, bias)
        return F.linear(x.contiguous(), weight, None if bias is None else bias.to(x.dtype))

    def run_on_cuda(self) -> tuple[Any, Any]:
        is_empty = 0 in (math.prod(self.shape), *(matrix[0].numel() for matrix in self.matrices))
        if is_empty or not gpu.runs_kernels(self.device.index) or not gpu.kernels.gemm.takes(self.x, self.matrices):
            return self.reference(), None
        gemm, x, y, norm = gpu.kernels.gemm, self.x, self.allocate(), None
        if self.norm_weight is not None and gemm.takes_norm(x, self.matrices):
            norm = self.norm_weight, self.eps, self.weight_offset
        else:
            x = self._normalized()
        return y, gemm.launch(x, self.matrices, y, self.inverse, norm, self.activation, self.residual, spreads=True)


def _with_all_scales(split: Split, call: Arguments) -> Split:
    for weight, scales in zip(call.elements["weights"], call.elements["scales"], strict=False):
        split = with_scales(split, call, weight, scales)
    return split


class _TokensOutputsOrInputs(Rows):
    def splits(self, call: Arguments) -> Iterator[Split]:
        last = len(call.shape) - 1
        yield from super().splits(call)
        # Of several products side by side, a piece's outputs would not be one run of the whole's.
        if len(call["weights"]) == 1 or call["activation"]:
            cuts = call.along(0, "weights", "biases") | call.along(last, "residual")
            yield _with_all_scales(Split(cuts, (last,)), call)
        if not (call["activation"] or call.along(0, "biases", "norm_weight", "residual")):
            yield _with_all_scales(Split({"x": last} | call.along(1, "weights"), (SUM,)), call)


define(
    "fused_linear(Tensor x, Tensor[] weights, Tensor[] scales, Tensor[] global_scales, Tensor[] biases, "
    "Tensor? norm_weight=None, Tensor? residual=None, float eps=1e-06, *, float weight_offset=0.0, "
    "str? activation=None, bool inverse_global_scale=False) -> Tensor",
    _FusedLinear,
    derivative=Derivative.COMPOSED,
    parallelism=_TokensOutputsOrInputs("x", "residual"),
    # x, the weights and the residual, as `torch.addmm` casts all three.
    autocast=casts.as_product(0, 1, 6),
)
