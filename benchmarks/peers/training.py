"""Peers of the backward ops and of qk_norm_rope. What a peer's forward pass would have saved, it gets for free."""

import pkgutil
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import formulas
from benchmarks.contender import Contender
from benchmarks.formulas import EPS, NORMALIZE_EPS
from benchmarks.peers import pytorch
from benchmarks.timing import Function

_LIGER = "liger_kernel.ops"
_LLAMA_CASTING = 0


def rms_norm_backward(residual: bool) -> list[Contender]:
    def with_rstd(grad_y: Tensor, x: Tensor, weight: Tensor, *grad_h: Tensor) -> tuple[Tensor, ...]:
        return grad_y, x, weight, torch.rsqrt(x.float().square().mean(-1) + EPS), *grad_h

    def aten(grad_y: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, *grad_h: Tensor) -> tuple[Tensor, Tensor]:
        """The backward graph of `F.rms_norm`, both in eager mode and as Inductor receives it."""
        backward = torch.ops.aten._fused_rms_norm_backward
        grad_x, grad_weight = backward(grad_y, x, weight.shape, rstd[:, None], weight, [True, True])
        return sum(grad_h, grad_x), grad_weight

    def launch(x: Tensor) -> Any:
        return pkgutil.resolve_name(f"{_LIGER}.utils:calculate_settings")(x.shape[-1])

    def liger(f: Function, grad_y: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, *, in_place: bool = False) -> Any:
        return f(grad_y, x, weight, rstd, 0.0, _LLAMA_CASTING, *launch(x), in_place=in_place, row_mode=None)

    def liger_fused(f: Function, grad_y: Tensor, h: Tensor, weight: Tensor, rstd: Tensor, grad_h: Tensor) -> Any:
        return f(grad_y, grad_h, h, weight, rstd, 0.0, _LLAMA_CASTING, *launch(h), num_stages=2, in_place=False)[1:]

    peers = [Contender("quack", lambda f, grad_y, x, w, *rest: f(x, w, grad_y, *rest)[:2], "quack.rmsnorm:rmsnorm_bwd")]
    if residual:
        peers.append(Contender("Liger", liger_fused, f"{_LIGER}.fused_add_rms_norm:fused_add_rms_norm_backward"))
    else:
        triton = f"{_LIGER}.rms_norm:rms_norm_backward"
        peers += [
            Contender("Liger", liger, triton),
            Contender("Liger in place", partial(liger, in_place=True), triton, in_place=True),
            Contender("Liger CuTe", liger, f"{_LIGER}.cutedsl.ops.rms_norm:rms_norm_backward"),
        ]
    return [replace(peer, arrange=with_rstd) for peer in (*peers, *pytorch(aten))]


def swiglu_backward() -> list[Contender]:
    def aten(grad_y: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = gate_up.chunk(2, -1)
        return torch.ops.aten.silu_backward(grad_y * up, gate), grad_y * F.silu(gate)

    separate = Contender(
        "Liger in place",
        lambda f, grad_y, gate, up: f(gate, up, grad_y),
        f"{_LIGER}.swiglu:swiglu_backward",
        in_place=True,
        arrange=lambda grad_y, gate_up: (grad_y, *(half.contiguous() for half in gate_up.chunk(2, -1))),
    )
    return [
        Contender(
            "Liger", lambda f, grad_y, x: f(x, grad_y).chunk(2, -1), f"{_LIGER}.swiglu:swiglu_fused_gate_up_backward"
        ),
        separate,
        replace(separate, name="Liger CuTe in place", source=f"{_LIGER}.cutedsl.ops.swiglu:swiglu_backward"),
        *pytorch(aten),
    ]


def geglu_backward() -> list[Contender]:
    def aten(grad_y: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        grad_gate = torch.ops.aten.gelu_backward(grad_y * up, gate, approximate="tanh")
        return grad_gate, grad_y * F.gelu(gate, approximate="tanh")

    def liger(f: Function, grad_y: Tensor, gate: Tensor, up: Tensor) -> Any:
        return f(gate, up, grad_y)

    return [Contender("Liger in place", liger, f"{_LIGER}.geglu:geglu_backward", in_place=True), *pytorch(aten)]


def rope_backward(tables: Function) -> list[Contender]:
    """`tables` turns the case's last two inputs into cos and sin."""

    def half_width(q: Tensor, k: Tensor, *angles: Tensor) -> tuple[Tensor, ...]:
        return q, k, *tables(*angles)

    def heads_first(q: Tensor, k: Tensor, *angles: Tensor) -> tuple[Tensor, ...]:
        return *(x[None].transpose(1, 2) for x in (q, k)), *(table.repeat(1, 1, 2) for table in tables(*angles))

    liger = Contender(
        "Liger in place",
        lambda f, *inputs: [x.transpose(1, 2) for x in f(*inputs)],
        f"{_LIGER}.rope:rope_backward",
        in_place=True,
        arrange=heads_first,
    )
    return [
        Contender(
            "quack",
            lambda f, qk, cos, sin, q: f(qk, cos, sin, conjugate=True)[0].tensor_split([q.shape[1]], 1),
            "quack.rotary:apply_rotary",
            arrange=lambda q, k, *angles: (torch.cat((q, k), 1)[None], *tables(*angles), q),
        ),
        Contender(
            "Liger",
            lambda f, q, k, cos, sin: f(q[None], k[None], cos, sin, rotary_dim=None, seq_dim=1, backward=True),
            f"{_LIGER}.rope:_rope_strided",
            arrange=half_width,
        ),
        liger,
        replace(liger, name="Liger CuTe in place", source=f"{_LIGER}.cutedsl.ops.rope:rope_backward"),
        *(
            replace(peer, arrange=half_width)
            for peer in pytorch(lambda q, k, cos, sin: formulas.rope(q, k, cos, -sin, interleaved=False))
        ),
    ]


def lp_normalize_backward() -> list[Contender]:
    def with_norm(grad_y: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        return grad_y, x, x.norm(dim=-1, keepdim=True).clamp(min=NORMALIZE_EPS)

    def one_reduction(grad_y: Tensor, x: Tensor, norm: Tensor) -> Tensor:
        return (grad_y - x * ((grad_y * x).sum(-1, keepdim=True) / norm.square())) / norm

    return [replace(peer, arrange=with_norm) for peer in pytorch(one_reduction)]


def qk_norm_rope() -> list[Contender]:
    """All are differentiable. No library fuses the two steps, so quack and Liger run their own two kernels in a row."""

    def quack(norm: Function, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *tables: Tensor) -> Any:
        rotate = pkgutil.resolve_name("quack.rotary:apply_rotary_emb")
        return [rotate(norm(x, w, eps=EPS)[None], *tables).squeeze(0) for x, w in ((q, q_weight), (k, k_weight))]

    def liger(ops: Any, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *tables: Tensor) -> Any:
        normed = (ops.LigerRMSNormFunction.apply(x, w, EPS)[None] for x, w in ((q, q_weight), (k, k_weight)))
        return [x.squeeze(0) for x in ops.LigerStridedRopeFunction.apply(*normed, *tables, None, 1)]

    def without_cat(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """Inductor masks each side of a cat, and swaps halves by an index alone."""

        def rotate(x: Tensor) -> Tensor:
            halves = x.unflatten(-1, (2, -1))
            signs = torch.arange(-1, 2, 2, device=x.device)[:, None]
            return (halves * cos[:, None, None] + halves.flip(-2) * signs * sin[:, None, None]).flatten(-2).to(x.dtype)

        return rotate(formulas.rms_norm(q, q_weight)), rotate(formulas.rms_norm(k, k_weight))

    return [
        Contender("quack", quack, "quack.rmsnorm:rmsnorm"),
        Contender("Liger", liger, _LIGER),
        Contender("Inductor without cat", without_cat, compiled=True),
        *pytorch(formulas.qk_norm_rope, partial(formulas.qk_norm_rope, norm=formulas.eager_rms_norm)),
    ]
