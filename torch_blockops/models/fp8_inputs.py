"""Decides where a patched model may pass `Fp8Rows` or an `Fp8Input` in a tensor's place.

Only layers that would quantize the tensor may read it. That is read off the source of each `forward` on the way, which
unlike a trace shows every branch.
"""

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.functional.fp8 import quantize_fp8
from torch_blockops.models.originals import has_original_forward, is_watched
from torch_blockops.nn import MXFP4Linear, NVFP4Linear
from torch_blockops.nn.fp4_linear import FP4Linear, Fp8Rows, product_dtype, suits_fp8
from torch_blockops.nn.fp8_training_linear import FP8TrainingLinear
from torch_blockops.tracing import code
from torch_blockops.tracing.graph import Untraceable
from torch_blockops.tracing.tracer import stock_class

# A module, and the place or the keyword of one of its arguments.
Reader = tuple[Any, int | str]
_PATCHED = "torch_blockops.models.patched"
_DESCRIPTIONS = "shape", "dtype", "device", "size"
_SEEING_VARIABLES = "locals", "vars", "eval", "exec"


def _is_named(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Name) and node.id in names


def _assigned(statement: ast.stmt, name: str) -> ast.expr | None:
    match statement:
        case ast.Assign([target], value) if _is_named(target, name):
            return value
    return None


@functools.lru_cache(1024)
def children_given(forward: types.CodeType, argument: int | str) -> tuple[str, ...]:
    """The child of each call `self.child(argument)`, or none if the code does more with it than ask for its shape."""
    owner, *names = forward.co_varnames[: forward.co_argcount] or ("",)
    name = dict(enumerate(names)).get(argument) if isinstance(argument, int) else argument
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    except (OSError, SyntaxError, ValueError):
        return ()
    if name not in names or not isinstance(function, ast.FunctionDef) or function.name != forward.co_name:
        return ()
    children, others = [], 0
    for statement in function.body:
        value = _assigned(statement, name)
        for node in ast.walk(value or statement):
            others += _is_named(node, name, *_SEEING_VARIABLES)
            match node:
                case ast.Attribute(of, attribute) if _is_named(of, name) and attribute in _DESCRIPTIONS:
                    others -= 1
                case ast.Call(ast.Attribute(of, child), [x], []) if _is_named(of, owner) and _is_named(x, name):
                    others -= 1
                    children.append(child)
        if value is not None:
            break
    return () if others else tuple(children)


# Dynamo cannot follow these two, and guards by itself the code that they look at.
@_compat.constant_when_compiled
def _children_reading(cls: Any, stock: Any, argument: int | str) -> tuple[str, ...]:
    try:
        forward = code.undecorated((stock if code.home_of(cls.forward) == _PATCHED else cls).forward)
    except Untraceable:
        return ()
    return children_given(forward.__code__, argument)


@_compat.constant_when_compiled
def _is_intact(cls: Any) -> bool:
    return has_original_forward(cls)


def _readers_in(module: Any, cls: Any, argument: int | str) -> list[Reader]:
    """Those in the `forward` of `cls`, which is the module's class or a base of it."""
    return [(getattr(module, child, None), 0) for child in _children_reading(cls, stock_class(module), argument)]


def _layers_behind(readers: Sequence[Reader], classes: tuple[type, ...]) -> list[Any]:
    """The layers of these classes that get the value in the end, or none if anything else may see it."""
    layers = []
    for module, argument in readers:
        if not isinstance(module, torch.nn.Module) or is_watched(module):
            return []
        found = []
        if type(module) in classes and _is_intact(type(module)):
            found = [module]
        elif len(list(module.children())) > 0:
            found = _layers_behind(_readers_in(module, type(module), argument), classes)
        if len(found) == 0:
            return []
        layers += found
    return layers


def _all_quantize(readers: Sequence[Reader]) -> bool:
    return {each.activations for each in _layers_behind(readers, (NVFP4Linear, MXFP4Linear))} == {"fp8"}


def may_be_wanted() -> bool:
    """Whether this process has any layer that quantizes its input."""
    return FP4Linear.any_has_fp8_activations or FP8TrainingLinear.any_exists


def _is_plain(x: Any) -> bool:
    return type(x) is Tensor and not x.is_nested and x.ndim > 0


def _suits(x: Any) -> bool:
    """The backend fuses a compiled model's quantizers."""
    if torch.compiler.is_compiling() or not FP4Linear.any_has_fp8_activations:
        return False
    return _is_plain(x) and suits_fp8(x, x.shape[-1]) and product_dtype(x) is x.dtype


def learns(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def are_wanted(readers: Sequence[Reader], x: Tensor, *others: Tensor | None) -> bool:
    """Whether to quantize a result that is like x, and is computed from x and the others."""
    # The Dynamo of PyTorch 2.11 cannot trace `bool` of a list.
    return len(readers) > 0 and _suits(x) and not learns(x, *others) and _all_quantize(readers)


def training_layers(readers: Sequence[Reader], *inputs: Any) -> list[FP8TrainingLinear]:
    """The layers that train in FP8 and alone read a result of these inputs, or none."""
    if not FP8TrainingLinear.any_exists or not all(_is_plain(x) and x.is_floating_point() for x in inputs):
        return []
    return _layers_behind(readers, (FP8TrainingLinear,))


def any_learns(layers: Sequence[FP8TrainingLinear]) -> bool:
    return learns(*[layer.weight for layer in layers])


def shared(module: Any, stock: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Quantize a module's first argument here, if each of several children would."""
    x: Any
    argument, x = (0, args[0]) if args else next(iter(kwargs.items()), (0, None))
    if not _suits(x) or learns(x):
        return args, kwargs
    if len(readers := _readers_in(module, stock, argument)) < 2 or not _all_quantize(readers):
        return args, kwargs
    rows = Fp8Rows(*quantize_fp8(x, block="row"), x.dtype)
    return ((rows, *args[1:]), kwargs) if args else (args, kwargs | {str(argument): rows})
