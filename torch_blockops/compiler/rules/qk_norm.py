"""A norm of each head of q and of k, and then RoPE."""

from typing import Any

from torch.fx import Node

from torch_blockops._compat import tree_leaves
from torch_blockops.compiler.edit import Edit, Refusal, attempt, require
from torch_blockops.compiler.operations import Operation, operation, value
from torch_blockops.compiler.program import Program, by_output


def apply(program: Program) -> None:
    for node in list(program.graph.nodes):
        if (rope := operation(node)) and rope.name == "blockops.apply_rope_table":
            attempt(program, _rewrite, node, rope)


def _rewrite(edit: Edit, node: Node, rope: Operation) -> None:
    q, k, cos, sin, positions, interleaved = rope.arguments.values()
    replaced = [node]
    (q, q_weight, *scalars), (k, k_weight, *k_scalars) = (_before_norm(edit, heads, replaced) for heads in (q, k))
    require(scalars == k_scalars, "the norms differ in eps or offset")
    eps, offset = scalars
    arguments = q, k, q_weight, k_weight, cos, sin, positions, eps
    turned = edit.op("qk_norm_rope", *arguments, interleaved=interleaved, weight_offset=offset)
    edit.replace(by_output(node, turned), replaced)


def _before_norm(edit: Edit, node: Node, replaced: list[Node]) -> list[Any]:
    """The norm's arguments, with its input permuted as its output was."""
    order = list(range(value(node).ndim))
    while found := operation(node):
        replaced.append(node)
        source, *others = found.arguments.values()
        if found.name == "blockops.rms_norm" and order[-1] == len(order) - 1:
            return [edit.permuted(source, order), *others]
        step = _permutation(found, len(order))
        node, order = source, [step[dim] for dim in order]
    raise Refusal("no norm comes before it")


def _permutation(found: Operation, rank: int) -> list[int]:
    dims = tree_leaves([*found.arguments.values()][1:])
    require(found.name in ("permute", "transpose") and all(type(dim) is int for dim in dims), "no norm comes before it")
    dims = [dim % rank for dim in dims]
    swap = dict(zip(dims, reversed(dims), strict=True))
    return dims if found.name == "permute" else [swap.get(dim, dim) for dim in range(rank)]
