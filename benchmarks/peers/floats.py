"""Peers of the norms, SwiGLU and RoPE."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks import formulas
from benchmarks.contender import Contender
from benchmarks.formulas import EPS, ROPE_BASE
from benchmarks.peers import pytorch
from benchmarks.timing import Function

_LIGER = "liger_kernel.ops"


def rms_norm() -> list[Contender]:
    def liger(f: Function, x: Tensor, weight: Tensor) -> Any:
        return f(x, weight, EPS, 0.0, "llama", None)[0]

    return [
        Contender("FlashInfer", lambda f, x, w: f(x, w, EPS), "flashinfer.norm:rmsnorm"),
        Contender("quack", lambda f, x, w: f(x, w, eps=EPS), "quack.rmsnorm:rmsnorm"),
        Contender("Liger", liger, f"{_LIGER}.rms_norm:rms_norm_forward"),
        Contender("Liger CuTe", liger, f"{_LIGER}.cutedsl.ops.rms_norm:rms_norm_forward"),
        *pytorch(formulas.rms_norm, formulas.eager_rms_norm),
    ]


def add_rms_norm() -> list[Contender]:
    return [
        Contender(
            "FlashInfer in place",
            lambda f, x, r, w: f(x, r, w, EPS) or (x, r),
            "flashinfer.norm:fused_add_rmsnorm",
            in_place=True,
        ),
        Contender("quack", lambda f, x, r, w: f(x, w, residual=r, eps=EPS, prenorm=True), "quack.rmsnorm:rmsnorm"),
        Contender(
            "Liger",
            lambda f, x, r, w: f(x, r, w, EPS, 0.0, "llama")[:2],
            f"{_LIGER}.fused_add_rms_norm:fused_add_rms_norm_forward",
        ),
        *pytorch(formulas.add_rms_norm, formulas.eager_add_rms_norm),
    ]


def swiglu() -> list[Contender]:
    return [
        Contender("FlashInfer", lambda f, x: f(x), "flashinfer.activation:silu_and_mul"),
        Contender("Liger", lambda f, x: f(x)[1], f"{_LIGER}.swiglu:swiglu_fused_gate_up_forward"),
        *pytorch(formulas.swiglu),
    ]


def geglu() -> list[Contender]:
    return [
        Contender(
            "FlashInfer",
            lambda f, x: f(x),
            "flashinfer.activation:gelu_tanh_and_mul",
            arrange=lambda gate, up: (torch.cat((gate, up), -1),),
        ),
        Contender("Liger", lambda f, gate, up: f(gate, up)[2], f"{_LIGER}.geglu:geglu_forward"),
        *pytorch(formulas.geglu),
    ]


def rope(formula: Function, interleaved: bool) -> list[Contender]:
    def flashinfer(f: Function, q: Tensor, k: Tensor, positions: Tensor, _inv_freq: Tensor) -> Any:
        return f(q, k, positions, interleave=interleaved, rope_theta=ROPE_BASE) or (q, k)

    return [
        Contender("FlashInfer", flashinfer, "flashinfer.rope:apply_rope_pos_ids"),
        Contender("FlashInfer in place", flashinfer, "flashinfer.rope:apply_rope_pos_ids_inplace", in_place=True),
        *pytorch(formula),
    ]


def rope_table(formula: Function, interleaved: bool) -> list[Contender]:
    """quack and Liger take no positions, so the case's positions are 0, 1, 2 and so on."""
    flashinfer = Contender(
        "FlashInfer",
        lambda f, q, k, table, p: f(p, q, k, table.shape[1], table, is_neox=not interleaved) or (q, k),
        "flashinfer.rope:apply_rope_with_cos_sin_cache",
        arrange=lambda q, k, cos, sin, p: (q.flatten(1), k.flatten(1), torch.cat((cos, sin), 1), p),
    )

    def quack(name: str, in_place: bool) -> Contender:
        def call(f: Function, qk: Tensor, cos: Tensor, sin: Tensor, q: Tensor) -> Any:
            return f(qk, cos, sin, interleaved=interleaved, inplace=in_place)[0].tensor_split([q.shape[1]], 1)

        # It rotates one tensor a launch, so it gets q and k as one.
        return Contender(
            name,
            call,
            "quack.rotary:apply_rotary",
            in_place=in_place,
            arrange=lambda q, k, cos, sin, _: (torch.cat((q, k), 1)[None], cos, sin, q),
        )

    return [
        flashinfer,
        replace(flashinfer, name="FlashInfer in place", source=f"{flashinfer.source}_inplace", in_place=True),
        quack("quack", False),
        quack("quack in place", True),
        *(_liger_interleaved_rope() if interleaved else _liger_half_split_rope()),
        *pytorch(formula),
    ]


def _liger_half_split_rope() -> list[Contender]:
    def heads_first(f: Function, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        return [x.transpose(1, 2) for x in f(q[None].transpose(1, 2), k[None].transpose(1, 2), cos, sin)[:2]]

    def full_width_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, _positions: Tensor) -> tuple[Tensor, ...]:
        return q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)

    triton = Contender(
        "Liger in place", heads_first, f"{_LIGER}.rope:rope_forward", in_place=True, arrange=full_width_tables
    )
    return [
        Contender(
            "Liger",
            lambda f, q, k, cos, sin, _: f.apply(q[None], k[None], cos, sin, None, 1),
            f"{_LIGER}.rope:LigerStridedRopeFunction",
        ),
        triton,
        replace(triton, name="Liger CuTe in place", source=f"{_LIGER}.cutedsl.ops.rope:rope_forward"),
    ]


def _liger_interleaved_rope() -> list[Contender]:
    return [
        Contender(
            "Liger in place",
            lambda f, q, k, table: f(q[None], k[None], table),
            f"{_LIGER}.llama4_rope:llama4_rope_forward",
            in_place=True,
            arrange=lambda q, k, cos, sin, _: (q, k, torch.complex(cos, sin)),
        )
    ]
