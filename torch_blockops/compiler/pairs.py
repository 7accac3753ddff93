"""Patterns for the pairs that RoPE turns. A view is known by where it lies in its source, not by how it was taken."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_blockops._compat import MatchContext, MatchResult, PatternExpr
from torch_blockops.compiler.memory import is_plain, storages
from torch_blockops.compiler.operations import RESHAPES, VIEWS, equal, input_of, value
from torch_blockops.compiler.patterns import NO_MATCH, Op, Widened, continued

# Of a view's last dimensions, given half of its source's width: their sizes, their strides and its offset.
_Place = Callable[[Any], tuple[tuple[Any, ...], tuple[Any, ...], Any]]


class _View(PatternExpr):
    def __init__(self, heads: PatternExpr, place: _Place) -> None:
        self.heads, self.place = Widened(heads), place

    def _match(self, node: Any, ctx: MatchContext) -> MatchResult:
        view, passed = value(node), []
        while is_plain(view) and (source := input_of(node, VIEWS)):
            passed.append(node)
            node = source
            if is_plain(value(node)) and storages(node) == storages(view) and self._lies_in(view, value(node)):
                return continued(ctx, self.heads, node, passed=passed)
        return NO_MATCH

    def _lies_in(self, view: Tensor, source: Tensor) -> bool:
        if source.ndim == 0 or view.dtype is not source.dtype:
            return False
        half = source.shape[-1] // 2
        sizes, strides, offset = self.place(half)
        layout = zip(view.shape, view.stride(), (*source.stride()[:-1], *strides), strict=True)
        return (
            equal(view.shape, (*source.shape[:-1], *sizes))
            and equal((2 * half, 1), (source.shape[-1], source.stride(-1)))
            and equal(view.storage_offset(), source.storage_offset() + offset)
            and all(equal(size, 1) or equal(stride, expected) for size, stride, expected in layout)
        )


def member(heads: PatternExpr, which: int, interleaved: bool) -> PatternExpr:
    """The first or second value of every pair."""
    return Widened(_View(heads, lambda half: ((half,), (2,), which) if interleaved else ((half,), (1,), which * half)))


def neighbours(heads: PatternExpr) -> PatternExpr:
    """`[..., D]` as `[..., D/2, 2]`."""
    return Widened(_View(heads, lambda half: ((half, 2), (2, 1), 0)))


class Flattened(PatternExpr):
    """`[..., D/2, 2]` as `[..., D]`."""

    def __init__(self, pattern: PatternExpr) -> None:
        self.pattern = pattern

    def _match(self, node: Any, ctx: MatchContext) -> MatchResult:
        source = input_of(node, RESHAPES)
        before, after = value(source), value(node)
        if not (is_plain(before) and is_plain(after) and before.ndim > 1 and before.dtype is after.dtype):
            return NO_MATCH
        if not equal(after.shape, (*before.shape[:-2], 2 * before.shape[-2])):
            return NO_MATCH
        return continued(ctx, self.pattern, source, replaced=[node])


def joined(first: PatternExpr, second: PatternExpr, interleaved: bool) -> PatternExpr:
    return Flattened(Op("stack", (first, second), -1)) if interleaved else Op("cat", (first, second), -1)
