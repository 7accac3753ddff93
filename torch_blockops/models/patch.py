import logging
import types
from typing import Any, TypeVar

import torch

from torch_blockops.generation.entry import set_loop
from torch_blockops.models import patched
from torch_blockops.models.loss import causal_lm_loss
from torch_blockops.models.recognition.attentions import NOTE
from torch_blockops.models.survey import Verdict, summary, survey
from torch_blockops.ops import checks
from torch_blockops.tracing.tracer import stock_class
from torch_blockops.training.fused_loss import language_models_in, set_fused_loss
from torch_blockops.training.recomputing import RECOMPUTES

_LOGGER = logging.getLogger("torch_blockops.patch")
Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model, *, generate: bool = True, fused_loss: bool = False) -> Model:
    """Send a model's norms, RoPE, gated activations and loss through our ops, and return the model.

    It goes by what each module computes, and leaves what it cannot prove: `explain(model)` says which, and why. Only
    this model changes, and its state dict stays as it was.

    Args:
        generate: whether `model.generate` on a GPU replays a CUDA graph of fused layers, or runs the stock loop.
        fused_loss: whether a call with `labels` uses `linear_cross_entropy`. Its `logits` are then None. To save more
            memory, the backward pass then also computes each MLP's gated activation again.
    """
    checks.module("patch", model)
    verdicts = survey(model)
    for line, count in summary(verdicts).items():
        _LOGGER.info("blockops: %d of %s.", count, line)
    if not any(verdict.runs_our_ops for verdict in verdicts):
        raise ValueError(
            f"blockops.patch: {type(model).__name__} has no RMSNorm, gated activation or RoPE that can be recognized; "
            'explain(model) says why, and torch.compile(model, backend="blockops") takes any model'
        )
    with_fused_loss = language_models_in(model) if fused_loss else []
    for verdict in verdicts:
        _carry_out(verdict)
        if verdict.kind == "rewired":
            vars(verdict.module)[RECOMPUTES] = fused_loss
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            vars(module)[patched.IN_PATCHED_MODEL] = True
        if _has_stock_causal_loss(module):
            module.loss_function = causal_lm_loss  # type: ignore[assignment]
        # The class with the fused loss derives from the one with the loop.
        set_fused_loss(module, False)
        set_loop(module, generate)
        set_fused_loss(module, module in with_fused_loss)
    return model


def _carry_out(verdict: Verdict) -> None:
    module, before, stock = verdict.module, type(verdict.module), stock_class(verdict.module)
    after: Any = stock if verdict.kind is None else patched.subclass(stock, verdict.kind)
    state = vars(module)
    if verdict.note is not None:
        state[NOTE] = verdict.note
    elif before is not after:
        state.pop(NOTE, None)
    if before is not after:
        module.__class__ = after
        # Accelerate's hooks call the `forward` that they found.
        if getattr(state.get("_old_forward"), "__func__", None) is before.forward:
            state["_old_forward"] = types.MethodType(after.forward, module)


def _has_stock_causal_loss(module: Any) -> bool:
    # Asking a model without a head for its loss would log a warning.
    if getattr(module, "loss_type", None) != "ForCausalLM" or not hasattr(type(module), "loss_function"):
        return False
    from transformers.loss.loss_utils import ForCausalLMLoss

    return module.loss_function is ForCausalLMLoss
