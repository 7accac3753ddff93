"""A trace is a list of nodes. This file can turn one back into a Python function."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F

# The name that stands for a forward's own `**kwargs` among the keywords of a call.
OTHER_KEYWORDS = "**"
_SPELLINGS = {"truediv": "div", "multiply": "mul", "concat": "cat", "concatenate": "cat"}
_AUGMENTED = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"
_IN_PLACE = {"setitem", *(f"i{name}" for name in _AUGMENTED)}


class Untraceable(BaseException):
    """The message says why. It is no `Exception`, so that the traced code does not catch it."""


@dataclass(eq=False)
class Node:
    """The target of a `read` or of a `module` that is called is Python source, such as `self.mlp`."""

    kind: Literal["input", "read", "module", "function", "method", "attribute", "star"]
    target: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # What was read or called, or an example of the result, where the tracer knows one.
    held: Any = None
    example: Any = None

    @property
    def name(self) -> str | None:
        """That of a tensor operation, whether it was spelled as a function, a method or an operator."""
        if self.kind in ("method", "attribute"):
            return _SPELLINGS.get(self.target, self.target)
        return _name_of(self.target) if self.kind == "function" else None

    @property
    def inputs(self) -> list["Node"]:
        return list(nodes_in((self.args, self.kwargs)))

    @property
    def writes(self) -> bool:
        name, code = self.name or "", getattr(self.target, "__code__", None)
        given = dict(zip(code.co_varnames if code else (), self.args, strict=False)) | self.kwargs
        if given.get("inplace", False) is not False:
            return True
        return name in _IN_PLACE or (name.endswith("_") and name not in ("and_", "or_")) or "out" in self.kwargs


@functools.lru_cache(1024)
def _name_of(function: Any) -> str | None:
    name = getattr(function, "__name__", "")
    if function is operator.concat or all(getattr(home, name, None) is not function for home in (operator, torch, F)):
        return None
    return _SPELLINGS.get(name, name)


def mapped(nest: Any, function: Callable[[Any], Any]) -> Any:
    kind = type(nest)
    if kind is tuple or kind is list:
        return kind([mapped(each, function) for each in nest])
    if kind is dict:
        return {name: mapped(each, function) for name, each in nest.items()}
    if kind is slice:
        return slice(*mapped((nest.start, nest.stop, nest.step), function))
    return function(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    mapped(nest, found.append)
    return found


def nodes_in(nest: Any) -> Iterator[Node]:
    return (each for each in leaves(nest) if type(each) is Node)


def ancestors(nest: Any) -> set[Node]:
    """With the given nodes themselves."""
    found, pending = set(), list(nodes_in(nest))
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.inputs
    return found


def users_of(nodes: Iterable[Node], result: Any) -> dict[Node, list[Node | None]]:
    """None stands for the trace's caller."""
    users: dict[Node, list[Node | None]] = {}
    for node in nodes:
        users[node] = []
        for source in node.inputs:
            users[source].append(node)
    for source in nodes_in(result):
        users[source].append(None)
    return users


class Source:
    """Python text, and the objects that it names."""

    def __init__(self) -> None:
        # Without a `__name__`, Dynamo reads these globals and not some module's.
        self.scope: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        kind = type(value)
        if value is None or value is ... or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return f"({value!r})" if kind in (int, float) and value < 0 else repr(value)
        name = self._names.setdefault(id(value), f"_constant{len(self._names)}")
        self.scope[name] = value
        return name

    def function(self, parameters: str, lines: Sequence[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def forward({parameters}):", *lines])
        exec(compile(text, "<blockops>", "exec"), self.scope)
        return self.scope.pop("forward")

    def lines(self, nodes: Sequence[Node], result: Any) -> list[str]:
        """Each value is dropped after its last use, as the traced code would have dropped it."""
        names = {node: node.target if node.kind in ("input", "read") else f"_{at}" for at, node in enumerate(nodes)}
        steps = [node for node in nodes if node.kind not in ("input", "read")]
        ends: dict[Node, list[str]] = {node: [] for node in steps}
        users = users_of(nodes, result)
        for node in steps:
            if (last := (users[node] or [node])[-1]) is not None:
                ends[last].append(names[node])
        lines = []
        for node in steps:
            lines.append(f"{names[node]} = {self._step(node, names)}")
            lines += [f"del {', '.join(ends[node])}"] * bool(ends[node])
        return [*lines, f"return {self._nest(result, names)}"]

    def _step(self, node: Node, names: dict[Node, str]) -> str:
        parts = [self._nest(each, names) for each in node.args]
        for name, each in node.kwargs.items():
            parts.append((name if name == OTHER_KEYWORDS else f"{name}=") + self._nest(each, names))
        if node.kind == "attribute":
            return f"{parts[0]}.{node.target}"
        if node.kind == "method":
            return f"{parts[0]}.{node.target}({', '.join(parts[1:])})"
        return f"{node.target if node.kind == 'module' else self.constant(node.target)}({', '.join(parts)})"

    def _nest(self, nest: Any, names: dict[Node, str]) -> str:
        kind = type(nest)
        if kind is tuple or kind is list:
            items = "".join(f"{self._nest(each, names)}, " for each in nest)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            items = ", ".join(f"{self.constant(name)}: {self._nest(each, names)}" for name, each in nest.items())
            return f"{{{items}}}"
        if kind is slice:
            return f"slice{self._nest((nest.start, nest.stop, nest.step), names)}"
        return names[nest] if kind is Node else self.constant(nest)
