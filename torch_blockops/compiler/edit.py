"""Changes a graph wholly or not at all. The checks that every rewrite needs are here."""

import logging
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_symbols, free_unbacked_symbols

from torch_blockops._compat import Match, get_mutation_region_id, is_erased
from torch_blockops.compiler.memory import is_plain, tensors
from torch_blockops.compiler.operations import equal, operation, value
from torch_blockops.compiler.program import Program, readers
from torch_blockops.ops.registry import CHECKERS

_log = logging.getLogger("torch_blockops.compiler")
_INHERITED_META = ("custom", "stack_trace", "nn_module_stack", "source_fn_stack")


class Refusal(Exception):
    """The rewrite would be wrong or slower, so the graph stays as it was."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)


def attempt(program: Program, rewrite: Callable[..., None], *arguments: Any) -> bool:
    """Call `rewrite(edit, *arguments)`, which ends in `edit.replace`."""
    edit = Edit(program)
    try:
        rewrite(edit, *arguments)
    except (Refusal, GuardOnDataDependentSymNode) as refusal:
        _log.debug("%s left %s alone: %s", rewrite.__module__.rpartition(".")[2], arguments[0], refusal)
        edit.undo()
        return False
    return True


def number(argument: Any) -> float:
    """`dynamic=True` makes a module's float symbolic. This guards on its value."""
    given = value(argument)
    require(isinstance(given, int | float | torch.SymFloat), f"{argument} is no number")
    require(not free_unbacked_symbols(given), f"{argument} depends on data")
    require(not any(symbol.is_integer for symbol in free_symbols(given)), f"{argument} depends on a size")
    return float(given)


def require_learning_alike(*nodes: Node) -> None:
    """If one output of an op requires grad, all do."""
    require(len({value(node).requires_grad for node in nodes}) == 1, "only one of its results requires grad")


def require_plain_precision(match: Match, dtype: torch.dtype) -> None:
    """Our ops compute in fp32. Code that asks for more than that, or for less than its result has, means it."""
    allowed = dtype, torch.promote_types(dtype, torch.float32)
    require(all(each.dtype.to_real() in allowed for each in tensors(match.nodes)), "it computes in another dtype")


class Edit:
    def __init__(self, program: Program) -> None:
        self.program, self._added = program, list[Node]()

    def call(self, function: Callable[..., Any], *args: Any) -> Node:
        return self._add(function, function, args, {})

    def op(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Add one of our ops, and return its output or a list of them."""

        def checked(*args: Any, **kwargs: Any) -> Any:
            try:
                return CHECKERS[name](*args, **kwargs).allocate()
            except (TypeError, ValueError) as error:
                raise Refusal(error) from error

        node = self._add(getattr(torch.ops.blockops, name).default, checked, args, kwargs)
        if not isinstance(value(node), tuple):
            return node
        return [self.call(operator.getitem, node, place) for place in range(len(value(node)))]

    def permuted(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call(torch.permute, node, tuple(order))

    def unpermuted(self, node: Node, order: Sequence[int]) -> Node:
        return self.permuted(node, sorted(range(len(order)), key=order.__getitem__))

    def by_rows(self, old: Node, name: str, rows: Sequence[Node], *args: Any, **kwargs: Any) -> Node:
        """Add an op that gives contiguous rows, so that its result has the layout of `old`."""
        result = value(old)
        require(all(is_plain(value(each)) and equal(value(each).shape, result.shape) for each in rows), "it broadcasts")
        order = range(result.ndim) if result.is_contiguous() else result.dim_order()
        require(order and order[-1] == result.ndim - 1, "its rows are not dense")
        return self.unpermuted(self.op(name, *(self.permuted(each, order) for each in rows), *args, **kwargs), order)

    def replace(self, outputs: dict[Node, Node], replaced: Iterable[Node], passed: Iterable[Node] = ()) -> None:
        """Put new nodes in the place of old ones. Of the other `replaced` nodes, nothing else may read any."""
        require(outputs, "nothing reads it")
        inside = {*outputs, *replaced}
        touched = [*inside, *passed]
        outputs = {old: self._laid_out_like(old, new) for old, new in outputs.items()}
        inputs = {source for node in self._added for source in node.all_input_nodes}.difference(self._added)
        require(all(map(is_plain, tensors(touched))), "a tensor is not a plain one")
        require(all(inside.issuperset(readers(node)) for node in inside - {*outputs}), "something else reads a step")
        require(not self.program.is_written([*touched, *inputs]), "a tensor is written in place")
        last = max(outputs)
        require(all(self._in_one_mode(node, last) for node in touched), "a mode changes on the way")
        place = min([last, *(user for old in outputs for user in old.users if user not in inside)])
        require(inputs.isdisjoint(inside), "an input is one of its own steps")
        require(all(source < place for source in inputs), "a result is read before an input exists")

        for node in self._added:
            place.prepend(node)
            node.meta.update({key: last.meta[key] for key in _INHERITED_META if key in last.meta})
        for old, new in outputs.items():
            # The views that follow share the old value's memory.
            new.meta["example_value"] = value(old)
            old.replace_all_uses_with(new, lambda user: user not in inside)
        self._erase_unused([*outputs, *self._added])

    def undo(self) -> None:
        for node in reversed(self._added):
            self.program.graph.erase_node(node)

    def _add(self, target: Any, evaluate: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        given = tensors([args, kwargs])
        require(given and all(map(is_plain, given)), "an input is not a plain tensor")
        require(all(each.device.type in ("cuda", "cpu") for each in given), "it runs on another kind of device")
        with given[0].fake_mode, torch.no_grad():
            result = evaluate(*map_arg(args, value), **map_arg(kwargs, value))
        graph = self.program.graph
        with graph.inserting_before(graph.output_node()):
            node = graph.call_function(target, args, kwargs)
        node.meta["example_value"] = result
        self._added.append(node)
        return node

    def _laid_out_like(self, old: Node, new: Node) -> Node:
        """A later `view` may count on the strides."""
        before, after = value(old), value(new)
        require(before.dtype is after.dtype and equal(before.shape, after.shape), "the result's dtype or shape differs")
        dims = zip(before.shape, before.stride(), after.stride(), strict=True)
        if all(equal(size, 1) or equal(one, other) for size, one, other in dims):
            return new
        require(before.is_contiguous(), "the result's strides differ")
        return self.call(torch.ops.aten.contiguous.default, new)

    def _in_one_mode(self, first: Node, second: Node) -> bool:
        """A region ends where the grad mode or autocast changes. `custom` holds the stream."""
        one, other = ((get_mutation_region_id(node.graph, node), node.meta.get("custom")) for node in (first, second))
        return one == other

    def _erase_unused(self, nodes: list[Node]) -> None:
        while nodes:
            node = nodes.pop()
            if not (node.users or is_erased(node)) and operation(node) and not self.program.is_written(node):
                nodes += node.all_input_nodes
                self.program.graph.erase_node(node)
