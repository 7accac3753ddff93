"""The private names of transformers and accelerate that choosing and replacing layers needs."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

# Where Accelerate keeps its hook and the `forward` that this wraps.
PLACEMENT_ATTRIBUTES = "_hf_hook", "_old_forward"
# With this flag, a parallel plan gives a module plain tensors. Of our modules, only those that a plan wraps have it.
TAKES_LOCAL_TENSORS = "_hf_quantized_needs_local_tp"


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


def placement_hook(layer: torch.nn.Module) -> Any:
    """Accelerate's hook, if that is all that stands between a call of the layer and its class's `forward`."""
    is_stock = getattr(getattr(layer, "_old_forward", None), "__func__", None) is type(layer).forward
    hook = getattr(layer, "_hf_hook", None)
    return hook if is_stock and type(hook).__name__ == "AlignDevicesHook" else None


def is_sharded(module: torch.nn.Module) -> bool:
    return TAKES_LOCAL_TENSORS in vars(module)


def is_adapter_wrapper(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")
