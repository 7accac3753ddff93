"""`x * rsqrt(mean(x^2) + eps) * weight`, written out or as `F.rms_norm`."""

import torch
from torch.fx import Node

from torch_blockops._compat import Ignored, KeywordArg, Match, PatternExpr
from torch_blockops.compiler.edit import Edit, attempt, number, require, require_plain_precision
from torch_blockops.compiler.operations import operation, value
from torch_blockops.compiler.patterns import AnyOf, Op, Rounded, Widened, cast_from
from torch_blockops.compiler.program import Program, readers

_X, _WEIGHT, _EPS, _OFFSET_WEIGHT = map(KeywordArg, ("x", "weight", "eps", "offset_weight"))

_SQUARE = AnyOf(Op("pow", Widened(_X), 2), Op("square", Widened(_X)), Op("mul", Widened(_X), Widened(_X)))
_VARIANCE = Op("add", Rounded(Op("mean", Rounded(_SQUARE), -1, True)), _EPS)
_ROOT = Rounded(AnyOf(Op("sqrt", _VARIANCE), Op("pow", _VARIANCE, 0.5)))
_INVERSE = Rounded(
    AnyOf(Op("rsqrt", _VARIANCE), Op("pow", _VARIANCE, -0.5), Op("reciprocal", _ROOT), Op("div", 1, _ROOT))
)


def _builtin(weight: PatternExpr | None) -> PatternExpr:
    return Op("rms_norm", Widened(_X), KeywordArg("shape"), weight, _EPS)


_UNWEIGHTED = Rounded(AnyOf(Op("mul", _INVERSE, Widened(_X)), Op("div", Widened(_X), _ROOT), _builtin(None)))


def _weighted(weight: PatternExpr) -> PatternExpr:
    weight_first = Op("mul", _INVERSE, Op("mul", Widened(_X), weight))
    return Rounded(AnyOf(Op("mul", _UNWEIGHTED, weight), weight_first, _builtin(weight)))


_PATTERNS = _weighted(Rounded(Op("add", 1, Widened(_OFFSET_WEIGHT)))), _weighted(Widened(_WEIGHT)), _UNWEIGHTED
_CENTRED = Op("sub", Ignored(), Rounded(Op("mean", Ignored(), Ignored(), Ignored())))


def apply(program: Program) -> None:
    for node, match in program.matches(*_PATTERNS):
        attempt(program, _rewrite, node, match)


def _rewrite(edit: Edit, node: Node, match: Match) -> None:
    x, eps, dtype = match.kwargs["x"], match.kwargs["eps"], value(node).dtype
    weight = match.kwargs.get("offset_weight", match.kwargs.get("weight"))
    require(len(value(match.kwargs.get("shape", [-1]))) == 1, "it spans several dimensions")
    require(weight is None or torch.is_tensor(value(weight)), "its weight is a number")
    # Inductor makes one kernel of each of these, where we would leave two.
    require(not _CENTRED.match(x), "it is a layer norm")
    require(weight is not None or not _is_scaled(node), "what scales it is no plain weight")
    require_plain_precision(match, dtype)
    if eps is None:
        eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    offset = float("offset_weight" in match.kwargs)
    y = edit.by_rows(node, "rms_norm", [x], weight, number(eps), weight_offset=offset)
    edit.replace({node: y}, match.nodes, match.args)


def _is_scaled(node: Node) -> bool:
    return any(
        _is_scaled(reader) if cast_from(reader) else (found := operation(reader)) is not None and found.name == "mul"
        for reader in readers(node)
    )
