"""A residual add, and the norm of its sum."""

import torch
from torch.fx import Node

from torch_blockops._compat import KeywordArg, Match
from torch_blockops.compiler.edit import Edit, attempt, require, require_learning_alike, require_plain_precision
from torch_blockops.compiler.operations import value
from torch_blockops.compiler.patterns import Op, Rounded
from torch_blockops.compiler.program import Program

_NORM = Rounded(Op("blockops.rms_norm", *map(KeywordArg, ("h", "weight", "eps", "weight_offset"))))
_SUM = Op("add", KeywordArg("first"), KeywordArg("second"))


def apply(program: Program) -> None:
    for node, norm in program.matches(_NORM):
        if isinstance(add := _SUM.match(norm.kwargs["h"]), Match):
            attempt(program, _rewrite, node, norm, add)


def _rewrite(edit: Edit, node: Node, norm: Match, add: Match) -> None:
    h, weight, eps, offset = norm.kwargs.values()
    require(all(torch.is_tensor(value(term)) for term in add.kwargs.values()), "it adds a number")
    require_plain_precision(norm, value(node).dtype)
    require_learning_alike(node, h)
    x, residual = sorted(add.kwargs.values(), key=lambda term: value(term).dtype.itemsize)
    new_y, new_h = edit.op("fused_add_rms_norm", x, residual, weight, eps, weight_offset=offset)
    edit.replace({node: new_y, h: new_h}, norm.nodes)
