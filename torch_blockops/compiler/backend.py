"""Rewrites Dynamo's graph to our ops, and hands it to Inductor.

Inductor's caches are keyed by the graph that it gets, so no cached compile outlives a change to the rules.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_blockops._compat import HigherOrderOperator, InductorBackend, may_have_tangents
from torch_blockops.compiler.memory import all_nodes, written_storages
from torch_blockops.compiler.program import Program
from torch_blockops.compiler.rules import RULES


def bodies(module: GraphModule) -> Iterator[tuple[GraphModule, dict[Node, Node]]]:
    """For each call of a checkpoint or a nested region: its graph, and what is known of that graph's inputs."""
    for node in module.graph.nodes:
        name = node.target.name() if isinstance(node.target, HigherOrderOperator) else None
        if name in ("tag_activation_checkpoint", "invoke_subgraph"):
            body: Any = module.get_submodule(node.args[0].target)
            # A nested region has several callers.
            passed = node.args[1:] if name == "tag_activation_checkpoint" else ()
            yield body, dict(zip(body.graph.find_nodes(op="placeholder"), passed, strict=False))


def rewrite(module: GraphModule) -> None:
    if not (may_have_tangents() or any(map(_differentiates, all_nodes(module)))):
        _rewrite(module, Program(module.graph, written_storages(module)))


def _differentiates(node: Node) -> bool:
    """Our ops have no forward mode, and `autograd.grad` may ask for the gradient of a step that a rule would drop."""
    name = getattr(node.target, "__name__", None)
    return node.target is torch.autograd.grad or name in ("enter_dual_level", "_enter_dual_level", "_make_dual")


def _rewrite(module: GraphModule, program: Program) -> None:
    for rule in RULES:
        rule(program)
    module.recompile()
    for body, passed_in in dict(bodies(module)).items():
        _rewrite(body, Program(body.graph, program.written, program.passed_in | passed_in))


class _Backend:
    __name__ = "blockops"

    def __init__(self) -> None:
        self._last_graphed: Any = None

    def __call__(
        self, module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
    ) -> Any:
        inductor = InductorBackend(mode, options, None)
        if inductor.config.get("triton.cudagraphs"):
            self._last_graphed = inductor
        rewrite(module)
        return inductor(module, inputs)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this, and it frees the CUDA graphs."""
        (self._last_graphed or InductorBackend(None, None, None)).reset()


backend = _Backend()
