"""The activation between the products of stacked experts, which `transformers` calls `_apply_gate`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_blockops.models.originals import is_watched
from torch_blockops.models.recognition.confirming import miniature, require_same, trial
from torch_blockops.models.recognition.gates import ACTIVATIONS, FORMULAS, OPS
from torch_blockops.models.recognition.memory import Memory
from torch_blockops.reference.experts import clamped_swiglu
from torch_blockops.tracing.algebra import Terms, has_plain_steps
from torch_blockops.tracing.graph import Node, Untraceable, leaves
from torch_blockops.tracing.symbols import Held
from torch_blockops.tracing.tracer import Facts, Tracer, paths, stock_class

_UNKNOWN = "its activation is none of those of experts_mlp"
# Gives, for a module, the activation's module, or the op's name if a function computes it, or alpha and the limit.
_Parts = Callable[[Any], Any]


def gate_and_up(joined: Any, is_concatenated: bool) -> Any:
    if not is_concatenated:
        return joined[..., ::2], joined[..., 1::2]
    halves = joined.chunk(2, dim=-1)
    return halves[0], halves[1]


def _clamped(gate: Any, up: Any, alpha: Any, limit: Any) -> Any:
    gate, up = gate.clamp(min=None, max=limit), up.clamp(min=-limit, max=limit)
    return (up + 1) * gate * (gate * alpha).sigmoid()


def _gated(activation: Any, is_concatenated: bool, joined: Any) -> Any:
    gate, up = gate_and_up(joined, is_concatenated)
    return activation(gate) * up


def _match(tracer: Tracer, is_concatenated: bool) -> str:
    """The source of the parts."""
    nodes, result, terms = tracer.nodes, tracer.result, Terms()
    if not has_plain_steps(nodes, result):
        raise Untraceable(_UNKNOWN)

    def parted(x: Any) -> Any:
        return gate_and_up(x, is_concatenated)

    for node in nodes:
        is_of_gate = (
            node.kind == "module" and not node.kwargs and terms.equal(node.args, lambda x: parted(x)[:1], nodes[0])
        )
        if is_of_gate and terms.equal(result, lambda x, activated: activated * parted(x)[1], nodes[0], node):
            return node.target
    for op, formula in FORMULAS.items():
        if terms.equal(result, functools.partial(_gated, formula, is_concatenated), nodes[0]):
            return repr(op)
    numbers: list[Any] = [node for node in nodes if type(node.held) in (int, float)]
    numbers += [each for node in nodes for each in leaves((node.args, node.kwargs)) if type(each) is float]
    for pair in itertools.product(numbers, repeat=2):
        if terms.equal(result, lambda x, *given: _clamped(*parted(x), *given), nodes[0], *pair):
            return ", ".join(each.target if type(each) is Node else repr(each) for each in pair)
    raise Untraceable(_UNKNOWN)


def _recognize(module: Any, facts: Facts, _: None) -> _Parts:
    if not getattr(module, "has_gate", True):
        facts.add("not self.has_gate")
        raise Untraceable("it has no gate")
    if not hasattr(module, "_apply_gate"):
        # Llama 4's experts predate the interface. `nn._compat.apply_gate` states what they compute.
        facts.add("not hasattr(self, '_apply_gate') and getattr(self, 'is_concatenated', True)")
        return facts.function("self", ["return self.act_fn"])
    is_concatenated = getattr(module, "is_concatenated", True)
    facts.add(f"self.has_gate and getattr(self, 'is_concatenated', True) == {bool(is_concatenated)}")

    def run(tracer: Tracer) -> Any:
        return tracer.lower(Held(tracer, "self", module)._apply_gate(tracer.input("x")))

    sources = {_match(tracer, is_concatenated) for tracer in paths(Tracer, facts, run)}
    if len(sources) > 1:
        raise Untraceable("its activation depends on the mode, the size or the values")
    parts = facts.function("self", [f"return {sources.pop()}"])
    found = parts(module)
    op = None if type(found) is tuple else found if type(found) is str else ACTIVATIONS.of(found)
    if type(found) is not tuple and op is None:
        raise Untraceable(_UNKNOWN)
    with trial() as random:
        joined: Tensor = 8 * random(5, 64)
        gate, up = gate_and_up(joined, is_concatenated)
        ours = clamped_swiglu(gate, up, *found) if op is None else OPS[op](gate, up)
        require_same(ours, miniature(module, random)._apply_gate(joined))
    return parts


EXPERT_GATES = Memory(_recognize)


def learn_activation(experts: Any) -> str:
    """Trace a stock module's activation, so that `activation_of` knows it. Return why it is unknown, if it is."""
    finding = EXPERT_GATES.learn(experts)
    if finding.result is not None and isinstance(found := finding.result(experts), torch.nn.Module):
        ACTIVATIONS.learn(found)
    return finding.reason or ("" if activation_of(experts) else _UNKNOWN)


def activation_of(experts: Any) -> dict[str, Any] | None:
    """The keywords of `experts_mlp`. It never traces, and Dynamo can follow it."""
    parts = EXPERT_GATES.recall(experts, stock_class(experts))
    if parts is None:
        return None
    found = parts(experts)
    if type(found) is tuple:
        alpha, limit = found
        is_taken = 0 < alpha < torch.inf and 0 < limit < torch.inf
        return {"activation": "clamped_swiglu", "alpha": alpha, "limit": limit} if is_taken else None
    if type(found) is str:
        return {"activation": found}
    op = None if is_watched(found) else ACTIVATIONS.recall(found, type(found))
    return None if op is None else {"activation": op}
