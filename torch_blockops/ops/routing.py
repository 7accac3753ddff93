"""From a router's logits to each token's experts and their weights."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.parallelism import Rows
from torch_blockops.ops.registry import Backward, Call, Gradients, define
from torch_blockops.reference import routing as reference
from torch_blockops.reference.precision import gradient_dtype, rounded


def _gradient(
    rule: reference.Rule, needs_grad: Sequence[bool], logits: Tensor, indices: Tensor, grad: Tensor, _: Tensor | None
) -> Gradients:
    dtype = gradient_dtype(logits)
    return (reference.gradient(grad.to(dtype), logits.to(dtype), indices, rule),)


class _RouteTokens(Call):
    def __init__(
        self,
        op: str,
        logits: Tensor,
        top_k: int,
        bias: Tensor | None = None,
        *,
        score: str = "softmax",
        renormalize: bool = True,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> None:
        checks.floating(op, "logits", logits)
        checks.has_rows(op, "logits", logits)
        experts = logits.shape[-1]
        if groups < 1 or experts % groups:
            raise checks.bad_value(op, "groups", groups, f"a divisor of {experts}, the last dimension of logits")
        if not 1 <= top_groups <= groups:
            raise checks.bad_value(op, "top_groups", top_groups, f"from 1 to {groups}, the number of groups")
        allowed = experts // groups * top_groups
        if not 1 <= top_k <= allowed:
            raise checks.bad_value(op, "top_k", top_k, f"from 1 to {allowed}, the number of experts to pick from")
        if bias is not None:
            checks.weight(op, "bias", bias, "logits", logits)
        checks.option(op, "score", score, ("softmax", "sigmoid"))
        if not math.isfinite(scale):
            raise checks.bad_value(op, "scale", scale, "finite")
        self.weights_dtype = checks.dtype_argument(op, dtype or logits.dtype, checks.FLOAT_DTYPES)
        self.logits, self.top_k, self.bias, self.device = logits, top_k, bias, logits.device
        self.dtype = torch.promote_types(logits.dtype, self.weights_dtype)
        self.rule = reference.Rule(score == "sigmoid", renormalize, groups, top_groups, scale)

    def allocate(self) -> tuple[Tensor, Tensor]:
        shape = *self.logits.shape[:-1], self.top_k
        return self.logits.new_empty(shape, dtype=self.weights_dtype), self.logits.new_empty(shape, dtype=torch.int64)

    def reference(self) -> tuple[Tensor, Tensor]:
        compared = torch.promote_types(self.dtype, torch.float32)
        logits = self.logits.contiguous().to(compared if self.logits.is_cuda else torch.float64)
        indices = reference.picks(logits, self.top_k, self.bias, self.rule, compared)
        return rounded(reference.weights(logits, indices, self.rule), self.weights_dtype), indices

    def run_on_cuda(self) -> tuple[Any, Any]:
        sizes = self.logits.shape[-1], self.top_k, self.rule.groups
        if gpu.runs_kernels(self.device.index) and not gpu.kernels.routing.takes(*sizes):
            return self.reference(), None
        return super().run_on_cuda()

    def launch(self, outputs: tuple[Tensor, Tensor]) -> Any:
        weights, indices = outputs
        return gpu.kernels.routing.launch(self.logits, self.bias, weights, indices, *self.rule)

    def backward(self, outputs: tuple[Tensor, Tensor]) -> Backward:
        return Backward(functools.partial(_gradient, self.rule), (self.logits, outputs[1]), outputs[1:])


define(
    'route_tokens(Tensor logits, int top_k, Tensor? bias=None, *, str score="softmax", bool renormalize=True, '
    "int groups=1, int top_groups=1, float scale=1.0, ScalarType? dtype=None) -> (Tensor, Tensor)",
    _RouteTokens,
    parallelism=Rows("logits"),
)
