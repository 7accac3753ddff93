"""What is read off a function itself: its decorators, and the few instructions that a symbol would not notice."""

import dis
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_blockops.tracing.graph import Untraceable

# Their decorators rename, fill in or collect arguments and results, and leave the arithmetic alone.
_BOOKKEEPERS = (
    *(f"transformers.utils.{each}" for each in ("auto_docstring", "deprecation", "generic", "output_capturing")),
    "transformers.modeling_layers",
    "transformers.integrations.hub_kernels",
    "kernels.",
)
_NONE_JUMPS = "IF_NONE", "IF_NOT_NONE"


def home_of(function: Any) -> str:
    """`functools.wraps` copies `__module__`, but not the globals."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def plain_function(function: Any) -> Any:
    """With `kernels` installed, `transformers` wraps some functions in modules."""
    if isinstance(function, torch.nn.Module) and home_of(forward := type(function).forward).startswith("kernels."):
        cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
        if "func" in cells and "forward" not in vars(function):
            return cells["func"].cell_contents
    return function


def undecorated(function: Any, also: tuple[str, ...] = ()) -> Any:
    while (inner := getattr(function, "__wrapped__", None)) is not None:
        if not home_of(function).startswith(_BOOKKEEPERS + also):
            raise Untraceable(
                f"{getattr(plain_function(inner), '__qualname__', 'a function')} has been replaced or decorated"
            )
        function = inner
    if not isinstance(function, types.FunctionType):
        raise Untraceable(f"it runs a {type(function).__name__}")
    return function


def copy_of(function: Any, scope: dict[str, Any], closure: Any) -> Any:
    # Dynamo limits the recompiles of a code object, so each copy has its own.
    copy = types.FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def redecorated(function: Any, inner: Callable[..., Any]) -> Any:
    """Copies of a function's decorators, around another one."""
    decorated = getattr(function, "__wrapped__", None)
    if decorated is None:
        return functools.wraps(function)(inner)
    if not any(each.cell_contents is decorated for each in function.__closure__ or ()):
        raise Untraceable(f"the decorators of {function.__qualname__} cannot be copied")
    cell = types.CellType(redecorated(decorated, inner))
    closure = tuple(cell if each.cell_contents is decorated else each for each in function.__closure__)
    return functools.wraps(function)(copy_of(function, function.__globals__, closure))


@functools.lru_cache(1024)
def _instructions(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    nested = [_instructions(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    own = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    return tuple(itertools.chain(own, *nested))


def global_reads(code: types.CodeType) -> list[str]:
    """A name occurs once for each place that reads it."""
    return [each.argval for each in _instructions(code) if each.opname == "LOAD_GLOBAL"]


def straight_line(code: types.CodeType, names: Sequence[str], end: int) -> list[dis.Instruction] | None:
    """The instructions from the first of these names up to an offset, if each name is read once, and only there.

    None also if a jump leaves or enters them, or if there is an inner function, which could hide one.
    """
    steps = _instructions(code)
    reads = [each for each in steps if each.opcode in dis.hasname and each.argval in names]
    if any(isinstance(each, types.CodeType) for each in code.co_consts):
        return None
    if sorted(each.argval for each in reads) != sorted(names) or reads[-1].offset > end:
        return None
    line = [each for each in dis.get_instructions(code) if reads[0].offset <= each.offset <= end]
    return None if any(each.is_jump_target or each.opcode in dis.hasjrel + dis.hasjabs for each in line) else line


def unpacked_into(code: types.CodeType, offset: int) -> list[str]:
    """The local variables among which the result of the call at this offset is shared out."""
    first, *rest = (each for each in dis.get_instructions(code) if each.offset > offset)
    names: list[str] = []
    for step in itertools.takewhile(lambda each: each.opname.startswith("STORE_FAST"), rest):
        # Python 3.13 joins a store with the next store or load.
        names += step.argval[: step.opname.count("STORE")] if isinstance(step.argval, tuple) else [step.argval]
    return names[: first.argval] if first.opname == "UNPACK_SEQUENCE" else []


@functools.lru_cache(1024)
def instruction_at(code: types.CodeType, offset: int) -> dis.Instruction:
    return [each for each in dis.get_instructions(code) if each.offset <= offset][-1]


@functools.lru_cache(1024)
def blind_spots(code: types.CodeType) -> dict[str, str]:
    """By kind, what this code does that no symbol is told of. Each tracer says which kinds it can bear."""
    return dict(_blind_spots(code))


def _blind_spots(code: types.CodeType) -> Iterator[tuple[str, str]]:
    steps = _instructions(code)
    keywords = code.co_varnames[code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & 4) :][:1]
    for at, step in enumerate(steps):
        name, value = step.opname, step.argval
        if name in ("STORE_GLOBAL", "DELETE_GLOBAL") or (name == "STORE_DEREF" and value in code.co_freevars):
            yield "effect", f"it assigns to {value}"
        elif name in ("PUSH_EXC_INFO", "SETUP_FINALLY"):
            yield "handler", "it has a try or a with block"
        elif name.startswith("MATCH_") or (name == "LOAD_ATTR" and value == "__class__"):
            yield "identity", "it asks for a type"
        elif name == "IS_OP" and (steps[at - 1].opname, steps[at - 1].argval) != ("LOAD_CONST", None):
            yield "identity", "it compares by identity"
        elif name == "IS_OP" or name.endswith(_NONE_JUMPS):
            operand, after = steps[at - 1 - (name == "IS_OP")], steps[at - (name == "IS_OP")]
            if operand.opname != "LOAD_ATTR" or after.is_jump_target:
                yield "none", "it asks whether a variable is None"
        elif code.co_flags & 8 and "LOAD" in name and ("FAST" in name or "DEREF" in name):
            names = value if isinstance(value, tuple) else (value,)
            if keywords[0] in names and (len(names) > 1 or steps[at + 1].opname != "DICT_MERGE"):
                yield "keywords", f"it reads {keywords[0]}"
