"""A module that calls its children in a straight line: a gated MLP, or a layer that adds and then normalizes.

Its `forward` is written anew from the trace, with those steps fused. The children are still called as modules.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops.models import fusions
from torch_blockops.models.recognition.confirming import miniature, require_same, trial
from torch_blockops.models.recognition.gates import ACTIVATIONS, gate_at
from torch_blockops.models.recognition.memory import Memory
from torch_blockops.models.recognition.norms import NORMS
from torch_blockops.tracing import code
from torch_blockops.tracing.algebra import arguments
from torch_blockops.tracing.graph import OTHER_KEYWORDS, Node, Untraceable, ancestors, leaves, users_of
from torch_blockops.tracing.symbols import Held, Symbol
from torch_blockops.tracing.tracer import Facts, Tracer, paths, stock_class

NOTHING_TO_FUSE = "it has no gated SiLU or tanh GELU, and no add before an RMSNorm"
_ADD_NORM = "fused_add_rms_norm"


class Rewiring(NamedTuple):
    forward: Callable[..., Any]
    # The same, but its steps are told who reads their results, for FP8 and for recomputing. That takes longer.
    with_readers: Callable[..., Any]
    ops: tuple[str, ...]
    # Those that run in one module. Its children may be of other kinds than the traced module's were.
    ops_in: Callable[[Module], list[str]]


class _Tracer(Tracer):
    """The new `forward` serves all arguments, so the trace may assume nothing of them."""

    bears = ()

    def add(self, node: Node) -> Any:
        if node.kind == "star" or (node.kind == "attribute" and node.target not in ("shape", "dtype", "device", "T")):
            raise Untraceable("it takes apart a shape or an object")
        return super().add(node)

    def attribute(self, held: Held, name: str) -> Any:
        # A child that is called may change a number or a tensor between two reads.
        if type(value := super().attribute(held, name)) is Symbol:
            del self._read[f"{held.source_}.{name}"]
        return value


def _is_quiet(between: Sequence[Node], calls: bool) -> bool:
    """Whether a step can move past these."""
    return all(
        node.kind == "read" or (calls and node.kind == "module") or (node.name and not node.writes) for node in between
    )


def _is_out_of_reach(gate: Node, between: Sequence[Node]) -> bool:
    """Whether it is a new tensor that no child among these is given, and so could write to."""
    # A child without weights, such as a dropout, may return the tensor that it was given.
    is_product = gate.kind == "module" and bool([*gate.held.parameters(), *gate.held.buffers()])
    is_new = is_product or gate.name in ("add", "mul", "div", "matmul", "linear")
    return is_new and gate not in ancestors([node for node in between if node.kind == "module"])


def _kept(value: Any) -> Any:
    return value


def _read_in_time(nodes: list[Node], result: Any) -> None:
    """A read is written where it is used. If a child is called before that, its value must be kept instead."""
    users = users_of(nodes, result)
    for node in [each for each in nodes if each.kind == "read" and each.held is not None and users[each]]:
        at, last = nodes.index(node), users[node][-1]
        if any(each.kind == "module" for each in nodes[at : None if last is None else nodes.index(last)]):
            nodes.insert(at, read := Node("read", node.target))
            node.kind, node.target, node.args = "function", _kept, (read,)


def _fuse(nodes: list[Node], result: Any) -> list[tuple[str, str]]:
    """Change the nodes in place, and return each op that was put in, with the source of its child if it has one."""
    users, ops = users_of(nodes, result), []
    for node in list(nodes):
        at = nodes.index(node) if node in nodes else 0
        gate = gate_at(node, users)
        between = [each for each in nodes[nodes.index(gate.steps[0]) : at] if each not in gate.steps] if gate else []
        if gate and _is_quiet(between, _is_out_of_reach(gate.gate, between)):
            activation: Any = gate.op
            if gate.steps[0].kind == "module":
                nodes.insert(at, activation := Node("read", gate.steps[0].target))
            node.kind, node.target, node.kwargs = "function", fusions.gated, {}
            node.args = activation, gate.gate, gate.up
            nodes[:] = [each for each in nodes if each not in gate.steps]
            ops.append((gate.op, activation.target if type(activation) is Node else ""))
        elif (terms := arguments(node, "add")) and all(type(each) is Node and each.kind != "read" for each in terms):
            norm = next((each for each in users[node] if each is not None and each.kind == "module"), None)
            if norm is None or (norm.args, norm.kwargs) != ((node,), {}) or not NORMS.of(norm.held):
                continue
            if _is_quiet(nodes[at : nodes.index(norm)], False):
                residual, x = sorted(terms, key=nodes.index)
                fused = Node("function", fusions.add_norm, (module := Node("read", norm.target), x, residual))
                nodes[at:at] = module, fused
                for place, each in enumerate((norm, node)):
                    each.kind, each.target, each.args, each.kwargs = "function", operator.getitem, (fused, place), {}
                ops.append((_ADD_NORM, module.target))
    return ops


def _readers(node: Node, users: Sequence[Node | None]) -> list[tuple[Node, Any]]:
    """The children that are given this value, each with the argument's place, or none if anything else reads it."""
    calls = [each for each in dict.fromkeys(users) if each is not None and each.kind == "module"]
    found = [
        (Node("read", call.target), place)
        for call in calls
        for place, value in (*enumerate(call.args), *call.kwargs.items())
        if value is node and place != OTHER_KEYWORDS
    ]
    return found if len(found) == len(users) else []


def _name_readers(nodes: list[Node], result: Any) -> None:
    """Tell each norm and each gated activation who takes its result."""
    users = users_of(nodes, result)
    for node in list(nodes):
        is_norm = node.kind == "module" and len(node.args) == 1 and not node.kwargs and NORMS.of(node.held)
        is_first = node.name == "getitem" and type(node.args[0]) is Node and node.args[1] == 0
        step = node.args[0] if is_first and node.args[0].target is fusions.add_norm else node
        if not (is_norm or step is not node or node.target is fusions.gated):
            continue
        if readers := _readers(node, users[node]):
            nodes[:0] = [child for child, _ in readers]
            if is_norm:
                nodes.insert(0, module := Node("read", node.target))
                node.kind, node.target, node.args = "function", fusions.norm_for, (module, *node.args)
            if node.target is fusions.gated and len(readers) == 1:
                _offer_factors(nodes, node, users[node][0])
            step.args += (readers,)


def _offer_factors(nodes: list[Node], gated: Node, call: Any) -> None:
    """The one child that reads a gated activation may save its factors instead."""
    if (call.args, call.kwargs) == ((gated,), {}):
        reads = Node("read", "self"), Node("read", call.target)
        nodes[:0] = reads
        call.kind, call.target, call.args = "function", fusions.project_gated, (*reads, gated, *gated.args)


def _recognize(module: Any, facts: Facts, _: None) -> Rewiring:
    stock = facts.bind(stock_class(module), "forward")
    signature = list(inspect.signature(code.undecorated(stock)).parameters.values())[1:]
    if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.VAR_KEYWORD) for each in signature):
        raise Untraceable("its forward takes *args or arguments of only one kind")
    named = [each for each in signature if each.kind is not each.VAR_KEYWORD]
    rest = [each.name for each in signature[len(named) :]]

    def run(tracer: Tracer) -> Any:
        args = [tracer.input(each.name) for each in named]
        kwargs = {OTHER_KEYWORDS: tracer.input(rest[0])} if rest else {}
        return tracer.lower(tracer.forward(Held(tracer, "self", module), args, kwargs))

    texts = set()
    for tracer in paths(_Tracer, facts, run):
        calls = _calls(tracer.nodes, tracer.result)
        ops = _fuse(tracer.nodes, tracer.result)
        _read_in_time(tracer.nodes, tracer.result)
        plain = tuple(facts.lines(tracer.nodes, tracer.result))
        if ops:
            _name_readers(tracer.nodes, tracer.result)
        texts.add((plain, tuple(facts.lines(tracer.nodes, tracer.result))))
        if len(texts) > 1:
            raise Untraceable("its steps depend on the mode, the arguments, the sizes or the values")
    if not ops:
        # Another module of this class may have other children.
        for node in tracer.nodes:
            if node.kind == "module":
                facts.add(f"{facts.constant(_kinds)}({node.target}) == {facts.constant(_kinds(node.held))}")
        raise Untraceable(NOTHING_TO_FUSE)
    parameters = [
        each.name + ("" if each.default is each.empty else f"={facts.constant(each.default)}") for each in named
    ]
    header = ", ".join(["self", *parameters, *(f"**{name}" for name in rest)])
    forward, with_readers = (facts.function(header, lines) for lines in texts.pop())
    _confirm(module, (forward, with_readers), code.undecorated(stock), len(named), calls)
    children = facts.function("self", [f"return [{', '.join(source or 'None' for _, source in ops)}]"])

    def ops_in(module: Module) -> list[str]:
        found = (_op_with(op, child) for (op, _), child in zip(ops, children(module), strict=True))
        return [op for op in dict.fromkeys(found) if op]

    return Rewiring(code.redecorated(stock, forward), code.redecorated(stock, with_readers), tuple(dict(ops)), ops_in)


def _op_with(op: str, child: Module | None) -> str | None:
    if child is None:
        return op
    if op == _ADD_NORM:
        return op if NORMS.of(child) else None
    return ACTIVATIONS.of(child)


def _kinds(child: Module) -> tuple[bool, bool]:
    return bool(NORMS.of(child)), bool(ACTIVATIONS.of(child))


def _calls(nodes: Sequence[Node], result: Any) -> dict[Module, int | None]:
    """For each child that is called, how many results are taken from it, if it returns a tuple."""
    users, calls = users_of(nodes, result), {}
    for node in nodes:
        if node.kind == "module":
            places = [each.args[1] for each in users[node] if each is not None and each.name == "getitem"]
            calls[node.held] = max((place + 1 for place in places if type(place) is int), default=None)
    return calls


def _stub(child: Any, count: int | None, seed: float) -> Callable[..., Any]:
    """Stands for a child, which may be huge. Its result depends on which child it is, and on every tensor."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        x, *others = (each for each in leaves((args, kwargs)) if isinstance(each, Tensor))
        width = getattr(child, "out_features", x.shape[-1])
        x = x + sum(each.mean() * at for at, each in enumerate(others, 1))
        y = (x[..., torch.arange(width) % x.shape[-1]] + torch.arange(width) * seed).sin()
        return y if count is None else (y,) * count

    return forward


def _confirm(module: Any, ours: Sequence[Any], stock: Any, count: int, calls: dict[Module, int | None]) -> None:
    stubbed = [child for child in calls if not any(_kinds(child))]
    widths = [NORMS.of(child).parts(child)[0] for child in calls if NORMS.of(child)]  # type: ignore[union-attr]
    widths = [len(each) for each in widths if each is not None]
    width = (*widths, *(each.in_features for each in calls if hasattr(each, "in_features")), 32)[0]
    with trial() as random:
        copies: dict[Module, Module] = {}
        copy = miniature(module, random, copies)
        for at, child in enumerate(stubbed, 1):
            # A global module has no copy.
            if child in copies:
                vars(copies[child])["forward"] = _stub(child, calls[child], at)
        inputs = [random(2, 3, width), *(random(1) for _ in range(count - 1))]
        results = []
        for forward in (*ours, stock):
            with torch.random.fork_rng(devices=[]):
                results.append(forward(copy, *(each.clone() for each in inputs)))
        for result in results[:-1]:
            require_same(result, results[-1])


REWIRINGS = Memory(_recognize)
