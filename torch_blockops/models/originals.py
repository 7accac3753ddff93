"""Tells a library's own code from what a user has put in its place, which must then run as it is."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_blockops import _compat
from torch_blockops._compat import has_global_hooks as has_global_hooks

_LIBRARIES = {"torch", "transformers", "kernels", "peft", "torch_blockops"}
# They act only while a call collects hidden states or attentions, but stay on the modules afterwards.
_COLLECTING_HOOKS = "transformers.utils.output_capturing"


def _home(function: Any) -> str:
    """`functools.wraps` copies `__module__`, but not the globals."""
    if isinstance(function, torch.nn.Module):
        # With `kernels` installed, `transformers` makes its rotation a module.
        return type(function).__module__
    return getattr(function, "__globals__", {}).get("__name__", "")


def _layers_of(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def is_library_code(function: Any) -> bool:
    return all(_home(each).partition(".")[0] in _LIBRARIES for each in _layers_of(function))


def is_original(function: Any, module: str, qualified_name: str) -> bool:
    """Another family's function of the same name is a replacement too."""
    inner = inspect.unwrap(function)
    name = getattr(inner, "__qualname__", qualified_name)
    return is_library_code(function) and (_home(inner), name) == (module, qualified_name)


def has_original_forward(cls: Any) -> bool:
    return is_original(cls.forward, cls.__module__, f"{cls.__name__}.forward")


def globals_read_by(function: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(function)
    return {name: inner.__globals__[name] for name in inner.__code__.co_names if name in inner.__globals__}


def returns_what_its_class_does(module: torch.nn.Module) -> bool:
    """Accelerate's hook calls `_old_forward`, and only moves what that returns."""
    state = module.__dict__
    if "forward" in state and getattr(state.get("_old_forward"), "__func__", None) is not type(module).forward:
        return False
    return not has_forward_hooks(module) and not has_global_hooks()


def has_original_loss() -> bool:
    from transformers.loss import loss_utils

    return (
        is_original(loss_utils.LOSS_MAPPING["ForCausalLM"], loss_utils.__name__, "ForCausalLMLoss")
        and is_original(loss_utils.fixed_cross_entropy, loss_utils.__name__, "fixed_cross_entropy")
        and is_original(loss_utils.nn.functional.cross_entropy, "torch.nn.functional", "cross_entropy")
    )


def has_forward_hooks(module: torch.nn.Module) -> bool:
    before, after = _compat.forward_hooks(module)
    return bool(before or (after and any(_home(each) != _COLLECTING_HOOKS for each in after.values())))


def has_foreign_pre_hooks(module: torch.nn.Module) -> bool:
    """Those of the libraries, such as FSDP's, do not count."""
    hooks = _compat.pre_hooks(module)
    return len(hooks) > 0 and not torch.compiler.is_compiling() and not all(map(is_library_code, hooks))


def is_watched(module: torch.nn.Module) -> bool:
    """Then it must be called as the stock model calls it. Accelerate hooks a module by replacing its `forward`."""
    has_own_call = type(module).__call__ is not torch.nn.Module.__call__
    return has_own_call or "forward" in module.__dict__ or _compat.has_call_hooks(module)
