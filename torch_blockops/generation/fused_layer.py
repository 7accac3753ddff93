"""A decoder layer's step in five launches, as its `Wiring` describes it. What cannot be fused is called as a module."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops.functional.attention import decode_attention
from torch_blockops.functional.fused_linear import fused_linear
from torch_blockops.models.forwards import gated_op
from torch_blockops.models.patched import family_of
from torch_blockops.models.wiring import Branch, Wiring
from torch_blockops.nn import NVFP4Linear


class _Norm(NamedTuple):
    weight: Tensor
    eps: float
    weight_offset: float


def _fusable_norm(norm: Any, dtype: torch.dtype) -> _Norm | None:
    family = family_of(norm)
    if family is None or not type(norm).__name__.endswith("RMSNorm") or norm.weight.dtype is not dtype:
        return None
    return _Norm(norm.weight, getattr(norm, family.eps_attribute), family.weight_offset)


def _fusable_weights(linears: Sequence[Any], dtype: torch.dtype) -> dict[str, Any] | None:
    """`fused_linear`'s arguments for these layers, if they have one format, and all or none of them a bias."""
    kinds = {type(each) for each in linears}
    arguments: dict[str, Any]
    if kinds == {torch.nn.Linear} and all(each.weight.dtype is dtype for each in linears):
        arguments = {"weights": [each.weight for each in linears]}
    elif kinds == {NVFP4Linear}:
        arguments = {
            "weights": [each.weight_packed for each in linears],
            "scales": [each.weight_scale for each in linears],
            "global_scales": [each.weight_global_scale for each in linears],
            "inverse_global_scale": True,
        }
    else:
        return None
    biases = [each.bias for each in linears if each.bias is not None]
    return arguments | {"biases": biases} if len(biases) in (0, len(linears)) else None


def _normalized_product(x: Tensor, norm: Module, weights: dict[str, Any], activation: str | None = None) -> Tensor:
    fused = _fusable_norm(norm, x.dtype)
    if fused is None:
        return fused_linear(norm(x), **weights, activation=activation)
    weight, eps, offset = fused
    return fused_linear(x, **weights, norm_weight=weight, eps=eps, weight_offset=offset, activation=activation)


def _project(x: Tensor, norm: Module, linears: Sequence[Any]) -> Sequence[Tensor]:
    weights = _fusable_weights(linears, x.dtype)
    if weights is None:
        normalized = norm(x)
        return [linear(normalized) for linear in linears]
    return _normalized_product(x, norm, weights).split([each.shape[0] for each in weights["weights"]], -1)


class FusedHead(Module):
    """The final norm and the head."""

    def __init__(self, norm: Module, head: Module) -> None:
        super().__init__()
        self.norm, self.head = norm, head

    def forward(self, x: Tensor) -> Tensor:
        return _project(x, self.norm, [self.head])[0]


def window_of(layer: Module, wiring: Wiring) -> int | None:
    return None if wiring.window is None else attrgetter(wiring.window)(layer)


class FusedLayer(Module):
    """Stands in for `layer` in the model's own forward. `state` is `decode_attention`'s caches, lengths and starts."""

    def __init__(self, layer: Module, wiring: Wiring, state: tuple[Tensor, Tensor, Tensor, Tensor | None]) -> None:
        super().__init__()
        self.layer, self.wiring, self.state = layer, wiring, state

    def _part(self, name: str) -> Any:
        return attrgetter(name)(self.layer)

    def forward(self, x: Tensor, *, position_embeddings: Sequence[Tensor], **_: Any) -> Tensor:
        return self._mlp(self._attention(x, *position_embeddings))

    def _attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        wiring, branch = self.wiring, self.wiring.attention
        head_dim = self._part(wiring.head_dim)
        projected = _project(x, self._part(branch.norm), [self._part(name) for name in branch.inputs])
        q, k, v = (each.unflatten(-1, (-1, head_dim)).transpose(1, 2) for each in projected)
        options: dict[str, Any] = {}
        if wiring.head_norms is not None:
            q_norm, k_norm = map(self._part, wiring.head_norms)
            of_q, of_k = _fusable_norm(q_norm, q.dtype), _fusable_norm(k_norm, k.dtype)
            if of_q is None or of_k is None or of_q[1:] != of_k[1:]:
                q, k = q_norm(q), k_norm(k)
            else:
                options = {"q_weight": of_q.weight, "k_weight": of_k.weight}
                options |= {"eps": of_q.eps, "weight_offset": of_q.weight_offset}
        attended = decode_attention(
            q,
            k,
            v,
            *self.state,
            **options,
            cos=cos[..., : head_dim // 2],
            sin=sin[..., : head_dim // 2],
            interleaved=False,
            scale=self._part(wiring.scale),
            window=window_of(self.layer, wiring),
        )
        return self._add_output(x, attended.flatten(2), branch)

    def _mlp(self, x: Tensor) -> Tensor:
        branch = self.wiring.mlp
        norm, activation = self._part(branch.norm), gated_op(self._part(self.wiring.activation))
        weights = _fusable_weights([self._part(name) for name in branch.inputs], x.dtype)
        if weights is None or activation is None:
            return self._add(x, self._part(branch.mixer)(norm(x)), branch)
        return self._add_output(x, _normalized_product(x, norm, weights, activation), branch)

    def _add_output(self, x: Tensor, mixed: Tensor, branch: Branch) -> Tensor:
        linear = self._part(branch.output)
        weights = _fusable_weights([linear], mixed.dtype)
        if weights is None:
            return self._add(x, linear(mixed), branch)
        if branch.output_norm is not None:
            return self._add(x, fused_linear(mixed, **weights), branch)
        return fused_linear(mixed, **weights, residual=x)

    def _add(self, x: Tensor, output: Tensor, branch: Branch) -> Tensor:
        return x + (output if branch.output_norm is None else self._part(branch.output_norm)(output))
