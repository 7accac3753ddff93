import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import casts, checks
from torch_blockops.ops.norm import norm_gradients
from torch_blockops.ops.registry import Backward, Derivative, Gradients, Outputs, define
from torch_blockops.ops.rope import TableRope, table_gradients, where_used
from torch_blockops.ops.rope_splits import HeadsOrTokens
from torch_blockops.reference import norm as reference

_OPS = torch.ops.blockops
# Wider heads, which no model has, take the unfused ops.
_WIDEST_FUSED_HEAD = 1024


class _QkNormRope(TableRope):
    def __init__(
        self,
        op: str,
        q: Tensor,
        k: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None = None,
        eps: float = 1e-6,
        *,
        interleaved: bool,
        weight_offset: float = 0.0,
    ) -> None:
        super().__init__(op, q, k, cos, sin, positions, interleaved=interleaved)
        checks.weight(op, "q_weight", q_weight, "q", q)
        checks.weight(op, "k_weight", k_weight, "k", k)
        checks.eps(op, eps)
        self.heads, self.weights, self.eps, self.weight_offset = (q, k), (q_weight, k_weight), eps, weight_offset

    def reference(self) -> Outputs:
        normalized = [
            torch.empty_like(heads).copy_(reference.rms_norm(heads, weight, self.eps, self.weight_offset, self.dtype))
            for heads, weight in zip(self.heads, self.weights, strict=True)
        ]
        return self.rotated(*normalized)

    def launch(self, outputs: Any) -> Any:
        if self.head_dim <= _WIDEST_FUSED_HEAD and self.cos.numel():
            return self._launch_fused(outputs)
        for output, result in zip(outputs, self._unfused(), strict=True):
            output.copy_(result)
        return None

    def _launch_fused(self, outputs: Sequence[Tensor], grads: Sequence[Tensor] = ()) -> Any:
        angles, scalars = (self.cos, self.sin, self.positions), (self.eps, self.weight_offset)
        return gpu.kernels.qk_norm_rope.launch(
            self.heads, self.weights, grads, outputs, angles, self.interleaved, scalars
        )

    def _unfused(self) -> Sequence[Tensor]:
        q, k = _normalized(self.heads, self.weights, self.eps, self.weight_offset)
        return _OPS.apply_rope_table.default(q, k, self.cos, self.sin, self.positions, interleaved=self.interleaved)

    def backward(self, outputs: Any) -> Backward:
        formula = functools.partial(_gradients, self.eps, self.interleaved, self.weight_offset)
        return Backward(formula, (*self.heads, *self.weights, self.cos, self.sin, self.positions))


class _QkNormRopeBackward(_QkNormRope):
    turns_back = True

    def __init__(self, op: str, grad_q: Tensor, grad_k: Tensor, *args: Any, **kwargs: Any) -> None:
        super().__init__(op, *args, **kwargs)
        checks.alike(op, "grad_q", grad_q, "q", self.q)
        checks.alike(op, "grad_k", grad_k, "k", self.k)
        self.grads = grad_q, grad_k

    def allocate(self) -> tuple[Tensor, ...]:
        return *map(torch.empty_like, self.heads), *(weight.new_empty(weight.shape) for weight in self.weights)

    def reference(self) -> Outputs:
        return tuple(map(Tensor.copy_, self.allocate(), self._from_turned(self.rotated(*self.grads))))

    def _launch_fused(self, outputs: Sequence[Tensor], grads: Sequence[Tensor] = ()) -> Any:
        return super()._launch_fused(outputs, self.grads)

    def _unfused(self) -> Sequence[Tensor]:
        angles = self.cos, self.sin, self.positions
        return self._from_turned(
            _OPS._apply_rope_table_backward.default(*self.grads, *angles, interleaved=self.interleaved)
        )

    def _from_turned(self, grads: Sequence[Tensor]) -> Sequence[Any]:
        with torch.no_grad():
            return _norm_gradients(grads, self.heads, self.weights, self.eps, self.weight_offset)


def _normalized(heads: Sequence[Tensor], weights: Sequence[Tensor], eps: float, offset: float) -> list[Tensor]:
    return [_OPS.rms_norm.default(x, w, eps, weight_offset=offset) for x, w in zip(heads, weights, strict=True)]


def _norm_gradients(
    grads: Sequence[Any], heads: Sequence[Tensor], weights: Sequence[Tensor], eps: float, offset: float
) -> list[Tensor | None]:
    """Those of q, k and their weights."""
    of_q, of_k = (
        norm_gradients(grad, x, weight, None, eps, offset, True)
        for grad, x, weight in zip(grads, heads, weights, strict=True)
    )
    return [of_q[0], of_k[0], of_q[1], of_k[1]]


def _gradients(
    eps: float, interleaved: bool, offset: float, needs_grad: Sequence[bool], *saved_and_grads: Any
) -> Gradients:
    q, k, q_weight, k_weight, cos, sin, positions, *given = saved_and_grads
    heads, weights, of_tables = (q, k), (q_weight, k_weight), []
    grads = [torch.zeros_like(x) if grad is None else grad for grad, x in zip(given, heads, strict=True)]
    if torch.is_grad_enabled() or any(needs_grad[4:]):
        normal_q, normal_k = _normalized(heads, weights, eps, offset)
        turned = table_gradients(interleaved, needs_grad[2:], normal_q, normal_k, cos, sin, positions, *grads)
        results, of_tables = _norm_gradients(turned[:2], heads, weights, eps, offset), list(turned[2:])
    else:
        results = _OPS._qk_norm_rope_backward.default(
            *grads, *heads, *weights, cos, sin, positions, eps, interleaved=interleaved, weight_offset=offset
        )
    return *where_used(results, *given, *given), *of_tables


_TENSORS = "Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin"
define(
    f"qk_norm_rope({_TENSORS}, Tensor? positions=None, float eps=1e-06, *, bool interleaved, float weight_offset=0.0)"
    " -> (Tensor, Tensor)",
    _QkNormRope,
    parallelism=HeadsOrTokens(),
    autocast=casts.widen_pair,
)
define(
    f"_qk_norm_rope_backward(Tensor grad_q, Tensor grad_k, {_TENSORS}, Tensor? positions, float eps, *, "
    "bool interleaved, float weight_offset) -> (Tensor, Tensor, Tensor, Tensor)",
    _QkNormRopeBackward,
    derivative=Derivative.UNNEEDED,
    parallelism=HeadsOrTokens(("grad_q", "q"), ("grad_k", "k")),
)
