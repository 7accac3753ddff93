"""One pass over the tokens, a chunk at a time: the head's product, the losses and any of the gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops.ops import checks
from torch_blockops.reference.precision import gradient_dtype

# Each chunk rounds a 16-bit gradient of the weight once more. Beyond this many, it is summed in fp32.
_MOST_NARROW_SUMS = 16


def run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    grad_losses: Tensor | None,
    wanted: list[bool],
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    chunk_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each token's loss, and the gradients of x, the weight and the bias, of which those not wanted are empty.

    `x` is `[N, K]`, in the dtype of the products. `grad_losses` is `[N]`.
    """
    losses, grad_x, grad_weight, grad_bias = _outputs(x, weight, bias, labels, grad_losses, wanted)
    counted = labels != ignore_index
    chunks = _places(labels, counted, len(weight)).split(chunk_size)
    if not len(chunks[0]):
        return losses, grad_x, grad_weight.zero_(), grad_bias
    if len(chunks) > _MOST_NARROW_SUMS:
        grad_weight = torch.empty_like(grad_weight, dtype=gradient_dtype(grad_weight))
    matrix, offsets = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        for places in chunks:
            is_counted = counted[places, None]
            rows, targets = x[places].where(is_counted, 0), labels[places, None] * is_counted
            logits = _transformed(F.linear(rows, matrix, offsets), logit_scale, softcap)
            maxima, sums = torch.ops.blockops._softmax_statistics.default(logits)
            losses[places] = (maxima - logits.gather(-1, targets) + sums.log()).where(is_counted, 0)[:, 0]
            if grad_losses is None:
                del logits
                continue
            by_row = grad_losses[places, None].where(is_counted, 0) * logit_scale
            if softcap is None:
                torch.ops.blockops._cross_entropy_backward_inplace.default(
                    grad := logits, by_row, targets, maxima, sums
                )
            else:
                grad = torch.ops.blockops._cross_entropy_backward.default(logits, by_row, targets, maxima, sums)
                grad.addcmul_(grad, logits.div_(softcap).square_(), value=-1)
            del logits
            grad = grad.to(x.dtype)
            if wanted[0]:
                grad_x[places] = grad @ matrix
            if wanted[1]:
                _add_product(grad_weight, grad.T, rows, is_first=places is chunks[0])
            if wanted[2]:
                grad_bias += grad.sum(0, dtype=grad_bias.dtype)
            del grad
    return losses, grad_x, grad_weight.to(weight.dtype), grad_bias


def _outputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, _: Tensor | None, wanted: list[bool], *__: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Zeros, but for the weight's gradient, which the first chunk writes."""
    wide = gradient_dtype(x)
    return (
        x.new_zeros(labels.shape, dtype=wide),
        x.new_zeros(x.shape if wanted[0] else 0),
        weight.new_empty(weight.shape if wanted[1] else 0),
        x.new_zeros(weight.shape[0] if wanted[2] else 0, dtype=wide),
    )


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _places(labels: Tensor, counted: Tensor, classes: int) -> Tensor:
    """The tokens to multiply. Finding them waits for the GPU, which a CUDA graph cannot do, so it takes them all."""
    if is_capturing(labels):
        return torch.arange(len(labels), device=labels.device)
    outside = counted & ((labels < 0) | (labels >= classes))
    if outside.any():
        needed = f"from 0 to {classes - 1}, or ignore_index"
        raise checks.bad_value("linear_cross_entropy", "a label", int(labels[outside][0]), needed)
    return counted.nonzero()[:, 0]


def _transformed(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    if scale == 1 and cap is None:
        return logits
    logits = logits.to(gradient_dtype(logits))
    return logits.mul_(scale) if cap is None else logits.mul_(scale / cap).tanh_().mul_(cap)


def _add_product(total: Tensor, a: Tensor, b: Tensor, *, is_first: bool) -> None:
    beta = int(not is_first)
    if total.is_cuda and total.dtype is torch.float32 and a.itemsize == 2:
        torch.addmm(total, a, b, beta=beta, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)


# A compiler could follow neither the loop nor its count of tokens.
run_as_op = torch.library.custom_op("blockops::_linear_cross_entropy", run, mutates_args=())
run_as_op.register_fake(_outputs)
