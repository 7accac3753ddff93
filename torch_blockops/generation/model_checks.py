"""Whether a model's step can be fused and replayed. A graph repeats launches and no Python, so unknown code cannot."""

import inspect
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat, gpu
from torch_blockops.generation.refusal import RefusedError
from torch_blockops.models import originals
from torch_blockops.models.patched import family_of
from torch_blockops.models.wiring import Wiring

# The homes of the modules that keep no state in Python and never ask the GPU for a value.
_REPLAYABLE = (
    *(
        f"torch.nn.modules.{each}"
        for each in ("activation", "container", "dropout", "linear", "normalization", "sparse")
    ),
    "transformers.activations",
    "peft.tuners.lora.layer",
    "peft.utils.other",
    "torch_blockops.",
)
# The stock loop calls these for each token, and ours does not.
_LOOP_METHODS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_has_unfinished_sequences"
_ATTENTIONS = "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4"
_FIXED_ROPES = "default", "linear", "llama3", "yarn", "proportional"
_PLAIN_TENSORS = Tensor, torch.nn.Parameter


def modules_of_a_step(model: Any, decoder: str) -> list[Module]:
    """The decoder's and the head's, and those that lead to them. A vision tower only serves the prefill."""
    path = decoder.split(".")
    outer = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    inner = [model.get_submodule(decoder), model.lm_head]
    for module in inner:
        inner += [each for each in _compat.members(module)[2].values() if each is not None]
    return outer + inner


def check_loop_methods(model: Any) -> None:
    for name in (*_LOOP_METHODS, "_sample"):
        if name in vars(model) or not originals.is_library_code(getattr(type(model).__bases__[0], name)):
            raise RefusedError(f"the model's {name} has been replaced")


def check_modules(model: Any, modules: Sequence[Module], device: torch.device) -> None:
    if originals.has_global_hooks():
        raise RefusedError("a hook is registered for all modules")
    for module in modules:
        _check_module(module, device)
    for cls in {type(module) for module in modules}:
        _check_class(cls, type(model).__module__)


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


def _check_class(cls: Any, family_module: str) -> None:
    if cls.__module__ != family_module and not cls.__module__.startswith(_REPLAYABLE):
        raise RefusedError(f"the model holds a {cls.__module__}.{cls.__name__}")
    stock = cls.__bases__[0] if "_blockops_family" in vars(cls) else cls
    if not originals.is_library_code(stock.forward):
        raise RefusedError(f"{cls.__name__}.forward has been replaced")
    if stock.__module__ == family_module:
        # Such as the function that makes the mask, which the fused layers would disregard.
        for name, value in originals.globals_read_by(stock.forward).items():
            if callable(value) and not inspect.isclass(value) and not originals.is_library_code(value):
                raise RefusedError(f"{name} has been replaced")


def wired_layers(decoder: Any) -> list[tuple[Module, Wiring]]:
    layers: list[tuple[Module, Wiring]] = []
    kinds, window = (getattr(decoder.config, name, None) for name in ("layer_types", "sliding_window"))
    sliding = {index for index, kind in enumerate(kinds or ()) if kind == "sliding_attention"}
    for layer in list(decoder.layers)[: decoder.config.num_hidden_layers]:
        family = family_of(layer)
        if family is None:
            raise RefusedError(f"a {type(layer).__name__} is not patched, or its code has been replaced")
        attention, mlp = (getattr(layer, each.mixer) for each in (family.wiring.attention, family.wiring.mlp))
        for part in (attention, mlp):
            if family_of(part) is not family:
                raise RefusedError(f"a {type(part).__name__} is not patched, or its code has been replaced")
        if attention.layer_idx != len(layers):
            raise RefusedError("the layers are not numbered in order")
        if not attention.is_causal or getattr(attention, "attn_logit_softcapping", None) is not None:
            raise RefusedError("attention is not causal, or is soft-capped")
        # The stock masks follow the config, while flash attention and the fused layer follow the layer's own copy.
        masked = window if len(layers) in sliding else None
        if vars(attention).get("sliding_window", masked) != masked:
            raise RefusedError("a layer and the config have different windows")
        layers.append((layer, family.wiring))
    if not layers:
        raise RefusedError("the model has no layers")
    return layers


def check_attention(decoder: Any) -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = decoder.config._attn_implementation
    functions = [table[name] for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS) if name in table]
    if name not in _ATTENTIONS or not all(map(originals.is_library_code, functions)):
        raise RefusedError(f"the attention implementation {name!r} is not one of transformers' own")
    if not getattr(decoder.config, "is_causal", True) or getattr(decoder.config, "use_bidirectional_attention", False):
        raise RefusedError("attention is not causal")
    kinds = getattr(decoder.rotary_emb, "rope_type", None)
    for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
        if kind not in _FIXED_ROPES:
            raise RefusedError(f"RoPE of the type {kind!r} may change with the length")


def check_kernels(decoder: Any, layers: Sequence[tuple[Module, Wiring]], device: torch.device) -> None:
    """The reference of `decode_attention` is slower than the stock attention."""
    if not gpu.runs_kernels(device.index):
        raise RefusedError("this GPU does not run the kernels")
    if decoder.dtype not in (torch.bfloat16, torch.float16):
        raise RefusedError(f"the model is in {decoder.dtype}, and not in bfloat16 or float16")
    for head_dim in {attrgetter(wiring.head_dim)(layer) for layer, wiring in layers}:
        if head_dim % 32 or head_dim > 256:
            raise RefusedError(f"the head size is {head_dim}, and not a multiple of 32 up to 256")
    if not _compat.MISSING_FOR_REPLAY and _compat.is_watched(by_profiler_too=False):
        raise RefusedError("a dispatch mode is active, which would not see a replayed step")
