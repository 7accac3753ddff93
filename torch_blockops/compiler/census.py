"""Counts our ops in the graphs that a call runs."""

import types
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from torch_blockops.compiler.backend import bodies, rewrite

# Counted as graphs run, since a graph that Dynamo has cached is not compiled again.
_counts: ContextVar[Counter[str]] = ContextVar("counts")


def ops_in(module: GraphModule) -> Counter[str]:
    names = [str(node.target).split(".") for node in module.graph.nodes if node.op == "call_function"]
    own = Counter(name[1] for name in names if name[0] == "blockops")
    return sum((ops_in(body) for body, _ in bodies(module)), own)


def _counting_backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    rewrite(module)
    ops = ops_in(module)

    def run(*args: Any) -> Any:
        _counts.get(Counter()).update(ops)
        return module(*args)

    return run


def _call(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def count_ops(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, int]:
    # Dynamo compiles one code object only a few times.
    call = types.FunctionType(_call.__code__.replace(), globals())
    counts: Counter[str] = Counter()
    token = _counts.set(counts)
    try:
        torch.compile(call, backend=_counting_backend, dynamic=False)(model, args, kwargs)
    finally:
        _counts.reset(token)
    return dict(sorted(counts.items()))
