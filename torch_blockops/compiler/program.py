"""One of Dynamo's graphs, with the facts about it that the rules share."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from torch_blockops._compat import Match, PatternExpr
from torch_blockops.compiler.memory import is_plain, storages
from torch_blockops.compiler.operations import operation, value

_METADATA = ("size", "stride", "dim", "numel")


def readers(node: Node) -> list[Node]:
    """The users that need more of a tensor than its shape."""
    return [user for user in node.users if not (user.op == "call_method" and user.target in _METADATA)]


def by_output(node: Node, outputs: Any) -> dict[Node, Any]:
    """For each node that takes one of an op's outputs, the same one of `outputs`."""
    return {user: outputs[user.args[1]] for user in node.users if user.target is operator.getitem}


@dataclass
class Program:
    graph: Graph
    written: set[StorageWeakRef]
    # For the body of a checkpoint: the caller's node that each input stands for.
    passed_in: dict[Node, Node] = field(default_factory=dict)

    def matches(self, *patterns: PatternExpr) -> Iterator[tuple[Node, Match]]:
        """From the last node to the first, so that the longest match comes first. The graph may change meanwhile."""
        for node in reversed(list(self.graph.nodes)):
            for pattern in patterns:
                if readers(node) and is_plain(value(node)) and isinstance(match := pattern.match(node), Match):
                    yield node, match

    def is_written(self, nodes: Any) -> bool:
        return not self.written.isdisjoint(storages(nodes))

    def same(self, first: Any, second: Any) -> bool:
        """Whether two arguments are one, or were computed from the same things in the same way."""
        if isinstance(first, tuple | list) and isinstance(second, tuple | list):
            return len(first) == len(second) and all(map(self.same, first, second))
        if not (isinstance(first, Node) and isinstance(second, Node)) or first is second:
            return bool(first == second)
        one, other = operation(first), operation(second)
        if one is None or other is None or (one.name, [*one.arguments]) != (other.name, [*other.arguments]):
            return False
        # Autocast and the grad mode may have changed between the two.
        traits = [[getattr(value(node), name, None) for name in ("dtype", "requires_grad")] for node in (first, second)]
        return (
            traits[0] == traits[1]
            and not self.is_written([first, second, *first.all_input_nodes])
            and self.same([*one.arguments.values()], [*other.arguments.values()])
        )
