"""Runs a function with stand-ins for its arguments, its globals and its closure.

The result is a list of nodes, and the facts about the module and its code that led to this list and no other.
"""

import builtins
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.tracing import code
from torch_blockops.tracing.graph import Node, Source, Untraceable, leaves, mapped
from torch_blockops.tracing.symbols import Held, Outputs, Symbol

_ABSENT = object()
_PLAIN = {bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.Size, torch.memory_format}
# They learn nothing of a stand-in but through its own methods.
_HARMLESS = "abs all any bool dict enumerate float int list max min range reversed set slice sorted str sum tuple zip"
_MOST_PATHS = 16


def is_plain(value: Any) -> bool:
    return all(type(each) in _PLAIN for each in leaves(list(value) if type(value) in (set, frozenset) else value))


class Facts(Source):
    """Conditions in Python, on `self` or on code that all modules share."""

    def __init__(self) -> None:
        super().__init__()
        self.conditions: dict[str, None] = {}

    def add(self, condition: str) -> None:
        self.conditions[condition] = None

    def bind(self, owner: Any, name: str) -> Any:
        """Return an attribute of a class or of a Python module, and note that it stays what it is."""
        value = getattr(owner, name)
        self.add(f"{self.constant(owner)}.{name} {'==' if type(value) in _PLAIN else 'is'} {self.constant(value)}")
        return value

    def bind_global(self, scope: dict[str, Any], name: str) -> Any:
        home = sys.modules.get(scope.get("__name__", ""))
        if home is not None and vars(home) is scope:
            return self.bind(home, name)
        self.add(f"{self.constant(scope)}[{name!r}] is {self.constant(scope[name])}")
        return scope[name]

    def test(self) -> Callable[[Any], bool]:
        tried = f"    return {' and '.join(self.conditions) or True}"
        return self.function("self", ["try:", tried, "except (AttributeError, LookupError):", "    return False"])


class _Globals(dict[str, Any]):
    def __init__(self, tracer: "Tracer", real: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": self._refuse_import})
        self._tracer, self._real = tracer, real

    def _refuse_import(self, name: str, *_: Any) -> None:
        raise Untraceable(f"it imports {name}")

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._tracer.read_global(self._real, name))


class Tracer:
    """Sizes, dtypes, `training` and a module's numbers are all symbols. A child that is called is one node."""

    # The kinds of `code.blind_spots` that would not make this tracer's conclusions wrong.
    bears: ClassVar[tuple[str, ...]] = ("none", "keywords")
    decorators: ClassVar[tuple[str, ...]] = ()

    def __init__(self, facts: Facts, choices: Sequence[bool] = ()) -> None:
        self.facts, self.choices, self.nodes = facts, list(choices), list[Node]()
        self.result: Any = None
        # What the code branched on, where the answer was a choice.
        self.questions: list[Node] = []
        self._chosen = 0
        self._scopes: dict[int, _Globals] = {}
        self._read: dict[str, Any] = {}
        self._lent: list[tuple[Any, Any]] = []

    def input(self, name: str, example: Any = None) -> Any:
        self.nodes.append(node := Node("input", name, example=example))
        return Symbol(self, node)

    def record(self, kind: Any, target: Any, args: Sequence[Any], kwargs: Any = None, held: Any = None) -> Any:
        return self.add(Node(kind, target, self.lower(tuple(args)), self.lower(dict(kwargs or {})), held))

    def add(self, node: Node) -> Any:
        self.nodes.append(node)
        return Symbol(self, node)

    def lower(self, nest: Any) -> Any:
        return mapped(nest, self.lower_one)

    def lower_one(self, value: Any) -> Any:
        if type(value) is Symbol:
            return value.node_
        if type(value) not in _PLAIN:
            raise Untraceable(f"it passes on a {type(unheld(value)).__name__}")
        return value

    def settle(self, node: Any) -> Any:
        """The value of a symbol that follows from a module's numbers, which must then stay what they are."""
        if type(node) is not Node:
            return node
        if node.kind == "read" and type(node.held) in (int, float):
            return self.assume(node.target, node.held)
        if node.kind != "function" or getattr(node.target, "__module__", None) not in ("_operator", "math"):
            raise Untraceable("it needs a tensor's values or sizes in Python")
        return node.target(*mapped(node.args, self.settle))

    def decide(self, node: Node, frame: types.FrameType) -> bool:
        """Where the code branches on a symbol, `paths` traces it again for the other answer."""
        try:
            return bool(self.settle(node))
        except Untraceable:
            self.questions.append(node)
            return self.choose(frame)

    def choose(self, frame: types.FrameType) -> bool:
        self._chosen += 1
        self.choices += [False] * (self._chosen - len(self.choices))
        return self.choices[self._chosen - 1]

    def enter(self, node: Node) -> None:
        raise Untraceable("it has a with block")

    def assume(self, source: str, value: Any) -> Any:
        relation = "is" if value is None or type(value) is bool else "=="
        self.facts.add(f"{source} {relation} {self.facts.constant(copy.deepcopy(value))}")
        self._lent.append((lent := copy.deepcopy(value), value))
        return lent

    def close(self) -> None:
        """The stand-ins refer back to the tracer, which would keep the model alive until a collection."""
        self._read.clear()
        self._scopes.clear()

    def check_effects(self) -> None:
        if not all(is_plain(lent) and lent == value for lent, value in self._lent):
            raise Untraceable("it changes a list or a dict that outlives the call")

    def is_symbolic(self, source: str, value: Any) -> bool:
        return source.endswith(".training") or (type(value) in (int, float) and source.startswith("self"))

    def lift(self, source: str, value: Any) -> Any:
        """What the traced code is given for a value that it reads."""
        if isinstance(value, Tensor) or self.is_symbolic(source, value):
            kinds = self.facts.constant(Tensor) if isinstance(value, Tensor) else "(int, float)"
            self.facts.add(f"isinstance({source}, {kinds})")
            return self.add(Node("read", source, held=value))
        if is_plain(value):
            return self.assume(source, value)
        if type(value) in (list, tuple, dict, set):
            self.facts.add(f"type({source}) is {type(value).__name__}")
        elif isinstance(value, Module) and code.plain_function(value) is value:
            self.facts.add(f"isinstance({source}, {self.facts.constant(Module)})")
        elif type(value) is functools.partial and not value.args:
            self.facts.add(f"not {source}.args")
            return functools.partial(self.lift(f"{source}.func", value.func), **self._keywords(source, value))
        elif source not in self.facts.scope:
            is_code = callable(value) and not inspect.ismethod(value)
            self.facts.add(f"{source} is {self.facts.constant(value)}" if is_code else f"{source} is not None")
        return Held(self, source, value)

    def _keywords(self, source: str, partial: Any) -> Any:
        if not is_plain(partial.keywords):
            raise Untraceable("it calls a partial function that holds objects")
        return self.assume(f"{source}.keywords", partial.keywords)

    def shared(self, value: Any) -> Any:
        return value if type(value) in _PLAIN else self.lift(self.facts.constant(value), value)

    def read_global(self, scope: dict[str, Any], name: str) -> Any:
        return self.shared(self.facts.bind_global(scope, name)) if name in scope else self._builtin(name)

    def _builtin(self, name: str) -> Any:
        value = getattr(builtins, name, None)
        if name in _HARMLESS.split() or (isinstance(value, type) and issubclass(value, Exception)):
            return value
        if name in ("getattr", "hasattr", "isinstance", "len"):
            return functools.partial(self.ask, value)
        raise Untraceable(f"it calls {name}")

    def ask(self, question: Any, subject: Any, *args: Any) -> Any:
        if question is isinstance:
            args = (mapped(args[0], unheld),)
        if type(subject) is Symbol:
            return self.add(Node("function", question, (subject.node_, *args)))
        if question is isinstance and type(subject) is Held:
            source = f"isinstance({subject.source_}, {self.facts.constant(args[0])})"
            return self.assume(source, isinstance(subject.value_, args[0]))
        return question(subject, *args)

    def attribute(self, held: Held, name: str) -> Any:
        source = f"{held.source_}.{name}"
        if source not in self._read:
            self._read[source] = self._attribute(held, name, source)
        if self._read[source] is _ABSENT:
            raise AttributeError(name)
        return self._read[source]

    def _attribute(self, held: Held, name: str, source: str) -> Any:
        owner = held.value_
        if name.startswith("__") or not name.isidentifier():
            raise Untraceable(f"it reads {name}")
        value = getattr(owner, name, _ABSENT)
        if value is _ABSENT:
            self.facts.add(f"not hasattr({held.source_}, {name!r})")
            return _ABSENT
        if isinstance(owner, types.ModuleType):
            return self.shared(self.facts.bind(owner, name))
        if inspect.ismethod(value) and value.__self__ is owner and isinstance(owner, Module):
            function = self.method(held, name)
            return lambda *args, **kwargs: self.run(function, (held, *args), kwargs)
        if _is_child(owner, name, value):
            self.facts.add(_compat.has_child_source(held.source_, name, self.facts.constant(Module)))
            return Held(self, source, value)
        return self.lift(source, value)

    def method(self, held: Held, name: str) -> Any:
        cls = stock_class(held.value_)
        if name in vars(held.value_):
            raise Untraceable(f"a {cls.__name__} has a {name} of its own")
        self.facts.add(f"{name!r} not in {held.source_}.__dict__")
        self.facts.add(f"type({held.source_}).{name} is {self.facts.constant(getattr(cls, name))}")
        return self.facts.bind(cls, name)

    def item(self, held: Held, index: Any) -> Any:
        if type(index) not in (int, str):
            raise Untraceable(f"it indexes a {type(held.value_).__name__}")
        source = f"{held.source_}[{index!r}]"
        if source not in self._read:
            self._read[source] = self.lift(source, held.value_[index])
        return self._read[source]

    def call(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function = code.plain_function(held.value_)
        if isinstance(function, Module):
            return self.call_module(held, args, kwargs)
        home = code.home_of(function) or getattr(function, "__module__", None) or ""
        if home == "math" and is_plain(args):
            return function(*args)
        if home.partition(".")[0] in ("torch", "math") and not inspect.ismethod(function):
            return self.record("function", function, args, kwargs)
        if isinstance(function, types.FunctionType):
            return self.call_function(function, args, kwargs)
        if isinstance(function, type) and hasattr(function, "to_tuple") and not args:
            fields = function.__dataclass_fields__  # type: ignore[attr-defined]
            return Outputs({name: kwargs[name] for name in fields if kwargs.get(name) is not None})
        return self.call_unknown(held, args, kwargs)

    def call_module(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.record("module", held.source_, args, kwargs, held.value_)

    def call_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.run(function, args, kwargs)

    def call_unknown(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(callee.value_, "__name__", None) if type(callee) is Held else None
        raise Untraceable(f"it calls {name or 'an object of its own'}")

    def forward(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Trace the `forward` of a module's stock class."""
        return self.run(self.facts.bind(stock_class(held.value_), "forward"), (held, *args), kwargs)

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function = code.undecorated(function, self.decorators)
        self.audit(function)
        if not is_plain((function.__defaults__, function.__kwdefaults__)):
            raise Untraceable(f"{function.__name__} has an object for a default")
        real = function.__globals__
        scope = self._scopes.get(id(real)) or self._scopes.setdefault(id(real), _Globals(self, real))
        cells = [self.shared(self.facts.bind(cell, "cell_contents")) for cell in function.__closure__ or ()]
        closure = tuple(map(types.CellType, cells))
        traced = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
        traced.__kwdefaults__ = function.__kwdefaults__
        try:
            return traced(*args, **kwargs)
        # The code is anyone's, and may raise anything.
        except Exception as error:
            raise Untraceable(f"tracing it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}") from None

    def audit(self, function: Any) -> None:
        for kind, reason in code.blind_spots(function.__code__).items():
            if kind not in self.bears:
                raise Untraceable(reason)


def _is_child(owner: Any, name: str, value: Any) -> bool:
    is_module = isinstance(owner, Module) and isinstance(value, Module) and code.plain_function(value) is value
    return is_module and _compat.members(owner)[2].get(name) is value and name not in vars(owner)


def unheld(value: Any) -> Any:
    return value.value_ if type(value) is Held else value


def stock_class(module: Any) -> Any:
    """The class that a module had before `patch`, unless the `forward` of the one that it got has been replaced."""
    cls = type(module)
    # A subclass of one of ours inherits the attributes. Dynamo can follow this, unlike `vars(cls)`.
    is_ours = getattr(cls, "_blockops_class", None) is cls and cls.forward is cls._blockops_forward
    return cls._blockops_stock if is_ours else cls


AnyTracer = TypeVar("AnyTracer", bound=Tracer)


def paths(kind: type[AnyTracer], facts: Facts, run: Callable[[AnyTracer], Any]) -> Iterator[AnyTracer]:
    """Trace each way through the code, and yield its tracer, whose `result` is what `run` returned."""
    choices: list[bool] = []
    for _ in range(_MOST_PATHS):
        tracer = kind(facts, choices)
        try:
            tracer.result = run(tracer)
            tracer.check_effects()
        finally:
            tracer.close()
        yield tracer
        if all(tracer.choices):
            return
        last = max(at for at, choice in enumerate(tracer.choices) if not choice)
        choices = [*tracer.choices[:last], True]
    raise Untraceable("it branches too often on sizes or values")
