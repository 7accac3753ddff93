"""Finds our quantizers in a graph."""

from collections.abc import Iterator

from torch.fx import Node

from torch_blockops.compiler.operations import Operation, operation
from torch_blockops.compiler.program import Program
from torch_blockops.ops.formats import FORMATS

_NAMES = [f"blockops.quantize_{format.name}" for format in FORMATS]


def quantizers(program: Program) -> Iterator[tuple[Node, Operation]]:
    for node in list(program.graph.nodes):
        if node.users and (found := operation(node)) and found.name in _NAMES:
            yield node, found
