"""Subclasses of the stock modules, made on first use. Pickled models name `blank`, so it must not move.

Each has its base's name, by which `transformers` decides what to initialize and what not to split among devices. Its
`forward` is ours for as long as the facts of the trace hold, and otherwise the stock one.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_blockops.models import deferred_norms, fp8_inputs, fusions, old_pickles, stock_experts, table_halves
from torch_blockops.models.originals import has_foreign_pre_hooks
from torch_blockops.models.recognition.attentions import ATTENTIONS, NOTE
from torch_blockops.models.recognition.norms import NORMS
from torch_blockops.models.recognition.rewiring import REWIRINGS
from torch_blockops.models.recognition.rotations import real_call
from torch_blockops.models.recognition.tables import TABLES
from torch_blockops.tracing.code import copy_of
from torch_blockops.training.recomputing import RECOMPUTES

# An attribute of a patched model's linear layers, for the adapters that wrap them.
IN_PATCHED_MODEL = "_blockops_in_patched_model"
_MEMORIES: dict[str, Any] = {"norm": NORMS, "attention": ATTENTIONS, "rewired": REWIRINGS}


def _norm(stock: Any) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        norm = NORMS.recall(self, stock) if len(args) == 1 and not kwargs else None
        y = None if norm is None else fusions.normalized(norm, self, args[0])
        return stock.forward(self, *args, **kwargs) if y is None else y

    return forward


def _attention(stock: Any) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_foreign_pre_hooks(self):
            table_halves.doubt((args, kwargs))
        if fp8_inputs.may_be_wanted():
            args, kwargs = fp8_inputs.shared(self, stock, args, kwargs)
        ours = ATTENTIONS.recall(self, stock)
        if ours is None:
            return stock.forward(self, *args, **kwargs)
        return (ours.deferring if ours.norms and ours.joins_norms(self) else ours.forward)(self, *args, **kwargs)

    return forward


def _tables(stock: Any) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        made = stock.forward(self, *args, **kwargs)
        if torch.compiler.is_compiling() or type(made) is not tuple:
            return made
        known = TABLES.recall(self, stock, real_call(args, kwargs))
        if known is None or known.doubled is None:
            return made
        return tuple([table_halves.vouched_for(table, known.doubled) for table in made])

    return forward


def _rewired(stock: Any) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_foreign_pre_hooks(self):
            table_halves.doubt((args, kwargs))
        ours = REWIRINGS.recall(self, stock)
        if not fp8_inputs.may_be_wanted() and not self.__dict__.get(RECOMPUTES):
            return (stock.forward if ours is None else ours.forward)(self, *args, **kwargs)
        args, kwargs = fp8_inputs.shared(self, stock, args, kwargs)
        return (stock.forward if ours is None else ours.with_readers)(self, *args, **kwargs)

    return forward


def _experts(stock: Any) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        y = stock_experts.fused(self, *args) if len(args) == 3 and not kwargs else None
        return stock.forward(self, *args, **kwargs) if y is None else y

    return forward


_FORWARDS = {"norm": _norm, "attention": _attention, "tables": _tables, "rewired": _rewired, "experts": _experts}


@functools.cache
def subclass(stock: Any, kind: str) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        is_rebound = getattr(sys.modules.get(stock.__module__), stock.__name__, stock) is not stock
        if type(self) is not cls or (is_rebound and old_pickles.class_named(stock.__name__) == (stock, kind)):
            return stock.__reduce_ex__(self, protocol)
        return blank, (stock, kind), self.__getstate__()

    def restore(self: Any, state: Any) -> None:
        """A new process has yet to trace the class."""
        stock.__setstate__(self, state)
        if kind == "attention":
            if NOTE not in vars(self):
                vars(self)[NOTE] = old_pickles.note_of(self, stock)
            _, _, rotary, call = vars(self)[NOTE]
            if rotary is not None:
                TABLES.learn(rotary, call)
        # The attentions that read a module's tables know how it is called.
        if kind != "tables":
            (stock_experts.obstacle if kind == "experts" else _MEMORIES[kind].learn)(self)

    forward: Any = _FORWARDS[kind](stock)
    forward = functools.wraps(stock.forward)(copy_of(forward, forward.__globals__, forward.__closure__))
    members = {"__module__": __name__, "__reduce_ex__": reduce, "__setstate__": restore, "forward": forward}
    if kind == "attention":
        members[deferred_norms.METHOD] = deferred_norms.defer
    cls: Any = type(stock)(stock.__name__, (stock,), members | {"_blockops_stock": stock})
    # A base may have wrapped `forward` as the class was made.
    cls._blockops_class, cls._blockops_forward = cls, cls.forward
    return cls


def blank(stock: type, kind: str) -> Any:
    return object.__new__(subclass(stock, kind))


def __getattr__(name: str) -> type:
    """Pickles of earlier releases name their classes here."""
    found = old_pickles.class_named(name)
    if found is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return subclass(*found)
