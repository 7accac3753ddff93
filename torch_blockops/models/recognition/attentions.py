"""Finds the modules that call a rotation, by following a whole stack of layers from the module that makes the tables.

Their code is kept, since it differs from release to release. Only the rotation is replaced, in a copy of its globals,
and with it the norms of q and k where they can wait for it.
"""

import builtins
import collections
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from torch_blockops.models import deferred_norms
from torch_blockops.models.deferred_norms import Deferred
from torch_blockops.models.recognition import head_norms, tables
from torch_blockops.models.recognition.memory import Memory
from torch_blockops.models.recognition.rotations import Call, Rotation, call_of, real_call, rotation_of
from torch_blockops.tracing import code
from torch_blockops.tracing.graph import Node, Untraceable, leaves
from torch_blockops.tracing.symbols import Held, Symbol
from torch_blockops.tracing.tracer import Facts, Tracer, paths, stock_class, unheld

# The rotation's global name and its call, and then the module that makes its tables and its call, where that matters.
# An attention module holds this as `_blockops_rotation`, and so do its pickles.
Note = tuple[str, Call, Any, Call | None]
NOTE = "_blockops_rotation"


class Attention(NamedTuple):
    forward: Callable[..., Any]
    # The names of the children that stand where the norms of q and k would, if any, and the code that defers them.
    # A class is traced once, so what those children are is asked of each module.
    norms: tuple[str, ...]
    deferring: Callable[..., Any]

    def joins_norms(self, module: Module) -> bool:
        return deferred_norms.operands(module, self.norms) is not None


class _Use(NamedTuple):
    module: Module
    place: tuple[types.CodeType, int]
    # Or else why our rotation cannot serve.
    note: Note | str


class _Tracer(Tracer):
    """It only follows values from call to call. So whatever it cannot enter is one more node."""

    bears = "none", "keywords", "handler", "identity", "effect"

    def __init__(self, facts: Facts, choices: Sequence[bool]) -> None:
        super().__init__(facts, choices)
        self.uses: list[tuple[_Use, list[Node]]] = []
        self._entered: list[Module] = []
        self._answers: dict[tuple[Any, int], bool] = {}

    def is_symbolic(self, source: str, value: Any) -> bool:
        return False

    def lower_one(self, value: Any) -> Any:
        return value.node_ if type(value) is Symbol else None if type(value) is Held else value

    def choose(self, frame: types.FrameType) -> bool:
        # One answer serves all layers.
        place = frame.f_code, frame.f_lasti
        if place not in self._answers:
            self._answers[place] = super().choose(frame)
        return self._answers[place]

    def enter(self, node: Node) -> None:
        pass

    def call_unknown(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.record("function", None, args, kwargs)

    def call_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rotation = rotation_of(function, call := call_of(args, kwargs), self.facts)
        result = self.call_unknown(function, args, kwargs)
        if rotation is None or call is None:
            return result
        # Those of this method, of `call` and of the stand-in lie between.
        caller, module = sys._getframe(3), self._entered[-1]
        forward = code.undecorated(stock_class(module).forward)
        scope = forward.__globals__
        names = {
            name for name in code.global_reads(forward.__code__) if code.plain_function(scope.get(name)) is function
        }
        given = [each.node_ for each in (*args, *kwargs.values()) if type(each) is Symbol][rotation.count :]
        note: Note | str = "its forward does not call the rotation by name"
        if caller.f_code is forward.__code__ and len(names) == 1:
            note = _note(names.pop(), call, rotation, given)
        self.uses.append((_Use(module, (caller.f_code, caller.f_lasti), note), given))
        return (result[0], result[1]) if rotation.count == 2 else result

    def call_module(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        module = unheld(held)
        if sum(type(each) is Symbol for each in leaves((args, kwargs))) > 1 and next(module.children(), None):
            try:
                return self.forward(held, args, kwargs)
            except Untraceable:
                pass
        return self.record("module", held.source_, args, kwargs, (module, call_of(args, kwargs)))

    def forward(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._entered.append(unheld(held))
        try:
            return super().forward(held, args, kwargs)
        finally:
            self._entered.pop()


def table_source(given: Sequence[Node]) -> Node | None:
    """The call of a module whose results these two tables are."""
    cos, sin = given[:2]
    if cos.name == sin.name == "getitem" and cos.args[0] is sin.args[0] and (cos.args[1], sin.args[1]) == (0, 1):
        return cos.args[0] if cos.args[0].kind == "module" else None
    return None


def _note(name: str, call: Call, rotation: Rotation, given: Sequence[Node]) -> Note | str:
    if rotation.table != "twice":
        return name, call, None, None
    source = table_source(given)
    rotary, rotary_call = (None, None) if source is None else source.held
    if rotary_call is None or tables.TABLES.of(rotary, rotary_call) is None:
        return "its tables of cos and sin do not come straight from a module that can be traced"
    if not tables.are_doubled(rotary, rotary_call, rotation.interleaved):
        return "its tables of cos and sin cannot be shown to hold each angle twice"
    return name, call, rotary, rotary_call


def notes_in(owner: Module) -> dict[Module, Note | str]:
    """For each module below a stack's owner that rotates: its note, or why it must be left."""

    def run(tracer: _Tracer) -> None:
        forward = code.undecorated(stock_class(owner).forward)
        required = max(forward.__code__.co_argcount - len(forward.__defaults__ or ()) - 1, 1)
        try:
            tracer.forward(Held(tracer, "self", owner), [tracer.input(f"x{at}") for at in range(required)], {})
        except Untraceable:
            # Such as a check of the arguments. What was seen until then still counts.
            return

    notes: dict[Module, list[Note | str]] = collections.defaultdict(list)
    places: dict[types.CodeType, set[int]] = collections.defaultdict(set)
    try:
        for tracer in paths(_Tracer, Facts(), run):
            written = tables.written_nodes(tracer.nodes)
            for use, given in tracer.uses:
                is_changed = written.intersection([*given, *(each for table in given for each in table.inputs)])
                notes[use.module].append("its tables are written in place" if is_changed else use.note)
                places[use.place[0]].add(use.place[1])
    except Untraceable as refusal:
        return dict.fromkeys(notes, str(refusal))

    def agreed(module: Module, first: Note | str, *others: Note | str) -> Note | str:
        if isinstance(first, str) or any(each != first for each in others):
            return next((each for each in (first, *others) if isinstance(each, str)), "it rotates in several ways")
        forward = code.undecorated(stock_class(module).forward).__code__
        is_whole = code.global_reads(forward).count(first[0]) == len(places[forward])
        return first if is_whole or first[2] is None else "it also rotates on a path that was not traced"

    return {module: agreed(module, *each) for module, each in notes.items()}


def _stand_in(rotation: Rotation, call: Call, stock: Any, norms: tuple[str, ...]) -> Callable[..., Any]:
    is_all_tensors = call == tuple(enumerate([...] * len(call)))

    def tensors_for_our_op(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """Empty if only the stock rotation can take this call."""
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        is_usual = is_all_tensors and not kwargs and len(tensors) == len(args) == len(call)
        is_as_traced = is_usual or real_call(args, kwargs) == call
        return tensors if is_as_traced and rotation.fits(tensors) and rotation.reads_all_of(tensors) else []

    def rotate(*args: Any, **kwargs: Any) -> Any:
        tensors = tensors_for_our_op(args, kwargs)
        return rotation.apply(*tensors) if tensors else stock(*args, **kwargs)

    def normalize_and_rotate(q: Deferred, k: Deferred, /, *args: Any, **kwargs: Any) -> Any:
        op = deferred_norms.fused_op(norms, q, k)
        if op is not None:
            tensors = tensors_for_our_op((q.arranged(q.x), k.arranged(k.x), *args), kwargs)
            if tensors:
                return rotation.apply(*tensors, op=op)
        of_q, of_k = getattr(q.owner, norms[0]), getattr(k.owner, norms[1])
        return rotate(q.arranged(of_q(q.x)), k.arranged(of_k(k.x)), *args, **kwargs)

    return normalize_and_rotate if norms else rotate


def _bind_globals(function: Any, facts: Facts) -> None:
    """A copy of the globals serves only while the function would read the same there, and if it writes none."""
    names, scope = set(code.global_reads(function.__code__)), function.__globals__
    if effect := code.blind_spots(function.__code__).get("effect"):
        raise Untraceable(effect)
    if "globals" in names:
        raise Untraceable("it calls globals")
    for name in names:
        if name in scope:
            facts.bind_global(scope, name)
        elif not hasattr(builtins, name):
            facts.add(f"{name!r} not in {facts.constant(scope)}")


def _recognize(module: Any, facts: Facts, _: None) -> Attention:
    stock = facts.bind(stock_class(module), "forward")
    name, call = getattr(module, NOTE)[:2]
    facts.add(f"self.{NOTE}[0] == {name!r} and self.{NOTE}[1] == {facts.constant(call)}")
    inner = code.undecorated(stock)
    _bind_globals(inner, facts)
    function = inner.__globals__.get(name)
    rotation = rotation_of(function, call, facts)
    if rotation is None:
        raise Untraceable(f"{name} is no rotation that we know")
    if rotation.table == "twice":
        facts.add(f"{facts.constant(tables.are_doubled)}(self.{NOTE}[2], self.{NOTE}[3], {rotation.interleaved})")
    # Given a module's name, Dynamo would read that module's globals instead.
    scope = {key: each for key, each in inner.__globals__.items() if key != "__name__"}

    def deferring(names: tuple[str, ...]) -> Callable[..., Any]:
        forward = code.copy_of(inner, scope | {name: _stand_in(rotation, call, function, names)}, inner.__closure__)
        forward.__code__ = deferred_norms.deferring(forward.__code__, names)
        return code.redecorated(stock, forward)

    norms = head_norms.names_of_norms(module, inner, name) if rotation.count == 2 else ()
    return Attention(deferring(()), norms, deferring(norms))


ATTENTIONS = Memory(_recognize)
