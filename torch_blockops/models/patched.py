"""Subclasses of the stock modules, made on first use. Pickled models name them, so this module must not move.

Each has its base's name, by which `transformers` decides what to initialize and what not to split among devices.
"""

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from torch_blockops.models import originals
from torch_blockops.models.families import FAMILIES, Family
from torch_blockops.models.forwards import FORWARDS, Forward

_PARTS = {family.prefix + part: (family, make) for family in FAMILIES for part, make in FORWARDS.items()}


def is_stock(cls: type) -> bool:
    return cls.__name__ in _PARTS and cls.__module__ == _PARTS[cls.__name__][0].module


def family_of(module: Any) -> Family | None:
    """The family of a module whose class is one of ours, and now runs our `forward`."""
    family = vars(type(module)).get("_blockops_family")
    return family if family and module._blockops_applies() and "_norm" not in vars(module) else None


def is_replaceable(stock: type) -> bool:
    """Our `forward` computes what the original code does, so it must not stand in for anything else."""
    if stock.__name__.endswith("Attention"):
        has_helpers = originals.has_original_rotation(stock) and originals.has_original_forward(_rotary_class(stock))
    else:
        has_helpers = originals.has_original_norm(stock)
    return has_helpers and originals.has_original_forward(stock)


def _rotary_class(attention: type) -> Any:
    return getattr(sys.modules[attention.__module__], attention.__name__.replace("Attention", "RotaryEmbedding"))


def _watch(stock: Any) -> Callable[[], bool]:
    """Return a test of whether the code that our `forward` stands in for is still what it is now."""
    bindings = [(stock, name, getattr(stock, name)) for name in ("forward", "_norm") if hasattr(stock, name)]
    if stock.__name__.endswith("Attention"):
        module = sys.modules[stock.__module__]
        names = (*originals.globals_read_by(stock.forward), "rotate_half")
        bindings += [(module, name, getattr(module, name)) for name in names]
        bindings.append((rotary := _rotary_class(stock), "forward", rotary.forward))

    def is_unchanged() -> bool:
        for owner, name, value in bindings:  # noqa: SIM110  (a generator takes twice as long)
            if getattr(owner, name) is not value:
                return False
        return True

    return is_unchanged


def _guarded(ours: Forward, stock: Any, applies: Callable[[], bool]) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return ours(self, *args, **kwargs) if applies() else stock.forward(self, *args, **kwargs)

    # Dynamo limits the recompiles of a code object, so each class has its own.
    own = types.FunctionType(forward.__code__.replace(), forward.__globals__, closure=forward.__closure__)
    return functools.wraps(ours)(own)


@functools.cache
def subclass(stock: Any) -> type:
    family, make_forward = _PARTS[stock.__name__]
    members: dict[str, Any] = {"_blockops_family": family, "__module__": __name__}
    if is_replaceable(stock):
        applies = _watch(stock)
        members["forward"] = _guarded(make_forward(family, stock.forward), stock, applies)
    else:
        applies = bool  # A pickle asked for the class. It inherits the user's code.
    return type(stock.__name__, (stock,), members | {"_blockops_applies": staticmethod(applies)})


@functools.cache
def _stock_class(name: str) -> type:
    """A library such as Liger binds the name in the model's module to a class of its own."""
    bound = getattr(importlib.import_module(_PARTS[name][0].module), name)
    if isinstance(bound, type) and is_stock(bound):
        return bound
    classes = [torch.nn.Module]
    for cls in classes:
        if cls.__name__ == name and is_stock(cls):
            return cls
        classes += cls.__subclasses__()
    raise AttributeError(f"transformers' own {name} has been replaced, so a patched one cannot be made")


def __getattr__(name: str) -> type:
    if name not in _PARTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return subclass(_stock_class(name))
