"""Finds the ways in which RoPE is written, and reduces each to heads and a table of one angle a pair."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from torch_blockops._compat import KeywordArg, Match, PatternExpr
from torch_blockops.compiler.edit import Edit, require
from torch_blockops.compiler.memory import is_plain
from torch_blockops.compiler.operations import equal, value
from torch_blockops.compiler.pairs import Flattened, joined, member, neighbours
from torch_blockops.compiler.patterns import Op, Rounded, Widened
from torch_blockops.compiler.program import Program
from torch_blockops.compiler.tables import is_doubled

_X, _COS, _SIN, _COS_AGAIN, _SIN_AGAIN, _TURNS = map(KeywordArg, ("x", "cos", "sin", "cos2", "sin2", "turns"))


def _whole(interleaved: bool) -> PatternExpr:
    """`x * cos + rotate(x) * sin`, with tables as wide as x."""
    rotated = joined(Op("neg", member(_X, 1, interleaved)), member(_X, 0, interleaved), interleaved)
    return Rounded(Op("add", Op("mul", Rounded(rotated), _SIN), Op("mul", Widened(_X), _COS)))


def _by_member(interleaved: bool) -> PatternExpr:
    """`(u * cos - v * sin, u * sin + v * cos)`."""

    def term(which: int, table: PatternExpr) -> PatternExpr:
        return Op("mul", member(_X, which, interleaved), table)

    first, second = Op("sub", term(0, _COS), term(1, _SIN)), Op("add", term(0, _SIN_AGAIN), term(1, _COS_AGAIN))
    return Rounded(joined(Rounded(first), Rounded(second), interleaved))


_COMPLEX = Rounded(Flattened(Op("view_as_real", Op("mul", Op("view_as_complex", neighbours(_X)), _TURNS))))
_INTERLEAVED = {form(each): each for form in (_whole, _by_member) for each in (False, True)} | {_COMPLEX: True}


@dataclass(repr=False)
class Rotation:
    node: Node
    match: Match
    interleaved: bool

    def __repr__(self) -> str:
        return repr(self.node)

    @property
    def heads(self) -> Node:
        return self.match.kwargs["x"]

    @property
    def tables(self) -> list[Node]:
        return [self.match.kwargs[name] for name in ("cos", "sin", "turns") if name in self.match.kwargs]

    def half_tables(self, edit: Edit) -> list[Node]:
        """Cos and sin, with one value for each pair."""
        given, tables = self.match.kwargs, self.tables
        require(all(is_plain(value(table)) and value(table).ndim for table in tables), "a table is no tensor")
        if "turns" in given:
            require(value(tables[0]).is_complex() and not value(tables[0]).is_conj(), "its table is not complex")
            parts = edit.call(torch.view_as_real, tables[0])
            tables = [edit.call(torch.select, parts, -1, which) for which in (0, 1)]
        elif "cos2" in given:
            require(edit.program.same(tables, [given["cos2"], given["sin2"]]), "a pair turns by two angles")
        else:
            doubled = all(is_doubled(edit.program, table, self.interleaved) for table in tables)
            require(doubled, "the halves of a table cannot be shown equal")
            tables = [self._halved(edit, table) for table in tables]
        width = value(self.heads).shape[-1]
        require(all(equal(2 * value(table).shape[-1], width) for table in tables), "a table broadcasts over pairs")
        return tables

    def _halved(self, edit: Edit, table: Node) -> Node:
        if self.interleaved:
            return edit.call(operator.getitem, table, (..., slice(None, None, 2)))
        return edit.call(operator.getitem, edit.call(torch.chunk, table, 2, -1), 0)


def rotations(program: Program) -> Iterator[Rotation]:
    """From the last to the first."""
    for node, match in program.matches(*_INTERLEAVED):
        form = next(form for form in _INTERLEAVED if match.ctx.outputs == [form])
        yield Rotation(node, match, _INTERLEAVED[form])
