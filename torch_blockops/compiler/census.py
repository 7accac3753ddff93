"""Counts our ops in the graphs that a call runs."""

import functools
import types
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torch_blockops._compat import dynamo_config, register_bytecode_hook, remove_from_cache
from torch_blockops.compiler.backend import bodies, rewrite


def ops_in(module: GraphModule) -> Counter[str]:
    names = [str(node.target).split(".") for node in module.graph.nodes if node.op == "call_function"]
    own = Counter(name[1] for name in names if name[0] == "blockops")
    functions = [node for node in module.graph.nodes if str(node.target) == "autograd_function_apply"]
    inner: list[Any] = [module.get_submodule(node.args[0].target) for node in functions]
    return sum(map(ops_in, [*inner, *(body for body, _ in bodies(module))]), own)


def count_ops(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    traced: list[types.CodeType] = []

    def run(module: GraphModule, ops: Counter[str], *inputs: Any) -> Any:
        counts.update(ops)
        return module(*inputs)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        rewrite(module)
        # After a graph break, one graph may serve every layer.
        return functools.partial(run, module, ops_in(module))

    # Dynamo compiles a frame only a few times, and then runs it eagerly. These compiles must neither meet that limit
    # nor count against it later.
    unlimited = dynamo_config.patch(recompile_limit=2**16, accumulated_recompile_limit=2**16)
    with unlimited, register_bytecode_hook(lambda code, _: traced.append(code)):
        try:
            torch.compile(lambda: model(*args, **kwargs), backend=backend, dynamic=False)()
        finally:
            for code in traced:
                remove_from_cache(code)
    return dict(sorted(counts.items()))
