"""Stands for a model's logits between its head and its loss, so that the model's own `forward` still runs."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops.functional.cross_entropy import linear_cross_entropy
from torch_blockops.nn.quantized_linear import QuantizedLinear


def _refuse(use: str) -> NoReturn:
    raise NotImplementedError(
        f"blockops.patch: this model applies {use} to its logits, which fused_loss=True cannot do; patch without it"
    )


class PendingLogits:
    """`scale * head(x)`, or with a cap `cap * tanh(scale * head(x))`. It refuses whatever else is done to it."""

    def __init__(self, head: Any, x: Tensor, scale: float = 1.0, cap: float | None = None) -> None:
        self._head, self._x, self._scale, self._cap = head, x, scale, cap

    def __mul__(self, factor: Any) -> "PendingLogits":
        if not isinstance(factor, int | float) or not factor > 0:
            _refuse("a factor that is no positive number")
        if self._cap is None:
            return PendingLogits(self._head, self._x, self._scale * factor)
        return PendingLogits(self._head, self._x, self._scale, self._cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "PendingLogits":
        return self * (1 / divisor)

    def tanh(self) -> "PendingLogits":
        if self._cap is not None:
            _refuse("a second tanh")
        return PendingLogits(self._head, self._x, self._scale, 1.0)

    def float(self) -> "PendingLogits":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].tanh() if function is torch.tanh and not kwargs else _refuse(function.__name__)

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("an index")

    def __add__(self, other: Any) -> NoReturn:
        _refuse("a sum")

    __radd__ = __sub__ = __rsub__ = __add__

    def __getattr__(self, name: str) -> NoReturn:
        # `transformers` looks for attributes in whatever a model returns.
        raise AttributeError(
            f"blockops.patch: with fused_loss=True, logits have no {name}; patch this model without it"
        )


class PendingHead:
    """It has the head's attributes, since Mamba, for one, casts the input to the weight's dtype."""

    def __init__(self, head: Any) -> None:
        self._head = head

    def __call__(self, x: Tensor) -> PendingLogits:
        return PendingLogits(self._head, x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


def pending_loss(
    logits: PendingLogits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """It has the arguments and the result of `ForCausalLMLoss` in `transformers`."""
    if not isinstance(logits, PendingLogits):
        _refuse("a product of its own")
    head, cap = logits._head, logits._cap
    weight, bias = (head, None) if isinstance(head, QuantizedLinear) else (head.weight, head.bias)
    # In a model that is split among devices, the head's own hook would have moved its input.
    held: Any = next(head.buffers()) if weight is head else weight
    x = logits._x.to(held.device)
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    return linear_cross_entropy(
        x.flatten(0, -2),
        weight,
        shift_labels.flatten().to(x.device),
        bias,
        ignore_index=ignore_index,
        num_items_in_batch=num_items_in_batch,
        logit_scale=logits._scale * (cap or 1),
        softcap=cap,
    )
