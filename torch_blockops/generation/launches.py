"""The fused parts of a step, which its generated code calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops.functional.attention import decode_attention
from torch_blockops.functional.fused_linear import fused_linear
from torch_blockops.functional.norm import rms_norm_add
from torch_blockops.models import fusions
from torch_blockops.models.recognition.norms import Norm
from torch_blockops.models.recognition.rotations import Rotation
from torch_blockops.nn import FP8Linear, MXFP4Linear, NVFP4Linear
from torch_blockops.nn.channel_fp8_linear import ChannelFP8Linear
from torch_blockops.reference.attention import visible
from torch_blockops.reference.fp8 import BLOCK

WIDEST_FUSED_HEAD = 256


@dataclass
class State:
    """What a step reads and writes besides the model. All its tensors are at fixed addresses."""

    layers: dict[int, Sequence[Tensor]]
    lengths: Tensor
    starts: Tensor | None
    # A cache of `transformers`, for the layers that have a recurrent state.
    recurrent: Any
    angles: list[Tensor] = field(default_factory=list)


def look_up_angles(state: State, index: int, positions: Tensor) -> Sequence[Tensor]:
    """One launch, where computing them takes ten."""
    return F.embedding(positions, state.angles[index]).chunk(2, -1)


def length_so_far(state: State, more: int) -> Tensor:
    return state.lengths[0] + more if more else state.lengths[0]


def chunk_starts(state: State, size: int) -> Tensor:
    """Chunks are counted from the end of the padding."""
    return state.lengths - (state.lengths if state.starts is None else state.lengths - state.starts) % size


def _buffers(linears: Sequence[Any]) -> dict[str, Any]:
    """A quantized layer names its buffers in the order of `fused_linear`'s lists."""
    names = zip(("weights", "scales", "global_scales"), linears[0]._weight_buffers, strict=False)
    return {argument: [getattr(each, name) for each in linears] for argument, name in names}


def fusable_weights(linears: Sequence[Any], x: Tensor) -> dict[str, Any] | None:
    """`fused_linear`'s arguments for these layers, if they have one format, and all or none of them a bias."""
    kinds = {type(each) for each in linears}
    arguments: dict[str, Any]
    if kinds == {torch.nn.Linear} and all(each.weight.dtype is x.dtype for each in linears):
        arguments = {"weights": [each.weight for each in linears]}
    elif kinds in ({NVFP4Linear}, {MXFP4Linear}):
        arguments = _buffers(linears) | {"inverse_global_scale": NVFP4Linear in kinds}
    elif kinds in ({FP8Linear}, {ChannelFP8Linear}) and not any(each._rounds_input(x, x.dtype) for each in linears):
        arguments = _buffers(linears)
    else:
        return None
    biases = [each.bias for each in linears if each.bias is not None]
    return arguments | {"biases": biases} if len(biases) in (0, len(linears)) else None


def project(
    x: Tensor,
    linears: Sequence[Any],
    norm: tuple[Norm, Any] | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Any:
    """One result for one layer or an activation, and else one for each layer."""
    options: Any = fusable_weights(linears, x)
    if activation and len(linears) == 1:
        # Gate and up are the halves of one layer.
        if type(linears[0]) is FP8Linear and linears[0].out_features % (2 * BLOCK):
            # They share a block's scale.
            return fusions.gated(activation, *project(x, linears, norm).chunk(2, -1))
        options |= {name: options[name][0].chunk(2) for name in ("weights", "scales", "biases") if options.get(name)}
        options |= {"global_scales": options.get("global_scales", []) * 2}
    if norm is not None:
        weight, eps = norm[0].parts(norm[1])
        options |= {"norm_weight": weight, "eps": eps, "weight_offset": norm[0].weight_offset}
    y = fused_linear(x, **options, activation=activation, residual=residual)
    return y if activation or len(linears) == 1 else y.split([each.shape[0] for each in options["weights"]], -1)


def norm_and_add(x: Tensor, residual: Tensor, norm: Norm, module: Any) -> Tensor:
    return rms_norm_add(x, residual, *norm.parts(module), weight_offset=norm.weight_offset)


@dataclass(frozen=True)
class Attention:
    # That of the cache's layer. A layer that shares another's keys appends them again, which changes nothing.
    index: int
    scale: float | None
    window: int | None
    softcap: float | None


def attend(
    state: State,
    attention: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None = None,
    sinks: Tensor | None = None,
    rotation: tuple[Rotation, Sequence[Tensor]] | None = None,
    norms: Sequence[tuple[Norm, Any]] = (),
) -> Tensor:
    starts = state.starts if starts is None else starts
    if q.shape[-1] > WIDEST_FUSED_HEAD:
        return _attend_widely(state, attention, q, k, v, starts)
    options: dict[str, Any] = {"scale": attention.scale, "window": attention.window, "softcap": attention.softcap}
    if rotation is not None:
        cos, sin = rotation[0].halves(rotation[1])
        options |= {"cos": cos, "sin": sin, "interleaved": rotation[0].interleaved}
    for name, (norm, module) in zip(("q_weight", "k_weight"), norms, strict=False):
        options[name], options["eps"] = norm.parts(module)
        options["weight_offset"] = norm.weight_offset
    keys, values = state.layers[attention.index]
    return decode_attention(q, k, v, keys, values, state.lengths, starts, sinks=sinks, **options)


def _attend_widely(
    state: State, attention: Attention, q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None
) -> Tensor:
    """In plain PyTorch and over the whole cache, whose empty slots must hold zeros."""
    keys, values = state.layers[attention.index]
    slots = (state.lengths % keys.shape[2])[:, None, None, None].expand(k.shape)
    keys.scatter_(2, slots, k)
    values.scatter_(2, slots, v)
    seen = visible(state.lengths, starts, 1, keys.shape[2], attention.window)
    scores = q.reshape(len(q), k.shape[1], -1, q.shape[-1]) @ keys.mT * (attention.scale or q.shape[-1] ** -0.5)
    shares = scores.where(seen[:, None], -torch.inf).softmax(-1, dtype=torch.float32)
    return (shares.to(q.dtype) @ values).view(len(q), 1, -1, q.shape[-1])
