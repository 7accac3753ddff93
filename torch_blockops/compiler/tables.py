"""Shows that a full-width table of cos or sin has one value for both members of each pair."""

from typing import Any

import torch
from torch.fx import Node

from torch_blockops._compat import KeywordArg, Match
from torch_blockops.compiler.memory import is_plain, storages
from torch_blockops.compiler.operations import CASTS, VIEWS, equal, operation, value
from torch_blockops.compiler.pairs import joined
from torch_blockops.compiler.program import Program

_VALUE_BY_VALUE = (*CASTS, "cos", "sin", "neg", "contiguous", "clone")
_JOINS = {interleaved: joined(KeywordArg("first"), KeywordArg("second"), interleaved) for interleaved in (False, True)}


def is_doubled(program: Program, table: Any, interleaved: bool) -> bool:
    while is_plain(value(table)) and value(table).ndim and not program.is_written(table):
        if _doubles(program, table, interleaved):
            return True
        table = program.passed_in.get(table) or _source_of_rows(table)
    return False


def _doubles(program: Program, node: Node, interleaved: bool) -> bool:
    if isinstance(match := _JOINS[interleaved].match(node), Match):
        return program.same(match.kwargs["first"], match.kwargs["second"]) and not program.is_written(match.nodes)
    found = operation(node)
    if found is None:
        return False
    if interleaved:
        return found.name == "repeat_interleave" and [*found.arguments.values()][1:] == [2, -1]
    return found.name in ("repeat", "tile") and equal(value(node).shape[-1:], _twice(value(found.input).shape[-1:]))


def _twice(sizes: Any) -> list[Any]:
    return [2 * size for size in sizes]


def _source_of_rows(node: Node) -> Any:
    """The input whose rows become this node's rows, with every value of a row treated alike."""
    found = operation(node)
    if found is None:
        return None
    source, *others = found.arguments.values()
    if found.name == "mul" and _is_scalar(source):
        return others[0]
    if found.name in _VALUE_BY_VALUE or (found.name in ("mul", "div") and _is_scalar(others[0])):
        return source
    before, after = value(source), value(node)
    if found.name not in VIEWS or not is_plain(before) or before.ndim == 0:
        return None
    if storages(source) == storages(node):
        same_rows = equal((before.shape[-1], before.stride(-1), after.stride(-1)), (after.shape[-1], 1, 1))
        return source if same_rows and before.dtype is after.dtype else None
    index = value(others[0]) if found.name == "getitem" else None
    looks_up_rows = is_plain(index) and index.dtype in (torch.int32, torch.int64) and before.ndim > 1  # type: ignore[union-attr]
    return source if looks_up_rows else None


def _is_scalar(argument: Any) -> bool:
    given = value(argument)
    return isinstance(given, int | float | torch.SymFloat | torch.SymInt) or (is_plain(given) and given.ndim == 0)
