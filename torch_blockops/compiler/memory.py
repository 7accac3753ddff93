"""Which tensors of a graph share memory, and which are written in place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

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
        changed = [each for each in tensors(node) if is_plain(each) and (each.is_inference() or each._version > 0)]
        written |= storages(changed)
        if _may_write_unseen(node):
            written |= storages([node.args, node.kwargs])
    return written


def _may_write_unseen(node: Node) -> bool:
    """Tracing a custom op or a Triton kernel need not advance the versions of the tensors that it writes."""
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        return any(schema.is_mutable for schema in node.target._schemas.values())
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.is_mutable
    return isinstance(node.target, torch._ops.HigherOrderOperator) and "mutation" in node.target.name()
