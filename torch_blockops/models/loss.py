"""The loss of a causal language model, without the fp32 copies of the logits that the stock one makes.

Pickled models name `causal_lm_loss`, so it must not move.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.models.originals import has_original_loss
from torch_blockops.reference import cross_entropy as reference


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        maxima, sums = torch.ops.blockops._softmax_statistics.default(logits)
        ctx.save_for_backward(logits, labels, maxima, sums)
        return maxima - logits.gather(-1, labels) + sums.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, labels, *statistics = ctx.saved_tensors
        if torch.is_grad_enabled():
            return reference.backward(logits, grad, labels, *reference.softmax_statistics(logits)), None
        return torch.ops.blockops._cross_entropy_backward.default(logits, grad, labels, *statistics), None


def _is_ours(logits: Tensor, labels: Tensor, vocab_size: int) -> bool:
    """Inductor fuses the stock loss by itself. What is unusual or replaced goes to it too, and gets its errors."""
    return (
        not (torch.compiler.is_compiling() or _compat.in_transform() or _compat.may_have_tangents())
        and type(logits) is Tensor
        and logits.dtype is not torch.float64
        and labels.dtype is torch.int64
        and logits.shape == (*labels.shape, vocab_size)
        and has_original_loss()
    )


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """It has the arguments and the result of `ForCausalLMLoss` in `transformers`."""
    if not _is_ours(logits, labels if shift_labels is None else shift_labels, vocab_size):
        from transformers.loss.loss_utils import LOSS_MAPPING

        stock = LOSS_MAPPING["ForCausalLM"]
        return stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    targets = shift_labels.to(logits.device)[..., None]
    counted = targets != ignore_index
    losses = _CrossEntropy.apply(logits, targets * counted)
    count = counted.sum() if num_items_in_batch is None else num_items_in_batch
    return losses.where(counted, 0).sum() / (count.to(logits.device) if isinstance(count, Tensor) else count)
