"""Finds the layers whose `weight` a module's code may read, as in `self.proj.weight`.

It sees what a trial cannot: the paths that only a GPU takes, hooks, and models whose inputs we do not know.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from torch_blockops._compat import forward_hooks, members

_CONTAINERS = torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential


class _Chain(NamedTuple):
    """An expression such as `self.stack[1].weight`."""

    # A variable's name, or None for the result of another expression.
    start: str | None
    # Attributes and constant indices.
    steps: tuple[str | int, ...]
    is_called: bool


def read_by_class(module: Module) -> Iterator[Module]:
    return _layers_read(module, _methods(module, "forward"))


def read_by_additions(module: Module) -> Iterator[Module]:
    """By its hooks, and by a `forward` of its own."""
    added = [vars(module).get(name) for name in ("forward", "_old_forward")]
    added += [hook for hooks in forward_hooks(module) for hook in hooks.values()]
    # Accelerate puts the class's own method back in these places.
    stock = _methods(module, "forward")
    return _layers_read(module, [each for hook in added for each in _functions_in(hook) if each not in stock])


def _layers_read(module: Module, entries: list[FunctionType]) -> Iterator[Module]:
    functions = _reached(module, entries)
    chains = {chain for function in functions for chain in _chains_in(function.__code__)}
    reads_a_variable = False
    for start, steps, _ in chains:
        if "weight" in steps and (path := steps[: steps.index("weight")]):
            # A variable, as in a loop over blocks, may hold any of the modules below.
            yield from _found([module] if start == "self" else module.modules(), path)
        elif "weight" in steps and start != "self":
            reads_a_variable = True
    if reads_a_variable:
        # It may hold any layer that the code mentions without calling it.
        mentioned = [each for chain in chains if not chain.is_called for each in _found([module], chain.steps)]
        mentioned += [each for function in functions for each in _named_by(function) if isinstance(each, Module)]
        for each in mentioned:
            yield from each.children() if isinstance(each, _CONTAINERS) else [each]


def _found(starts: Iterable[Any], path: tuple[str | int, ...]) -> Iterator[Module]:
    for found in starts if path else ():
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            for step in path:
                found = found[step] if isinstance(step, int) else members(found)[2][step]
            if isinstance(found, Module):
                yield found


def _reached(module: Module, waiting: list[FunctionType]) -> set[FunctionType]:
    """These, and the methods and helpers that they name. PyTorch's functions take tensors, and are not followed."""
    reached = set()
    while waiting:
        if (function := waiting.pop()) not in reached:
            reached.add(function)
            waiting += [method for name in _names_in(function.__code__) for method in _methods(module, name)]
            helpers = [each for value in _named_by(function) for each in _functions_in(value, calls_objects=False)]
            waiting += [each for each in helpers if not str(each.__module__).startswith(("torch.", "accelerate."))]
    return reached


def _methods(module: Module, name: str) -> list[FunctionType]:
    found = [vars(base)[name] for base in type(module).__mro__ if base is not Module and name in vars(base)]
    return [function for each in found for function in _functions_in(each, calls_objects=False)]


def _functions_in(value: Any, calls_objects: bool = True) -> list[FunctionType]:
    if isinstance(value, functools.partial):
        return _functions_in(value.func)
    if isinstance(value, property):
        return _functions_in(value.fget)
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return _functions_in(value.__func__)
    if isinstance(value, FunctionType):
        return [each for each in {value, inspect.unwrap(value)} if isinstance(each, FunctionType)]
    return _functions_in(type(value).__call__, False) if calls_objects and callable(value) else []


def _named_by(function: FunctionType) -> list[Any]:
    """The values of its globals and its closure, and what it names in the Python modules among them."""
    names = _names_in(function.__code__)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    scopes = [vars(each) for each in values if isinstance(each, ModuleType)]
    return values + [scope[name] for scope in scopes for name in names if name in scope]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


@functools.lru_cache(maxsize=1024)
def _chains_in(code: CodeType) -> frozenset[_Chain]:
    chains = {chain for each in code.co_consts if isinstance(each, CodeType) for chain in _chains_in(each)}
    chain = _Chain(None, (), False)
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            # Since Python 3.12, a method is loaded as an attribute with a mark.
            chain = _Chain(chain.start, (*chain.steps, value), name == "LOAD_METHOD" or "NULL" in instruction.argrepr)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) is int and chain.steps and not chain.is_called:
            chains.add(chain)  # The number may be the next argument, and no index.
            chain = chain._replace(steps=(*chain.steps, value))
        elif name not in ("BINARY_SUBSCR", "EXTENDED_ARG") and instruction.argrepr != "[]":
            chains.add(chain)
            if name == "LOAD_CONST" and isinstance(value, str):
                # As in `getattr(self, "proj")` and `getattr(self.proj, "weight")`.
                chains.add(_Chain(chain.start, (*chain.steps, value), False))
            # One instruction may load two variables.
            last = value[-1] if isinstance(value, tuple) and value else value
            chain = _Chain(last if "LOAD_FAST" in name or name == "LOAD_DEREF" else None, (), False)
    return frozenset(chains)
