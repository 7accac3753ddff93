"""What traced code is given in place of tensors, modules and functions. Each reports its every use to the tracer."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from torch_blockops.tracing.code import instruction_at
from torch_blockops.tracing.graph import Node, Untraceable, leaves

if TYPE_CHECKING:
    from torch_blockops.tracing.tracer import Tracer


class StandIn:
    """What Python would answer by default, from the stand-in's identity, is refused."""

    __slots__ = ()

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("it prints, hashes or compares what is not a plain value")

    __repr__ = __str__ = __format__ = __hash__ = __eq__ = __ne__ = _refuse

    def __setattr__(self, name: str, value: Any) -> None:
        raise Untraceable(f"it assigns to the attribute {name}")

    def _fill(self, *values: Any) -> None:
        for name, value in zip(self.__slots__, values, strict=True):  # type: ignore[var-annotated]
            object.__setattr__(self, name, value)


class Symbol(StandIn):
    """A tensor, or anything else of which the tracer knows only how it was computed."""

    __slots__ = "tracer_", "node_"  # noqa: RUF023
    tracer_: "Tracer"
    node_: Node

    def __init__(self, tracer: "Tracer", node: Node) -> None:
        self._fill(tracer, node)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_field = name in ("values", "indices") and self.node_.name in ("max", "min", "topk", "sort")
        if callable(getattr(torch.Tensor, name, None)) and not is_field:
            return lambda *args, **kwargs: self.tracer_.record("method", name, (self, *args), kwargs)
        return self.tracer_.record("attribute", name, (self,))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        symbol = next(each for each in leaves((args, kwargs)) if type(each) is Symbol)
        return symbol.tracer_.record("function", function, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer_.call_unknown(self, args, kwargs)

    def __bool__(self) -> bool:
        return self.tracer_.decide(self.node_, sys._getframe(1))

    def __index__(self) -> int:
        return operator.index(self.tracer_.settle(self.node_))

    def __int__(self) -> int:
        return int(self.tracer_.settle(self.node_))

    def __float__(self) -> float:
        return float(self.tracer_.settle(self.node_))

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        step = instruction_at(caller.f_code, caller.f_lasti)
        if step.opname == "UNPACK_SEQUENCE":
            return iter([self[at] for at in range(step.argval)])
        if step.opname in ("LIST_EXTEND", "CALL_FUNCTION_EX") and self.node_.example is None:
            return iter([self.tracer_.record("star", None, (self,))])
        raise Untraceable("it loops over a tensor or its sizes")

    def __getitem__(self, index: Any) -> Any:
        return self.tracer_.record("function", operator.getitem, (self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer_.record("function", operator.setitem, (self, index, value))

    def __enter__(self) -> None:
        self.tracer_.enter(self.node_)

    def __exit__(self, *_: Any) -> None:
        pass


def _operator(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    return lambda *args: args[0].tracer_.record("function", function, args[::order])


for _name in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
    setattr(Symbol, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), -1))
    for _method in (f"__{_name}__", f"__i{_name}__"):
        setattr(Symbol, _method, _operator(getattr(operator, _method), 1))
for _name in "eq ne lt le gt ge neg invert abs".split():  # noqa: SIM905
    setattr(Symbol, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), 1))


class Held(StandIn):
    """A module, a config, a function or a library, with the Python source that leads to it."""

    __slots__ = "tracer_", "source_", "value_"  # noqa: RUF023
    tracer_: "Tracer"
    source_: str
    value_: Any

    def __init__(self, tracer: "Tracer", source: str, value: Any) -> None:
        self._fill(tracer, source, value)

    def __getattr__(self, name: str) -> Any:
        return self.tracer_.attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer_.call(self, args, kwargs)

    def __len__(self) -> int:
        return self.tracer_.assume(f"len({self.source_})", len(self.value_))

    def __bool__(self) -> bool:
        return self.tracer_.assume(f"bool({self.source_})", bool(self.value_))

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.value_, torch.nn.ModuleList | torch.nn.Sequential | list | tuple):
            raise Untraceable(f"it loops over a {type(self.value_).__name__}")
        return iter(self[:])

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return [self[at] for at in range(len(self))[index]]
        return self.tracer_.item(self, operator.index(index) if type(index) is Symbol else index)


class Outputs(dict[str, Any]):
    """Stands for a `ModelOutput`, which takes only real tensors."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.get(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]
