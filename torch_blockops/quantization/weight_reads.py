"""Finds the layers whose `weight` a module's code names, as in `self.proj.weight`.

It sees what a trial cannot: the paths that only a GPU takes, and models whose inputs we do not know.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

# The attributes and the constant indices that lead from a module to a layer.
Path = tuple[str | int, ...]


def layers_read_by(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    module_class: type = type(module)
    for path in _paths_to_weights(module_class):
        # A path may start from another object than the module, or pass through a child that this one lacks.
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            found: Any = module
            for step in path:
                found = found[step] if isinstance(step, int) else dict(found.named_children())[step]
            if isinstance(found, torch.nn.Module):
                yield found


@functools.lru_cache(maxsize=256)
def _paths_to_weights(module_class: type) -> frozenset[Path]:
    return frozenset(path for code in _reached_from_forward(module_class) for path in _paths_in(code))


def _reached_from_forward(module_class: type) -> set[CodeType]:
    def methods(name: str) -> list[CodeType]:
        members = [vars(base).get(name) for base in module_class.__mro__ if base is not torch.nn.Module]
        functions = [each.fget if isinstance(each, property) else each for each in members]
        return [inspect.unwrap(each).__code__ for each in functions if inspect.isfunction(each)]

    reached, waiting = set(), methods("forward")
    while waiting:
        if (code := waiting.pop()) not in reached:
            reached.add(code)
            waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
            waiting += [method for name in code.co_names for method in methods(name)]
    return reached


def _paths_in(code: CodeType) -> Iterator[Path]:
    path: Path = ()
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            if value == "weight" and path:
                yield path
            path += (value,)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) is int and path:
            path += (value,)
        elif name not in ("BINARY_SUBSCR", "EXTENDED_ARG") and instruction.argrepr != "[]":
            path = ()
