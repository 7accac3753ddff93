"""`silu(gate) * up`, and the same with the tanh GELU."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch_blockops.functional.activation import geglu, swiglu
from torch_blockops.models.recognition.confirming import miniature, require_same, trial
from torch_blockops.models.recognition.memory import Memory
from torch_blockops.tracing.algebra import Terms, arguments, has_plain_steps, require_one_dtype
from torch_blockops.tracing.graph import Node, Untraceable, mapped
from torch_blockops.tracing.symbols import Held
from torch_blockops.tracing.tracer import Facts, Tracer, paths

OPS = {"swiglu": swiglu, "geglu": geglu}
FORMULAS: dict[str, Any] = {"swiglu": F.silu, "geglu": lambda x: F.gelu(x, approximate="tanh")}


def _op_of(result: Any, x: Node) -> str | None:
    terms = Terms()
    return next((name for name, formula in FORMULAS.items() if terms.equal(result, formula, x)), None)


def _recognize(module: Any, facts: Facts, _: None) -> str:
    def run(tracer: Tracer) -> Any:
        return tracer.lower(tracer.forward(Held(tracer, "self", module), [tracer.input("x")], {}))

    names, tracers = set(), list(paths(Tracer, facts, run))
    for tracer in tracers:
        names.add(name := _op_of(tracer.result, tracer.nodes[0]))
        if name is None or len(names) > 1 or not has_plain_steps(tracer.nodes, tracer.result):
            raise Untraceable("it is neither SiLU nor the tanh GELU")
    require_one_dtype(tracers)
    (name,) = names
    with trial() as random:
        gate, up = random(2, 3, 32) * 4, random(2, 3, 32)
        activation = miniature(module, random).forward
        require_same(OPS[str(name)](gate, up), activation(gate) * up)
        if activation(gate.bfloat16()).dtype is not torch.bfloat16:
            raise Untraceable("it changes its input's dtype")
    return str(name)


ACTIVATIONS = Memory(_recognize)


class Gate(NamedTuple):
    op: str
    gate: Node
    up: Node
    # The activation's nodes, of which the last gives its result.
    steps: list[Node]


def gate_at(node: Node, users: Mapping[Node, Sequence[Node | None]]) -> Gate | None:
    factors = arguments(node, "mul")
    if factors is None or any(type(each) is not Node for each in factors):
        return None
    for activated, up in (factors, factors[::-1]):
        if len(users[activated]) != 1 or not activated.inputs:
            continue
        if activated.kind == "module":
            op = ACTIVATIONS.of(activated.held) if len(activated.args) == 1 and not activated.kwargs else None
            if op is not None and up is not activated.args[0]:
                return Gate(op, activated.args[0], up, [activated])
        elif activated.name in ("silu", "gelu", "mul"):
            gate = min(activated.inputs, key=lambda each: each.name == "sigmoid")
            steps = [each for each in activated.inputs if each is not gate] + [activated]
            is_direct = all(each.inputs == [gate] and len(users[each]) == 1 for each in steps[:-1])
            if is_direct and (op := _op_of(_alone(steps, gate), _INPUT)):
                return Gate(op, gate, up, steps)
    return None


_INPUT = Node("input", "x")


def _alone(steps: Sequence[Node], gate: Node) -> Node:
    """The same steps on a fresh input, so that nothing before them is looked through."""
    copies = {gate: _INPUT}
    for step in steps:
        args, kwargs = mapped((step.args, step.kwargs), lambda each: copies[each] if type(each) is Node else each)
        copies[step] = Node(step.kind, step.target, args, kwargs)
    return copies[steps[-1]]
