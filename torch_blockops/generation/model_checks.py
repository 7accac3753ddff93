"""Whether a model's step can be fused and replayed. A graph repeats launches and no Python, so unknown code cannot."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat, gpu
from torch_blockops.generation.launches import WIDEST_FUSED_HEAD
from torch_blockops.generation.refusal import RefusedError
from torch_blockops.models import families, originals
from torch_blockops.tracing.graph import Untraceable
from torch_blockops.tracing.tracer import Facts, stock_class

# A module from one of these may be called whole. A run on fake tensors shows all that such code does.
_LIBRARIES = (
    "torch.nn.modules.",
    "transformers.activations",
    "transformers.models.",
    "transformers.pytorch_utils",
    "peft.tuners.lora.layer",
    "peft.utils.other",
    "torch_blockops.",
)
# The stock loop calls these for each token, and ours does not.
_LOOP_METHODS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_has_unfinished_sequences"
_FIXED_ROPES = "default", "linear", "llama3", "yarn", "proportional"
_PLAIN_TENSORS = Tensor, torch.nn.Parameter


def check_loop_methods(model: Any) -> None:
    for name in (*_LOOP_METHODS, "_sample"):
        method = getattr(type(model).__bases__[0], name)
        if name in vars(model) or not originals.is_library_code(method):
            raise RefusedError(f"the model's {name} has been replaced")
        is_known = name == _LOOP_METHODS[0] and families.package_of(method) in families.OWN_PREPARATIONS
        if method.__module__ != "transformers.generation.utils" and not is_known:
            raise RefusedError(f"the model has a {name} of its own")


def check_modules(modules: Sequence[Module], device: torch.device) -> None:
    if originals.has_global_hooks():
        raise RefusedError("a hook is registered for all modules")
    for module in modules:
        _check_module(module, device)


def _check_module(module: Module, device: torch.device) -> None:
    state, name = vars(module), type(module).__name__
    if originals.has_forward_hooks(module):
        raise RefusedError(f"a {name} has a hook")
    if "forward" in state or state.get("_compiled_call_impl") is not None:
        raise RefusedError(f"a {name} is offloaded or compiled, or has a forward of its own")
    if module.training and (state.get("p") or state.get("attention_dropout") or state.get("gradient_checkpointing")):
        raise RefusedError("the model is in training mode, with dropout or gradient checkpointing")
    if state.get("lora_variant") or state.get("max_norm") is not None:
        raise RefusedError(f"a {name} is a variant of LoRA, or an embedding with max_norm")
    for tensors in _compat.members(module)[:2]:
        for tensor in tensors.values():
            if tensor is not None and (type(tensor) not in _PLAIN_TENSORS or tensor.device != device):
                raise RefusedError(f"a {name} holds a {type(tensor).__name__} on {tensor.device}")


def is_library_class(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARIES)


def check_classes(whole: Module, facts: Facts) -> None:
    """For a module that the step calls and does not trace."""
    for cls in {stock_class(each) for each in whole.modules()}:
        if not is_library_class(cls):
            raise Untraceable(f"it holds a {cls.__module__}.{cls.__name__}")
        if not originals.is_library_code(forward := facts.bind(cls, "forward")):
            raise Untraceable(f"{cls.__name__}.forward has been replaced")
        if cls.__module__.startswith("transformers.models."):
            for name, value in originals.globals_read_by(forward).items():
                facts.bind_global(inspect.unwrap(forward).__globals__, name)
                if callable(value) and not inspect.isclass(value) and not originals.is_library_code(value):
                    raise Untraceable(f"{name} has been replaced")


def check_rope(module: Module) -> None:
    kinds = getattr(module, "rope_type", "default")
    for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
        if kind not in _FIXED_ROPES:
            raise Untraceable(f"RoPE of the type {kind!r} may change with the length")


def check_gpu(device: torch.device) -> None:
    """The reference of `decode_attention` is slower than the stock attention."""
    if not gpu.runs_kernels(device.index):
        raise RefusedError("this GPU does not run the kernels")
    if not _compat.MISSING_FOR_REPLAY and _compat.is_watched(by_profiler_too=False):
        raise RefusedError("a dispatch mode is active, which would not see a replayed step")


def check_heads(heads: Collection[tuple[int, torch.dtype]]) -> None:
    for size, dtype in heads:
        if dtype not in (torch.bfloat16, torch.float16):
            raise RefusedError(f"the model is in {dtype}, and not in bfloat16 or float16")
        if size % 32 and size <= WIDEST_FUSED_HEAD:
            raise RefusedError(f"the head size is {size}, and not a multiple of 32")
