"""Finds the norms of q and k whose results only the rotation reads, so that they can wait for it and join it.

The code between them must be one straight line. Then a single trace shows all that can happen there.
"""

import contextlib
import sys
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from torch.nn import Module

from torch_blockops.tracing import code
from torch_blockops.tracing.graph import Node, Untraceable, ancestors, leaves, users_of
from torch_blockops.tracing.symbols import Held, Symbol
from torch_blockops.tracing.tracer import Facts, Tracer


class _Tracer(Tracer):
    """It stops at the call of the rotation, and keeps what the `forward` then holds."""

    bears = "none", "keywords", "identity"

    def __init__(self, rotation: Any) -> None:
        super().__init__(Facts())
        self._rotation = rotation
        self.heads: Sequence[Any] = ()
        self.other_arguments: Any = ()
        self.offset = 0
        self.variables: dict[str, list[Any]] = {}

    def method(self, held: Held, name: str) -> NoReturn:
        raise Untraceable("it calls a method, which may branch")

    def call_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> NoReturn:
        if function is self._rotation:
            # Those of this method, of `call` and of the stand-in lie between.
            caller = sys._getframe(3)
            self.heads, self.other_arguments = self.lower(tuple(args[:2])), self.lower((tuple(args[2:]), kwargs))
            self.offset = caller.f_lasti
            self.variables = {name: list(map(_origin, leaves(each))) for name, each in caller.f_locals.items()}
        raise Untraceable("it calls a function")


def _origin(value: Any) -> Any:
    return value.node_ if type(value) is Symbol else value.source_ if type(value) is Held else None


def _steps_from_norm(heads: Any) -> list[Node]:
    """The norm's call, and the swap of tokens and heads if one follows. Empty if these heads are made otherwise."""
    if type(heads) is not Node or heads.kwargs:
        return []
    if heads.kind == "method" and heads.name == "transpose" and heads.args[1:] in ((1, 2), (2, 1)):
        return [*steps, heads] if len(steps := _steps_from_norm(heads.args[0])) == 1 else []
    return [heads] if heads.kind == "module" and [type(each) for each in heads.args] == [Node] else []


def _input_lasts(norm: Node, later: Sequence[Node]) -> bool:
    """Whether none of these nodes can write to the norm's input. A child could, if it were given that product."""
    source = norm.args[0]
    while source.kind != "module" and source.inputs:
        source = source.inputs[0]
    is_product = source.kind == "module" and bool([*source.held.parameters(), *source.held.buffers()])
    are_quiet = all(node.kind in ("read", "module", "star") or (node.name and not node.writes) for node in later)
    return is_product and are_quiet and source not in ancestors([node for node in later if node.kind == "module"])


def _can_wait(tracer: _Tracer, chains: Sequence[list[Node]], rebound: Sequence[str]) -> bool:
    nodes, norms, steps = tracer.nodes, [chain[0] for chain in chains], [step for chain in chains for step in chain]
    users = users_of(nodes, (tracer.heads, tracer.other_arguments))
    kept = {each for name, held in tracer.variables.items() if name not in rebound for each in held}
    return (
        all(len(users[step]) == 1 for step in steps)
        and kept.isdisjoint([*steps, *(norm.target for norm in norms)])
        and all(
            _input_lasts(norm, [each for each in nodes[nodes.index(norm) :] if each not in steps]) for norm in norms
        )
    )


def names_of_norms(module: Module, forward: types.FunctionType, rotation_name: str) -> tuple[str, ...]:
    """Those of the children that q and k last pass through, or none. They may be no norms."""
    tracer = _Tracer(code.plain_function(forward.__globals__[rotation_name]))
    count = forward.__code__.co_argcount - 1
    with contextlib.suppress(Untraceable), contextlib.closing(tracer):
        tracer.run(forward, [Held(tracer, "self", module), *(tracer.input(f"x{at}") for at in range(count))], {})
    chains = [_steps_from_norm(each) for each in tracer.heads]
    if len(chains) != 2 or not all(chains):
        return ()
    names = tuple(chain[0].target.removeprefix("self.") for chain in chains)
    line = code.straight_line(forward.__code__, names, tracer.offset)
    if line is None or [each.argval for each in line if each.opname == "LOAD_GLOBAL"] != [rotation_name]:
        return ()
    is_only_rotation = code.global_reads(forward.__code__).count(rotation_name) == 1
    rebound = code.unpacked_into(forward.__code__, tracer.offset)
    return names if is_only_rotation and _can_wait(tracer, chains, rebound) else ()
