"""`fused_linear` as the four launches of a LLaMA-3-8B layer, with NVFP4 and with bf16 weights.

A case's inputs are x, then the norm's weight or the residual, and then its weights joined into one.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import checks, formulas
from benchmarks.cases import inputs as make
from benchmarks.cases.case import Case, Tensors
from benchmarks.contender import Contender, ours
from benchmarks.formats import NVFP4
from benchmarks.formulas import EPS
from benchmarks.results import CUBLAS, LAYER_WEIGHTS
from benchmarks.timing import Function

_TOKENS = 1, 16
_PACKAGE = "torch_blockops:"


def _decoded(x: Tensor, other: Tensor, *weight: Tensor) -> Tensors:
    return x, other, NVFP4().decode(*weight) if len(weight) > 1 else weight[0]


@dataclass(frozen=True)
class _Launch:
    name: str
    is_nvfp4: bool

    @property
    def _outputs(self) -> list[int]:
        qkv = [heads * make.HEAD_DIM for heads in (make.Q_HEADS, make.K_HEADS, make.K_HEADS)]
        return {"qkv": qkv, "gate-up": [make.MLP] * 2}.get(self.name, [make.HIDDEN])

    @property
    def has_norm(self) -> bool:
        """Those without a norm add the residual."""
        return self.name in ("qkv", "gate-up")

    @property
    def _is_gated(self) -> bool:
        return self.name == "gate-up"

    def inputs(self, tokens: int) -> Tensors:
        outputs, width = sum(self._outputs), make.MLP if self.name == "down" else make.HIDDEN
        x, norm_weight = make.norm(tokens, width)
        other = norm_weight if self.has_norm else make.normal(tokens, outputs)
        weight = make.normal(outputs, width).mul_(width**-0.5)
        if not self.is_nvfp4:
            return x, other, weight
        global_scale = formulas.nvfp4_global_scale(weight)
        return x, other, *NVFP4().encode(weight, global_scale), global_scale

    def formula(self, *inputs: Tensor) -> Tensor:
        x, other, weight = _decoded(*inputs)
        if not self.has_norm:
            return F.linear(x, weight) + other
        y = F.linear(formulas.rms_norm(x, other), weight)
        return formulas.swiglu(y) if self._is_gated else y

    def check(self, outputs: Tensors, inputs: Tensors) -> None:
        checks.check_floats([torch.cat(outputs, -1)], [self.formula(*inputs)])

    def _apart(self, joined: Tensors) -> list[Tensors]:
        """Each weight's own tensors, as views."""
        parts = zip(*(tensor.split(self._outputs) for tensor in joined[:2]), strict=True)
        return [(*part, *joined[2:]) for part in parts]

    def fused(self, op: Function, x: Tensor, other: Tensor, *joined: Tensor) -> Any:
        lists = map(list, zip(*self._apart(joined), strict=True))
        if not self.has_norm:
            return op(x, *lists, residual=other)
        return op(x, *lists, norm_weight=other, eps=EPS, activation="swiglu" if self._is_gated else None)

    def _unfused(self, ops: Any, x: Tensor, other: Tensor, weights: list[Tensors]) -> Any:
        x = ops.rms_norm(x, other, EPS) if self.has_norm else x
        products = [(ops.nvfp4_linear if len(weight) > 1 else F.linear)(x, *weight) for weight in weights]
        if self._is_gated:
            return ops.swiglu(*(products if len(products) > 1 else products[0].chunk(2, -1)))
        return products if self.has_norm else products[0] + other

    def unfused(self, ops: Any, x: Tensor, other: Tensor, *joined: Tensor) -> Any:
        return self._unfused(ops, x, other, self._apart(joined))

    def unfused_on_joined(self, ops: Any, x: Tensor, other: Tensor, *joined: Tensor) -> Any:
        return self._unfused(ops, x, other, [joined])

    def cublas(self, ops: Any, x: Tensor, other: Tensor, weight: Tensor) -> Any:
        """In place, cuBLAS adds the residual in the product's own launch."""
        return self.unfused_on_joined(ops, x, other, weight) if self.has_norm else other.addmm_(x, weight.T)


def _case(launch: _Launch) -> Case:
    peers = [
        Contender("unfused", launch.unfused, _PACKAGE),
        Contender(CUBLAS, launch.cublas, _PACKAGE, in_place=not launch.has_norm, arrange=_decoded),
    ]
    if launch.is_nvfp4:
        peers.append(Contender("unfused on joined weights", launch.unfused_on_joined, _PACKAGE))
    return Case(
        launch.inputs,
        launch.formula,
        [ours("fused_linear", launch.fused)],
        peers,
        variant=f"{'nvfp4' if launch.is_nvfp4 else 'bf16'}-{launch.name}",
        only_at=_TOKENS,
        is_fixed=True,
        check=launch.check,
        lingering_share=make.NVFP4_SCALE_SHARE if launch.is_nvfp4 else 1.0,
    )


CASES = [_case(_Launch(name, is_nvfp4)) for is_nvfp4 in (True, False) for name in LAYER_WEIGHTS]
