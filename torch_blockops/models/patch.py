import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from torch_blockops import gpu
from torch_blockops.generation.entry import set_loop
from torch_blockops.models import originals, patched
from torch_blockops.models.families import FAMILIES
from torch_blockops.models.loss import causal_lm_loss
from torch_blockops.ops import checks
from torch_blockops.training.fused_loss import language_models_in, set_fused_loss

Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model, *, generate: bool = True, fused_loss: bool = False) -> Model:
    """Send a Hugging Face model's norms, RoPE, gated activations and loss through our ops, and return the model.

    It knows Llama, Mistral, Qwen2, Qwen3 and Gemma 3. Only this model changes, and its state dict stays as it was.

    Args:
        generate: whether `model.generate` on a GPU replays a CUDA graph of fused layers, or runs the stock loop.
        fused_loss: whether a call with `labels` uses `linear_cross_entropy`. Its `logits` are then None.
    """
    checks.module("patch", model)
    bases = {base for module in model.modules() for base in type(module).__mro__}
    if not any(patched.is_stock(base) and base.__name__.endswith("DecoderLayer") for base in bases):
        raise ValueError(
            f"blockops.patch: {type(model).__name__} has no decoder layer of a known family "
            f"({', '.join(family.title for family in FAMILIES)}); "
            'torch.compile(model, backend="blockops") takes any model'
        )
    with_fused_loss = language_models_in(model) if fused_loss else []
    left = set(_attention_with_other_tables(model))
    # A subclass may have another `forward`, so only the stock classes themselves are replaced.
    for module in model.modules():
        stock: Any = type(module)
        if patched.is_stock(stock) and patched.is_replaceable(stock) and module not in left:
            module.__class__ = patched.subclass(stock)
            # Accelerate's hooks call the `forward` that they found.
            if getattr(getattr(module, "_old_forward", None), "__func__", None) is stock.forward:
                module.__dict__["_old_forward"] = types.MethodType(type(module).forward, module)
        if _has_stock_causal_loss(module):
            module.loss_function = causal_lm_loss  # type: ignore[assignment]
        # The class with the fused loss derives from the one with the loop.
        set_fused_loss(module, False)
        set_loop(module, generate)
        set_fused_loss(module, module in with_fused_loss)
    # The DSL takes seconds to import, which a server's first request should not wait for.
    for index in {each.get_device() for each in model.parameters() if each.is_cuda}:
        gpu.runs_kernels(index)
    return model


def _attention_with_other_tables(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for owner in model.modules():
        if any("rotary" in name and not originals.makes_original_tables(each) for name, each in owner.named_children()):
            yield from (module for module in owner.modules() if type(module).__name__.endswith("Attention"))


def _has_stock_causal_loss(module: Any) -> bool:
    # Asking a model without a head for its loss would log a warning.
    if getattr(module, "loss_type", None) != "ForCausalLM" or not hasattr(type(module), "loss_function"):
        return False
    from transformers.loss.loss_utils import ForCausalLMLoss

    return module.loss_function is ForCausalLMLoss
