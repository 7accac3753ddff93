"""Pieces for Inductor's pattern matcher that suit Dynamo's graphs.

A match's `nodes` are the arithmetic that a rewrite replaces. Its `args` are the casts and views that it looked through
to reach its inputs, which others may read too. A pattern object that occurs twice must match the same node.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_blockops._compat import FailedMatch, Match, MatchContext, MatchResult, PatternExpr
from torch_blockops.compiler.memory import is_plain
from torch_blockops.compiler.operations import CASTS, input_of, operation, value

NO_MATCH = FailedMatch("no match")


def _first(ctx: MatchContext, attempts: Iterable[Callable[[], MatchResult]]) -> MatchResult:
    bound = dict(ctx.pattern_to_node)
    for attempt in attempts:
        if match := attempt():
            return match
        ctx.pattern_to_node = dict(bound)
    return NO_MATCH


def continued(
    ctx: MatchContext, pattern: PatternExpr, node: Any, replaced: Sequence[Node] = (), passed: Sequence[Node] = ()
) -> MatchResult:
    """Match `pattern` at `node`, and note the nodes on the way to it."""
    match = ctx.match(pattern, node)
    if isinstance(match, Match):
        match.nodes.extend(replaced)
        match.args.extend(passed)
    return match


class AnyOf(PatternExpr):
    def __init__(self, *choices: PatternExpr) -> None:
        self.choices = choices

    def _match(self, node: Any, ctx: MatchContext) -> MatchResult:
        return _first(ctx, (functools.partial(ctx.match, choice, node) for choice in self.choices))


class Op(PatternExpr):
    """An operation with all its arguments: patterns, tuples of them, or constants.

    Sums and products match in either order. The first order that fits is kept, so name the more telling operand first.
    """

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments

    def _match(self, node: Any, ctx: MatchContext) -> MatchResult:
        found = operation(node)
        if found is None or found.name != self.name:
            return NO_MATCH
        given = tuple(found.arguments.values())
        orders = (given, given[::-1]) if self.name in ("add", "mul") else (given,)
        match = _first(ctx, (functools.partial(self._match_each, ctx, self.arguments, order) for order in orders))
        if isinstance(match, Match):
            match.nodes.append(node)
        return match

    def _match_each(self, ctx: MatchContext, expected: Any, given: Any) -> MatchResult:
        if isinstance(expected, PatternExpr):
            return ctx.match(expected, given)
        match = Match(ctx, self)
        if not isinstance(expected, tuple):
            return match if expected == given else NO_MATCH
        if not isinstance(given, tuple | list) or len(given) != len(expected):
            return NO_MATCH
        for pair in zip(expected, given, strict=True):
            if not isinstance(part := self._match_each(ctx, *pair), Match):
                return NO_MATCH
            match.extend(part)
        return match


def cast_from(node: Any) -> Node | None:
    """The input of a cast between float dtypes on one device."""
    source = input_of(node, CASTS)
    ends = value(source), value(node)
    if all(is_plain(end) and end.is_floating_point() for end in ends) and ends[0].device == ends[1].device:
        return source
    return None


class Rounded(PatternExpr):
    """The pattern, followed by any casts."""

    def __init__(self, pattern: PatternExpr) -> None:
        self.pattern = pattern

    def _match(self, node: Any, ctx: MatchContext) -> MatchResult:
        casts = []
        while source := cast_from(node):
            casts.append(node)
            node = source
        return continued(ctx, self.pattern, node, replaced=casts)


class Widened(PatternExpr):
    """An input, followed by any casts that keep its values."""

    def __init__(self, pattern: PatternExpr) -> None:
        self.pattern = pattern

    def _match(self, node: Any, ctx: MatchContext) -> MatchResult:
        casts = []
        while (source := cast_from(node)) and _holds(value(node).dtype, value(source).dtype):
            casts.append(node)
            node = source
        return continued(ctx, self.pattern, node, passed=casts)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide is narrow or wide.itemsize > narrow.itemsize > 1
