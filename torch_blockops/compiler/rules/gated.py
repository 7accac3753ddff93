"""`silu(gate) * up`, and the same with the tanh GELU."""

from torch.fx import Node

from torch_blockops._compat import KeywordArg, Match
from torch_blockops.compiler.edit import Edit, attempt, require_plain_precision
from torch_blockops.compiler.operations import value
from torch_blockops.compiler.patterns import AnyOf, Op, Rounded, Widened
from torch_blockops.compiler.program import Program

_GATE, _UP = KeywordArg("gate"), KeywordArg("up")
_ACTIVATIONS = {
    "swiglu": AnyOf(Op("silu", Widened(_GATE), False), Op("mul", Op("sigmoid", Widened(_GATE)), Widened(_GATE))),
    "geglu": Op("gelu", Widened(_GATE), "tanh"),
}


def apply(program: Program) -> None:
    for name, activation in _ACTIVATIONS.items():
        for node, match in program.matches(Rounded(Op("mul", Rounded(activation), Widened(_UP)))):
            attempt(program, _rewrite, node, match, name)


def _rewrite(edit: Edit, node: Node, match: Match, name: str) -> None:
    require_plain_precision(match, value(node).dtype)
    y = edit.by_rows(node, name, [match.kwargs["gate"], match.kwargs["up"]])
    edit.replace({node: y}, match.nodes, match.args)
