"""A module that makes RoPE's tables. Our rotation reads each angle once, so a table must be shown to hold it twice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_blockops.models import originals
from torch_blockops.models.recognition.memory import Memory
from torch_blockops.models.recognition.rotations import Call, filled
from torch_blockops.tracing import code
from torch_blockops.tracing.algebra import arguments, uncast
from torch_blockops.tracing.graph import Node, ancestors, users_of
from torch_blockops.tracing.symbols import Held
from torch_blockops.tracing.tracer import Facts, Tracer, paths, stock_class, unheld

_BY_VALUE = "cos", "sin", "neg", "clone"
# None of these lets one position's angles depend on another position.
_BY_POSITION = (
    *_BY_VALUE,
    *("cat", "mul", "matmul", "expand", "transpose", "unsqueeze", "repeat_interleave", "polar", "ones_like"),
)
_OF_TYPE = "dtype", "device"


class Tables(NamedTuple):
    # The pairing, interleaved or not, whose two members get the same values. None if there is no such pairing.
    doubled: bool | None
    # Whether a position's row depends on that position alone, so that it can be looked up.
    is_by_position: bool


class _Tracer(Tracer):
    """The module still runs as it is. So it may set modes, and update its frequencies before it makes the tables."""

    bears = "none", "keywords", "handler"
    decorators = "transformers.modeling_rope_utils", "torch.utils._contextlib"

    def enter(self, node: Node) -> None:
        pass

    def call(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if code.home_of(unheld(held)) == "transformers.utils.generic" and unheld(held).__name__ == "maybe_autocast":
            return self.record("function", unheld(held), args, kwargs)
        return super().call(held, args, kwargs)


def _pairing(node: Any, written: set[Node]) -> bool | None:
    while type(node) is Node and node not in written:
        if (given := arguments(node, "cat")) and given[1] == -1 and len(given[0]) == 2:
            return False if given[0][0] is given[0][1] else None
        if given := arguments(node, "repeat_interleave"):
            return True if given[1:] == [2, -1] else None
        factors = [each for each in arguments(node, "mul") or () if not _is_number(each)]
        if len(factors) == 1:
            node = factors[0]
        elif uncast(node) is not node or (node.name in _BY_VALUE and len(node.args) == 1):
            node = node.args[0]
        else:
            break
    return None


def _is_number(value: Any) -> bool:
    return type(value.held if type(value) is Node else value) in (int, float)


def written_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Those that are written in place, directly or through what may be a view."""
    found, pending = set(), [node.args[0] for node in nodes if node.writes and node.args]
    pending += [node.kwargs["out"] for node in nodes if "out" in node.kwargs]
    while pending:
        node = pending.pop()
        if type(node) is Node and node not in found:
            found.add(node)
            pending += node.args[:1] if node.name not in ("mul", "cat", *_BY_VALUE) and node.kind != "module" else ()
    return found


def _is_by_position(tracer: Tracer) -> bool:
    users = users_of(tracer.nodes, tracer.result)
    inputs = [node for node in tracer.nodes if node.kind == "input"]
    if len(inputs) != 2 or any(each is None or each.name not in _OF_TYPE for each in users[inputs[0]]):
        return False
    for node in ancestors(tracer.result):
        if node.name == "getitem" and node.args[0].name != "shape":
            index = node.args[1] if type(node.args[1]) is tuple else (node.args[1],)
            if any(each not in (None, ..., slice(None)) for each in index):
                return False
        elif node.name == "getitem":
            if any(each is None or each.name != "expand" for each in users[node]):
                return False
        elif node.name is None:
            if node.kind not in ("input", "read"):
                return False
        elif uncast(node) is node and node.name not in (*_BY_POSITION, *_OF_TYPE, "shape"):
            return False
    return not any(node.writes for node in tracer.nodes)


def _recognize(module: Any, facts: Facts, call: Call) -> Tables:
    def run(tracer: Tracer) -> Any:
        inputs = [tracer.input(f"x{at}") for at, (_, each) in enumerate(call) if each is ...]
        return tracer.lower(tracer.forward(Held(tracer, "self", module), *filled(call, inputs)))

    pairings, is_by_position = set(), True
    for tracer in paths(_Tracer, facts, run):
        results = tracer.result if type(tracer.result) is tuple else [tracer.result]
        pairings |= {_pairing(each, written_nodes(tracer.nodes)) for each in results}
        is_by_position &= _is_by_position(tracer)
    return Tables(pairings.pop() if len(pairings) == 1 else None, is_by_position)


TABLES = Memory(_recognize)


def are_doubled(rotary: Any, call: Call, interleaved: bool) -> bool:
    """For a `forward`: it goes by what has been learned."""
    tables = TABLES.recall(rotary, stock_class(rotary), call)
    return tables is not None and tables.doubled is interleaved and originals.returns_what_its_class_does(rotary)
