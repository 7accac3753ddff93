"""RoPE. Two rotations by the same tables, of q and of k, become one op."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from torch_blockops.compiler.edit import (
    Edit,
    Refusal,
    attempt,
    require,
    require_learning_alike,
    require_plain_precision,
)
from torch_blockops.compiler.operations import equal, value
from torch_blockops.compiler.program import Program, readers
from torch_blockops.compiler.rotations import Rotation, rotations

# By rank: the orders of dimensions that may give `[B, H, S, D]` or `[T, H, D]`.
_ORDERS: dict[int, list[tuple[int, ...]]] = {4: [(0, 1, 2, 3), (0, 2, 1, 3)], 3: [(0, 1, 2), (1, 0, 2)]}


def apply(program: Program) -> None:
    found = list(rotations(program))
    for place, last in enumerate(found):
        # A rotation is found again before each cast that ends it, and only the longest form has its heads' dtype.
        earlier = [each for each in found[place + 1 :] if each.node not in last.match.nodes and _fits(each)]
        groups = [[last]]
        if earlier and _share_tables(program, earlier[0], last):
            groups.insert(0, [earlier[0], last])
        if _fits(last):
            any(attempt(program, _rewrite, group) for group in groups)


def _fits(rotation: Rotation) -> bool:
    """It is still in the graph, and gives the dtype that it takes."""
    return bool(readers(rotation.node)) and value(rotation.node).dtype is value(rotation.heads).dtype


def _share_tables(program: Program, first: Rotation, second: Rotation) -> bool:
    return first.interleaved == second.interleaved and program.same(first.tables, second.tables)


def _rewrite(edit: Edit, group: Sequence[Rotation]) -> None:
    require_learning_alike(*(rotation.node for rotation in group))
    for rotation in group:
        require_plain_precision(rotation.match, value(rotation.node).dtype)
        require(equal(value(rotation.heads).shape, value(rotation.node).shape), "a table is larger than the heads")
    # Each has its tables checked, and the first one's are used.
    tables = [rotation.half_tables(edit) for rotation in group][0]  # noqa: RUF015
    rank = value(group[0].heads).ndim
    require(all(value(rotation.heads).ndim == rank for rotation in group), "q and k differ in rank")
    tables = [_with_rank(edit, table, rank) for table in tables]
    order = _heads_second(value(tables[0]).shape, [value(rotation.heads).shape for rotation in group])
    require(equal(value(tables[0]).shape, value(tables[1]).shape), "cos and sin differ in shape")
    cos, sin = (edit.call(torch.squeeze, table, order[1]) for table in tables)

    heads = [edit.permuted(rotation.heads, order) for rotation in group]
    if len(heads) == 1:
        heads.append(edit.call(operator.getitem, heads[0], (slice(None), slice(0))))
    turned = edit.op("apply_rope_table", *heads, cos, sin, interleaved=group[0].interleaved)
    edit.replace(
        {rotation.node: edit.unpermuted(new, order) for rotation, new in zip(group, turned, strict=False)},
        [node for rotation in group for node in rotation.match.nodes],
        [node for rotation in group for node in rotation.match.args],
    )


def _with_rank(edit: Edit, table: Node, rank: int) -> Node:
    missing = rank - value(table).ndim
    return edit.call(operator.getitem, table, (None,) * missing) if missing else table


def _heads_second(table: Sequence[int], shapes: Sequence[Sequence[int]]) -> Sequence[int]:
    """The table is the same for every head, and has a row for every token."""
    for order in _ORDERS.get(len(table), ()):
        heads, tokens = order[1], order[2 if len(table) == 4 else 0]
        if equal(table[heads], 1) and all(equal(table[tokens], shape[tokens]) for shape in shapes):
            return order
    raise Refusal("no dimension holds heads")
