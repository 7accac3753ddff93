"""The private names of PyTorch, transformers and accelerate that choosing and replacing layers needs."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only


def is_pretrained_model(module: torch.nn.Module) -> bool:
    """Whether it is a `transformers` model. That library is not imported, since without it there is none."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def outermost_pretrained_models(module: torch.nn.Module) -> Iterator[Any]:
    if is_pretrained_model(module):
        yield module
    else:
        for child in module.children():
            yield from outermost_pretrained_models(child)


def fp32_patterns(model: torch.nn.Module) -> list[str]:
    """The patterns of the parameters that `transformers` keeps in fp32, in fp16 models and in all others."""
    lists = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
    return [pattern for name in lists for pattern in getattr(model, name, None) or ()]


def use_plain_implementations(config: Any) -> None:
    """The others may need a GPU, or kernels from the Hub."""
    config._attn_implementation = config._experts_implementation = "eager"


def writes_in_place(op: Any) -> bool:
    return op._schema.is_mutable


def has_hooks(module: torch.nn.Module) -> bool:
    return any(hooks for name, hooks in vars(module).items() if name.startswith("_") and name.endswith("_hooks"))


def placement_hook(layer: torch.nn.Module) -> Any:
    """Accelerate's hook, if that is all that stands between a call of the layer and its class's `forward`."""
    is_stock = getattr(getattr(layer, "_old_forward", None), "__func__", None) is type(layer).forward
    hook = getattr(layer, "_hf_hook", None)
    return hook if is_stock and type(hook).__name__ == "AlignDevicesHook" else None


def bare_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A module with the same class and plain attributes, but no hooks, `forward` of its own, tensors or children."""
    bare = object.__new__(type(module))
    vars(bare).update(vars(module) | vars(torch.nn.Module()))
    for name in ("forward", "_compiled_call_impl"):
        vars(bare).pop(name, None)
    return bare


def members(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its own parameters, buffers and children, with those that are None or repeated. These can be written to."""
    return module._parameters, module._buffers, module._modules
