"""A mixture of experts in a step: the router is two launches, and the residual's sum goes with the next norm."""

import operator
from collections.abc import Collection

from torch.nn import Module

from torch_blockops.generation.examples import Examples
from torch_blockops.models import fusions
from torch_blockops.models.recognition.norms import known_norm
from torch_blockops.models.recognition.routers import ROUTERS, Router
from torch_blockops.tracing.algebra import arguments
from torch_blockops.tracing.graph import Node, users_of

_ROUTER_NAMES = "gate", "router"


def router_of(block: Module) -> Module | None:
    """The child beside `experts` that computes `route_tokens`. Its name only spares us tracing the others."""
    children = dict(block.named_children())
    found = [children[name] for name in _ROUTER_NAMES if name in children and "experts" in children]
    return next((each for each in found if ROUTERS.of(each)), None)


def fuse_router(nodes: list[Node], call: Node, router: Router, examples: Examples) -> None:
    """`call` has run the stock module on examples, which tell the weights' dtype."""
    logits, weights, _ = (call.example[at] for at in router.order)
    if logits.ndim == 2 and len(call.args) == 1 and not call.kwargs:
        # The op refuses a few settings, such as more picks than the kept groups hold.
        examples.run("a router", router.run, examples.module(call.held), call.args[0].example, weights.dtype)
        nodes.insert(nodes.index(call), module := Node("read", call.target))
        call.kind, call.target, call.args, call.held = "function", router.run, (module, *call.args, weights.dtype), None


def fuse_sums(nodes: list[Node], result: Node, outputs: Collection[Node], writers: Collection[Node]) -> None:
    """PyTorch's own addition would wait for the experts' last kernel to end, and the next product for it."""
    users = users_of(nodes, result)
    for add in [each for output in outputs for each in users.get(output, ()) if each is not None]:
        terms = arguments(add, "add")
        norm = next((each for each in users[add] if each is not None and each.kind == "module"), None)
        if terms is None or norm is None or (norm.args, norm.kwargs) != ((add,), {}) or not known_norm(norm.held):
            continue
        at = nodes.index(add)
        if all(type(each) is Node for each in terms) and not any(
            each in writers for each in nodes[at : nodes.index(norm) + 1]
        ):
            fused = Node("function", fusions.add_norm, (module := Node("read", norm.target), *terms))
            nodes[at:at] = module, fused
            for place, each in enumerate((norm, add)):
                each.kind, each.target, each.args, each.held = "function", operator.getitem, (fused, place), None
