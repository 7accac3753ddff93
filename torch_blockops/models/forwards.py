"""For each part of a decoder, a `forward` on our ops, made from the family and the stock `forward`."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_blockops.functional.activation import geglu, swiglu
from torch_blockops.functional.norm import fused_add_rms_norm, rms_norm
from torch_blockops.functional.rope import apply_rope_table
from torch_blockops.models.families import Family
from torch_blockops.models.originals import has_original_forward, is_watched

Forward = Callable[..., Any]

_GATED = {"swiglu": swiglu, "geglu": geglu}


@functools.cache
def _known_activations() -> dict[str, tuple[Forward, str]]:
    from transformers import activations

    kinds = {"SiLUActivation": "swiglu", "GELUTanh": "geglu", "NewGELUActivation": "geglu"}
    classes = {getattr(activations, name): kind for name, kind in kinds.items() if hasattr(activations, name)}
    classes[torch.nn.SiLU] = "swiglu"
    return {cls.__name__: (cls.forward, kind) for cls, kind in classes.items() if has_original_forward(cls)}


def _gated_op(activation: torch.nn.Module, known: dict[str, tuple[Forward, str]]) -> str | None:
    entry = known.get(type(activation).__name__)
    if entry is None or type(activation).forward is not entry[0] or is_watched(activation):
        return None
    return entry[1]


def gated_op(activation: torch.nn.Module) -> str | None:
    """The name of our op that computes `activation(gate) * up`, if there is one."""
    return _gated_op(activation, _known_activations())


def _norm(family: Family, stock: Forward) -> Forward:
    eps, offset = family.eps_attribute, family.weight_offset

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if "_norm" in self.__dict__:
            return stock(self, hidden_states)
        weight = self.weight
        if not offset and weight.dtype is not hidden_states.dtype:
            hidden_states = hidden_states.to(torch.promote_types(weight.dtype, hidden_states.dtype))
        return rms_norm(hidden_states, weight, getattr(self, eps), weight_offset=offset)

    return forward


def _mlp(family: Family, stock: Forward) -> Forward:
    known = _known_activations()

    def forward(self: Any, x: Tensor) -> Tensor:
        gated = _gated_op(self.act_fn, known)
        if gated is None:
            return stock(self, x)
        return self.down_proj(_GATED[gated](self.gate_proj(x), self.up_proj(x)))

    return forward


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    half = cos.shape[-1] // 2
    return apply_rope_table(q, k, cos[..., :half], sin[..., :half], interleaved=False)


def _attention(family: Family, stock: Any) -> Forward:
    """The stock code, which changes from release to release, with our RoPE in a private copy of its globals."""
    scope, closure = stock.__globals__, stock.__closure__
    if decorated := getattr(stock, "__wrapped__", None):
        cell = types.CellType(_attention(family, decorated))
        closure = tuple(cell if each.cell_contents is decorated else each for each in closure)
    else:
        # Given a module's name, Dynamo would read that module's globals instead.
        scope = {name: each for name, each in scope.items() if name != "__name__"} | {"apply_rotary_pos_emb": _rotate}
    forward = types.FunctionType(stock.__code__.replace(), scope, stock.__name__, stock.__defaults__, closure)
    forward.__kwdefaults__ = stock.__kwdefaults__
    return functools.wraps(stock)(forward)


def _layer(family: Family, stock: Forward) -> Forward:
    """Only the first of a layer's two adds is fused. The second makes the layer's output, which callers read."""
    eps, offset, norms_outputs = family.eps_attribute, family.weight_offset, family.wiring.mlp.output_norm is not None

    def forward(self: Any, hidden_states: Tensor, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        if args:
            return stock(self, hidden_states, *args, **kwargs)
        normalized = self.input_layernorm(hidden_states)
        x = self.self_attn(hidden_states=normalized, attention_mask=attention_mask, **kwargs)[0]
        norm = self.post_attention_layernorm
        if norms_outputs:
            x, norm = norm(x), self.pre_feedforward_layernorm
        is_ours = getattr(type(norm), "_blockops_family", None) is family and not is_watched(norm)
        is_ours = is_ours and type(norm)._blockops_applies()
        if is_ours and x.dtype is hidden_states.dtype is (weight := norm.weight).dtype:
            x, residual = fused_add_rms_norm(x, hidden_states, weight, getattr(norm, eps), weight_offset=offset)
        else:
            residual = hidden_states + x
            x = norm(residual)
        x = self.mlp(x)
        return residual + (self.post_feedforward_layernorm(x) if norms_outputs else x)

    return forward


FORWARDS = {"RMSNorm": _norm, "MLP": _mlp, "Attention": _attention, "DecoderLayer": _layer}
