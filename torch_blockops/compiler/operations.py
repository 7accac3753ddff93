"""Reads a node of Dynamo's graph as an operation, however it was spelled."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from torch_blockops._compat import OpOverload, OpOverloadPacket, schema_of

_REQUIRED = object()


class Operation(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @property
    def input(self) -> Any:
        return next(iter(self.arguments.values()))


def _takes(*required: str, **optional: Any) -> dict[str, Any]:
    return dict.fromkeys(required, _REQUIRED) | optional


# A call with any other argument, such as `alpha` or `out`, is no operation that a rule knows.
_SIGNATURES = {
    **dict.fromkeys(("add", "sub", "mul", "div"), _takes("input", "other")),
    **dict.fromkeys(("neg", "square", "sqrt", "rsqrt", "reciprocal", "sigmoid", "cos", "sin"), _takes("input")),
    **dict.fromkeys(("view_as_real", "view_as_complex"), _takes("input")),
    **dict.fromkeys(("cat", "stack"), _takes("tensors", dim=0)),
    "pow": _takes("input", "exponent"),
    "mean": _takes("input", dim=None, keepdim=False),
    "silu": _takes("input", inplace=False),
    "gelu": _takes("input", approximate="none"),
    "rms_norm": _takes("input", "normalized_shape", weight=None, eps=None),
    "repeat_interleave": _takes("input", "repeats", dim=None),
}
# The rules judge these by the tensors that go in and come out, not by their other arguments.
CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double")
RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten")
_SLICES = ("getitem", "narrow", "select", "chunk", "split", "unbind")
VIEWS = (*RESHAPES, *_SLICES, "unsqueeze", "squeeze", "transpose", "permute")
_FREE_FORM = (*CASTS, *VIEWS, "contiguous", "clone", "repeat", "tile")

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_NAMES = {name: name for name in (*_SIGNATURES, *_FREE_FORM)}
_NAMES |= {"truediv": "div", "multiply": "mul", "concat": "cat", "concatenate": "cat"}
_FUNCTIONS = {
    function: name
    for spelling, name in _NAMES.items()
    for module in (operator, torch, F)
    if callable(function := getattr(module, spelling, None)) and function is not operator.concat
}


def value(node: Any) -> Any:
    """The fake tensor or symbolic number that a node gives. A constant is its own value."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def operation(node: Any) -> Operation | None:
    """None for a node that no rule knows. Our ops are named `blockops.<name>`."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return None
    target: Any = node.target
    if isinstance(target, OpOverload | OpOverloadPacket):
        return _our_op(node, getattr(target, "default", target))
    name = (_NAMES if node.op == "call_method" else _FUNCTIONS).get(target)
    if name in _SIGNATURES:
        return _bound(node, name, _SIGNATURES[name])
    if name is None or not node.args or "out" in node.kwargs:
        return None
    return Operation(name, {str(place): each for place, each in enumerate(node.args)} | node.kwargs)


def input_of(node: Any, names: tuple[str, ...]) -> Any:
    """The node's first argument if it is one of these operations, else None."""
    found = operation(node)
    return found.input if found and found.name in names else None


def _our_op(node: Node, op: Any) -> Operation | None:
    if getattr(op, "namespace", None) != "blockops" or schema_of(op).is_mutable:
        return None
    signature = {each.name: each.default_value for each in schema_of(op).arguments}
    return _bound(node, op.name().replace("::", "."), signature)


def _bound(node: Node, name: str, signature: dict[str, Any]) -> Operation | None:
    keywords = {_NUMPY_KEYWORDS.get(keyword, keyword): each for keyword, each in node.kwargs.items()}
    arguments = signature | dict(zip(signature, node.args, strict=False)) | keywords
    if max(len(arguments), len(node.args)) > len(signature) or any(each is _REQUIRED for each in arguments.values()):
        return None
    dim = arguments.get("dim")
    if isinstance(dim, tuple | list) and len(dim) == 1:
        (dim,) = dim
    if type(dim) is int and name in _SIGNATURES and isinstance(value(node), torch.Tensor):
        arguments["dim"] = dim if dim < 0 else dim - value(node).ndim
    return Operation(name, arguments)


def equal(first: Any, second: Any) -> bool:
    """Of sizes or shapes. Symbolic ones are guarded, and those that depend on data count as unequal."""
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(equal, first, second))
    return guard_or_false(first == second)
