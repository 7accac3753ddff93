"""Subclasses of causal language models, whose `forward` joins the head and the loss when it is given labels.

Pickled models name `blank`, so it must not move.
"""

import dataclasses
import functools
import inspect
import types
import warnings
from typing import Any

import torch

from torch_blockops import _compat
from torch_blockops.models import originals
from torch_blockops.models.loss import causal_lm_loss
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization._compat import is_pretrained_model, placement_hook
from torch_blockops.training.pending_logits import PendingHead, PendingLogits, pending_loss


def language_models_in(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those whose own `forward` calls `lm_head` and `loss_function`."""
    found = [each for each in model.modules() if is_pretrained_model(each) and _has_head_and_loss(type(each))]
    if not found:
        raise ValueError(
            f"blockops.patch: fused_loss is True, but {type(model).__name__} holds no model whose forward calls its "
            "lm_head and its loss_function"
        )
    return found


def _has_head_and_loss(cls: Any) -> bool:
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    # `super()` would not take the stand-in for the model.
    if code is None or "__class__" in code.co_freevars:
        return False
    return {"lm_head", "loss_function"} <= set(code.co_names) and "labels" in inspect.signature(cls.forward).parameters


def set_fused_loss(model: Any, is_fused: bool) -> None:
    cls: Any = type(model)
    if is_fused == ("_blockops_fuses_loss" in vars(cls)):
        return
    model.__class__ = _subclass(cls) if is_fused else cls.__bases__[0]
    # Accelerate's hooks call the `forward` that they found.
    if getattr(vars(model).get("_old_forward"), "__func__", None) is cls.forward:
        vars(model)["_old_forward"] = types.MethodType(type(model).forward, model)


def blank(of_base: Any) -> Any:
    base: Any = type(of_base)
    return object.__new__(_subclass(base))


class _WithPendingLogits:
    """The model as its `forward` sees it. The model itself does not change, since another thread may be calling it."""

    def __init__(self, model: Any) -> None:
        object.__setattr__(self, "_model", model)

    @property
    def lm_head(self) -> PendingHead:
        return PendingHead(self._model.lm_head)

    loss_function = staticmethod(pending_loss)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)


def _obstacle(model: Any) -> str | None:
    from transformers.loss.loss_utils import ForCausalLMLoss

    head = model.lm_head
    if type(head) is not torch.nn.Linear and not (
        isinstance(head, QuantizedLinear) and type(head).__module__.startswith("torch_blockops.nn.")
    ):
        return f"lm_head is a {type(head).__module__}.{type(head).__name__}"
    if hasattr(getattr(head, "weight", None), "device_mesh"):
        return "lm_head is sharded"
    if hasattr(getattr(head, "weight", None), "__tensor_flatten__"):
        return "lm_head has a tensor subclass for its weight"
    hook = placement_hook(head) if "forward" in vars(head) else None
    is_hooked = _compat.has_call_hooks(head)
    if is_hooked or ("forward" in vars(head) and (hook is None or hook.offload)) or not _has_own_forward(type(head)):
        return "lm_head has a hook, or its forward has been replaced"
    if model.loss_function not in (causal_lm_loss, ForCausalLMLoss) or not _has_stock_loss():
        return "the loss function has been replaced"
    return None


def _has_own_forward(cls: type) -> bool:
    return originals.has_original_forward(cls)


def _has_stock_loss() -> bool:
    return originals.has_original_loss()


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(each for each in output if not isinstance(each, PendingLogits))
    fields = {each.name: getattr(output, each.name) for each in dataclasses.fields(output)}
    return type(output)(**{name: each for name, each in fields.items() if not isinstance(each, PendingLogits)})


@functools.cache
def _subclass(base: Any) -> type:
    stock = base.forward
    place = list(inspect.signature(stock).parameters).index("labels") - 1
    # Dynamo cannot follow these, and then asks once for each compile.
    torch.compiler.assume_constant_result(_has_own_forward)
    torch.compiler.assume_constant_result(_has_stock_loss)

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (args[place] if len(args) > place else kwargs.get("labels")) is not None:
            obstacle = _obstacle(self) if base.forward is stock else "the model's forward has been replaced"
            if obstacle is None:
                return _without_logits(stock(_WithPendingLogits(self), *args, **kwargs))
            if not torch.compiler.is_compiling():
                warnings.warn(f"blockops.patch: the loss is computed from whole logits, since {obstacle}", stacklevel=1)
        return base.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not _subclass(base):
            return base.__reduce_ex__(self, protocol)
        # The base may be a class of ours too, which only its instances can name.
        return blank, (object.__new__(base),), self.__getstate__()

    # `transformers` takes a class from any other module for custom code, and reads that module's source.
    members = {"__module__": base.__module__, "__doc__": base.__doc__, "__reduce_ex__": reduce}
    cls: Any = type(base.__name__, (base,), members | {"forward": forward, "_blockops_fuses_loss": True})
    # A decoding step has no labels, so its trace takes the base's `forward`.
    cls._blockops_stock, cls._blockops_class, cls._blockops_forward = base, cls, cls.forward
    return cls
