"""Lp normalization of rows and of channels, and the bit-faithful L2 norm."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import formulas
from benchmarks.cases import inputs
from benchmarks.cases.case import Case
from benchmarks.cases.inputs import HEAD_DIM, HIDDEN
from benchmarks.contender import ours
from benchmarks.formulas import NORMALIZE_EPS
from benchmarks.peers import pytorch
from benchmarks.results import CONTIGUOUS, LARGE


def _lp_normalize(p: int = 2, dim: int = -1) -> Case:
    def formula(x: Tensor) -> Tensor:
        return F.normalize(x, p, dim, NORMALIZE_EPS)

    op = ours("lp_normalize", lambda op, x: op(x, p, dim, eps=NORMALIZE_EPS))
    return Case(inputs.plain, formula, [op], pytorch(formula))


def _faithful() -> Case:
    def without_an_fp32_copy(x: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return x / norm.square().to(x.dtype).sqrt()

    op = ours("l2_normalize_faithful", lambda op, x: op(x))
    peers = pytorch(formulas.l2_chain, without_an_fp32_copy)
    return Case(inputs.plain, formulas.l2_chain, [op], peers, exact=formulas.l2_chain_in_order)


def _rows(case: Case, width: int) -> Case:
    return replace(case, inputs=lambda tokens: inputs.plain(tokens, width), variant=f"width{width}")


def _channels(*shape: int) -> Case:
    case, name = _lp_normalize(dim=1), "x".join(map(str, shape))
    return replace(case, inputs=lambda layout: inputs.maps(shape, layout), variant=name, only_at=[CONTIGUOUS])


ROW_CASES = [
    *(_rows(case, width) for case in (_lp_normalize(), _faithful()) for width in (HIDDEN, HEAD_DIM)),
    replace(_lp_normalize(p=1), variant=f"width{HIDDEN}-p1", only_at=[LARGE]),
]
CHANNEL_CASES = [_channels(64, 512, 64, 64), _channels(1, 512, 38, 38)]
