"""A tensor that is quantized several times in the same way, as for q, k and v, is quantized once."""

import operator
from collections import defaultdict

from torch.fx import Node

from torch_blockops.compiler.edit import Edit, attempt, require
from torch_blockops.compiler.memory import storages
from torch_blockops.compiler.operations import Operation
from torch_blockops.compiler.program import Program, by_output
from torch_blockops.compiler.quantizers import quantizers


def apply(program: Program) -> None:
    by_input: dict[Node, list[tuple[Node, Operation]]] = defaultdict(list)
    for node, found in quantizers(program):
        twins = [earlier for earlier, other in by_input[found.input] if other == found]
        if not any(attempt(program, _rewrite, node, twin, found) for twin in twins):
            by_input[found.input].append((node, found))


def _rewrite(edit: Edit, node: Node, twin: Node, found: Operation) -> None:
    program = edit.program
    # The caller could write to one result and see the other change.
    require(storages(node).isdisjoint(storages(program.graph.output_node().args)), "the graph returns its results")
    require(not program.is_written([twin, *twin.users, *found.arguments.values()]), "a tensor is written in place")
    outputs = [edit.call(operator.getitem, twin, place) for place in (0, 1)]
    edit.replace(by_output(node, outputs), [node], [twin])
