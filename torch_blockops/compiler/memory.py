"""Which tensors of a graph share memory, and which are written in place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from torch_blockops._compat import (
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    schema_of,
    schemas_of,
    tree_leaves,
    version_of,
)
from torch_blockops.compiler.operations import value


def is_plain(tensor: Any) -> bool:
    """Not sparse or nested, no subclass such as DTensor, and not inside a `torch.func` transform."""
    return type(tensor) is FakeTensor and tensor.layout is torch.strided and not tensor.is_nested


def tensors(nodes: Any) -> list[Any]:
    """What a node gives, or any nest of nodes."""
    return [each for each in tree_leaves([value(node) for node in tree_leaves(nodes)]) if torch.is_tensor(each)]


def storages(nodes: Any) -> set[StorageWeakRef]:
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors(nodes) if is_plain(tensor)}


def all_nodes(module: GraphModule) -> Iterator[Node]:
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes


def written_storages(module: GraphModule) -> set[StorageWeakRef]:
    written = set()
    for node in all_nodes(module):
        changed = [each for each in tensors(node) if is_plain(each) and (each.is_inference() or version_of(each) > 0)]
        written |= storages(changed)
        if _may_write_unseen(node):
            written |= storages([node.args, node.kwargs])
    return written


def _may_write_unseen(node: Node) -> bool:
    """Tracing a custom op or a Triton kernel need not advance the versions of the tensors that it writes."""
    if isinstance(node.target, OpOverloadPacket):
        return any(schema.is_mutable for schema in schemas_of(node.target))
    if isinstance(node.target, OpOverload):
        return schema_of(node.target).is_mutable
    return isinstance(node.target, HigherOrderOperator) and "mutation" in node.target.name()
