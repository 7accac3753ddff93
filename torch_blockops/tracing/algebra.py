"""Reduces a node to a term that all spellings of the same arithmetic share. Equal terms prove equal functions.

Casts are left out of terms, and `has_plain_steps` vouches for them.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from torch_blockops.tracing.graph import Node, Untraceable, ancestors, mapped
from torch_blockops.tracing.symbols import Symbol
from torch_blockops.tracing.tracer import Facts, Tracer

_CASTS = "float", "to", "type", "type_as", "contiguous"
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
_REQUIRED = object()
# The arguments after the first, with their defaults.
_SIGNATURES: dict[str, dict[str, Any]] = {
    **{name: {"other": _REQUIRED} for name in ("add", "sub", "mul", "div", "matmul")},
    **{name: {} for name in (*_POWERS, "neg", "sigmoid", "tanh")},
    **{name: {"dim": 0} for name in ("cat", "stack")},
    **{name: {"dim": None, "keepdim": False} for name in ("mean", "max", "sum")},
    "pow": {"exponent": _REQUIRED},
    "chunk": {"chunks": _REQUIRED, "dim": 0},
    "flatten": {"start_dim": 0, "end_dim": -1},
    "gather": {"dim": _REQUIRED, "index": _REQUIRED},
    "gelu": {"approximate": "none"},
    "linear": {"weight": _REQUIRED, "bias": None},
    "repeat_interleave": {"repeats": _REQUIRED, "dim": None},
    "rms_norm": {"normalized_shape": _REQUIRED, "weight": None, "eps": None},
    "silu": {"inplace": False},
    "size": {"dim": None},
    "softmax": {"dim": None, "dtype": None},
    "topk": {"k": _REQUIRED, "dim": -1, "largest": True, "sorted": True},
    "unsqueeze": {"dim": _REQUIRED},
}
_QUESTIONS = "shape", "size", "dim", "ndim", "dtype", "device", "getitem", "eq", "ne", "lt", "le", "gt", "ge"


def arguments(node: Any, name: str) -> list[Any] | None:
    """All the arguments in order, if the node is this operation and has no others."""
    if type(node) is not Node or node.name != name or not 1 <= len(node.args) <= len(_SIGNATURES[name]) + 1:
        return None
    signature = _SIGNATURES[name]
    given = signature | dict(zip(signature, node.args[1:], strict=False)) | node.kwargs
    if len(given) > len(signature) or any(each is _REQUIRED for each in given.values()):
        return None
    if type(given.get("dim")) in (tuple, list) and len(given["dim"]) == 1:
        given["dim"] = given["dim"][0]
    return [node.args[0], *given.values()]


def uncast(node: Any) -> Any:
    while type(node) is Node and node.kind == "method" and node.name in _CASTS:
        node = node.args[0]
    return node


def has_plain_steps(nodes: Iterable[Node], result: Any) -> bool:
    """Each cast is to fp32 or to a dtype that came in, and whatever the result does not need merely asks a question."""
    needed = ancestors(result)
    for node in nodes:
        if node not in needed and node.kind not in ("input", "read") and node.name not in (*_QUESTIONS, *_CASTS):
            return False
        targets = (*node.args[1:], *node.kwargs.values()) if uncast(node) is not node else ()
        targets += ((arguments(node, "softmax") or [None])[-1] or torch.float32,)
        if not all(each is torch.float32 or _is_given_dtype(each) for each in targets):
            return False
    return True


def _is_given_dtype(node: Any) -> bool:
    return type(node) is Node and node.name != "device"


def require_one_dtype(tracers: Sequence[Tracer]) -> None:
    """Of the results of all paths. A trial tries each dtype, but only one mode and a few sizes."""
    questions = [each for tracer in tracers for each in tracer.questions]
    if not all(map(_compares_dtypes, questions)) and len({_dtype_sources(each.result) for each in tracers}) > 1:
        raise Untraceable("its result's dtype depends on the mode, the size or the values")


def _compares_dtypes(node: Node) -> bool:
    return node.name in ("eq", "ne") and all(each.name == "dtype" for each in node.inputs)


def _dtype_sources(value: Any) -> frozenset[Any]:
    """The given tensors and the constants whose dtypes, promoted, are this value's."""
    if type(value) in (tuple, list):
        return frozenset((at, each) for at, item in enumerate(value) for each in _dtype_sources(item))
    if type(value) is not Node:
        return frozenset([value] if isinstance(value, torch.dtype) else [])
    if value.kind in ("input", "read"):
        return frozenset([] if type(value.held) in (int, float) else [value.target])
    if value.name in ("shape", "size"):
        return frozenset()
    given: Sequence[Any] = value.inputs
    if uncast(value) is not value and value.name != "contiguous":
        given = [torch.float32] if value.name == "float" else [*value.args[1:], *value.kwargs.values()]
    return frozenset().union(*map(_dtype_sources, given))


def _product(*factors: tuple[Any, Any]) -> Hashable:
    """Of bases and their exponents. Nothing cancels, since `x / x` is not 1 everywhere."""
    coefficient, powers = 1, collections.Counter[Any]()
    for base, exponent in factors:
        is_whole = exponent == int(exponent)
        if type(base) in (int, float) and base and is_whole:
            coefficient *= base**exponent
        elif type(base) is tuple and base[0] == "*" and is_whole:
            coefficient *= base[1] ** exponent
            for (inner, _), power in base[2]:
                powers[inner, power * exponent > 0] += power * exponent
        else:
            powers[base, exponent > 0] += exponent
    if coefficient == 1 and list(powers.values()) == [1]:
        return next(iter(powers))[0]
    # Constants such as sqrt(2 / pi) are written with various numbers of digits.
    return "*", float(f"{coefficient:.7g}"), frozenset(powers.items())


def _sum(*terms: Any) -> Hashable:
    return "+", frozenset(collections.Counter(terms).items())


def _times(*factors: Any) -> Hashable:
    return _product(*((each, 1) for each in factors))


class Terms:
    def __init__(self) -> None:
        self._known: dict[Node, Hashable] = {}
        self._scratch = Tracer(Facts())

    def equal(self, node: Any, formula: Callable[..., Any], *given: Any) -> bool:
        """Whether `node` is `formula(*given)`."""
        symbols = mapped(given, lambda each: Symbol(self._scratch, each) if type(each) is Node else each)
        return self.of(node) == self.of(self._scratch.lower(formula(*symbols)))

    def of(self, nest: Any) -> Any:
        if type(nest) in (tuple, list):
            return "items", *map(self.of, nest)
        if type(nest) is slice:
            return "slice", self.of(nest.start) or None, self.of(nest.stop), self.of(nest.step)
        if type(nest) is not Node:
            return nest
        if nest not in self._known:
            self._known[nest] = self._reduce(nest)
        return self._known[nest]

    def _reduce(self, node: Node) -> Hashable:
        name = node.name
        # A cast's dtype is not its input's, but only casts and branches ask for it.
        if uncast(node) is not node:
            return self.of(uncast(node))
        if name in _SIGNATURES and (given := arguments(node, name)) is not None:
            return self._operation(name, *map(self.of, given))
        if name == "getitem":
            return self._item(*map(self.of, node.args))
        if name is None and node.kind != "star":
            return node
        return "call", name, self.of(node.args), self.of(sorted(node.kwargs.items()))

    def _item(self, whole: Any, index: Any) -> Hashable:
        if type(whole) is tuple and whole[0] == "chunk" and whole[2:] == (2, -1) and index in (0, 1):
            half = "call", "floordiv", ("items", self._item(self._shape(whole[1]), -1), 2), ("items",)
            whole, index = (
                whole[1],
                ("items", ..., ("slice", half, None, None) if index else ("slice", None, half, None)),
            )
        return "getitem", whole, index

    def _shape(self, x: Any) -> Hashable:
        return "call", "shape", ("items", x), ("items",)

    def _operation(self, name: str, x: Any, *others: Any) -> Hashable:
        if name in ("add", "sub"):
            return _sum(x, others[0] if name == "add" else _times(-1, others[0]))
        if name in ("mul", "div"):
            return _product((x, 1), (others[0], 1 if name == "mul" else -1))
        if name == "neg":
            return _times(-1, x)
        if name in _POWERS or (name == "pow" and type(others[0]) in (int, float) and math.isfinite(others[0])):
            return _product((x, _POWERS.get(name) or others[0]))
        if name == "silu" and others == (False,):
            return _times(x, ("sigmoid", x))
        if name == "gelu" and others == ("tanh",):
            inner = _times(math.sqrt(2 / math.pi), _sum(x, _times(0.044715, x, x, x)))
            return _times(0.5, x, _sum(1, ("tanh", inner)))
        if name == "rms_norm" and type(others[0]) is tuple and others[0][0] == "items" and len(others[0]) == 2:
            normalized = _product((x, 1), (_sum(("mean", _times(x, x), -1, True), others[2]), -0.5))
            return normalized if others[1] is None else _times(normalized, others[1])
        if name == "size":
            return self._shape(x) if others[0] is None else self._item(self._shape(x), others[0])
        return (name, x, others[0]) if name == "softmax" else (name, x, *others)
