"""Subclasses of the stock modules, made on first use. Pickled models name them, so this module must not move.

Each has its base's name, by which `transformers` decides what to initialize and what not to split among devices.
"""

import functools
import importlib

from torch_blockops.models.families import FAMILIES
from torch_blockops.models.forwards import FORWARDS

_PARTS = {family.prefix + part: (family, make) for family in FAMILIES for part, make in FORWARDS.items()}


def is_stock(cls: type) -> bool:
    return cls.__name__ in _PARTS and cls.__module__ == _PARTS[cls.__name__][0].module


@functools.cache
def subclass(name: str) -> type:
    family, make_forward = _PARTS[name]
    stock = getattr(importlib.import_module(family.module), name)
    members = {"forward": make_forward(family, stock.forward), "_blockops_family": family, "__module__": __name__}
    return type(name, (stock,), members)


def __getattr__(name: str) -> type:
    if name not in _PARTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return subclass(name)
