import copy
import functools
import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_blockops import _compat
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import casts, checks
from torch_blockops.quantization._compat import is_sharded
from torch_blockops.reference.precision import gradient_dtype
from torch_blockops.training.loss_gradients import Loss, Settings

_NAME = "linear_cross_entropy"
# For Llama 3 that is 2048 tokens. Each chunk reads the weight again, and adds to its gradient.
_LOGITS_IN_A_CHUNK = 2**28


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor | QuantizedLinear,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    num_items_in_batch: Tensor | int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """Return the cross entropy of `F.linear(x, weight, bias)` in fp32, with only a chunk of the logits in memory.

    Args:
        x: `[..., K]`.
        weight: `[V, K]`, or a quantized layer of `torch_blockops.nn`, which brings its own bias.
        labels: int64 `[...]`. They are not shifted.
        ignore_index: the label of the tokens that have no loss and cost no product.
        reduction: `"mean"` over the other tokens, `"sum"`, or `"none"` for a loss in the shape of `labels`.
        num_items_in_batch: what the mean divides by in place of their number, as when gradients are accumulated.
        logit_scale: multiplies the logits. It is the reciprocal of a temperature.
        softcap: the scaled logits `z` become `softcap * tanh(z / softcap)`.
        chunk_size: the tokens in a chunk. By default a chunk has about 2^28 logits.
    """
    if not torch.compiler.is_compiling() and _compat.in_transform():
        raise RuntimeError(f"blockops.{_NAME} does not work under torch.func")
    layer, matrix = (weight, None) if isinstance(weight, QuantizedLinear) else (None, weight)
    if layer is not None and bias is not None:
        raise checks.bad_value(_NAME, "bias", "a tensor", "None, since a quantized layer has its own")
    bias = bias if layer is None else layer.bias
    classes = _checked_classes(x, weight, labels, bias)
    _check_options(reduction, num_items_in_batch, logit_scale, softcap, chunk_size)
    is_mixed = torch.is_autocast_enabled(x.device.type) and casts.is_mixable(x)
    if is_mixed:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    for name, tensor in (("weight", matrix), ("bias", bias)):
        if tensor is not None and not (is_mixed and casts.is_mixable(tensor)) and layer is None:
            checks.dtype(_NAME, name, tensor.dtype, (x.dtype,), ", that of x")

    decode = None
    if layer is not None and torch.compiler.is_compiling():
        # The compiler would save the decoded weight for the backward pass, but a strict export takes no checkpoint.
        make = layer._decoded_weight
        matrix = make(x.dtype) if _is_exporting() else checkpoint(make, x.dtype, use_reentrant=False)
    elif layer is not None:
        # The copy keeps these buffers for the backward pass, even if `functional_call` takes them back.
        decode = functools.partial(copy.copy(layer)._decoded_weight, x.dtype)
    divisor = None
    if reduction != "none":
        count = (labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        divisor = _as_scalar(1 if reduction == "sum" else count, x)
    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in (x, matrix, bias)]
    chunk_size = chunk_size or max(_LOGITS_IN_A_CHUNK // classes // 128, 1) * 128
    settings = Settings(ignore_index, logit_scale, softcap, chunk_size)
    rows = x.reshape(labels.numel(), x.shape[-1])
    loss = Loss.apply(rows, matrix, bias, labels.flatten(), divisor, decode, wanted, settings)
    return loss.view(labels.shape) if divisor is None else loss


# Traced, this would be true in any compiled call of PyTorch 2.11.
@_compat.constant_when_compiled
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _as_scalar(count: Tensor | int, x: Tensor) -> Tensor:
    if isinstance(count, Tensor):
        return count.detach().reshape(()).to(x.device, gradient_dtype(x))
    return x.new_ones((), dtype=gradient_dtype(x)) * count


def _checked_classes(x: Tensor, weight: Tensor | QuantizedLinear, labels: Tensor, bias: Tensor | None) -> int:
    if isinstance(weight, QuantizedLinear):
        if is_sharded(weight):
            raise TypeError(f"blockops.{_NAME}: weight is split across processes, but must be whole")
        shape, held = [weight.out_features, weight.in_features], getattr(weight, weight._weight_buffers[0])
    elif isinstance(weight, Tensor):
        shape, held = list(weight.shape), weight
    else:
        raise TypeError(f"blockops.{_NAME}: weight is a {type(weight).__name__}, but must be a tensor or quantized")
    for name, tensor in (("x", x), ("weight", held), ("labels", labels), ("bias", bias)):
        if not isinstance(tensor, Tensor) and (name != "bias" or tensor is not None):
            raise TypeError(f"blockops.{_NAME}: {name} is a {type(tensor).__name__}, but must be a tensor")
        if hasattr(tensor, "device_mesh"):
            raise TypeError(f"blockops.{_NAME}: {name} is a DTensor, but must be a plain tensor")
        if tensor is not None:
            checks.same_device(_NAME, name, tensor, "x", x)
    checks.floating(_NAME, "x", x)
    checks.has_rows(_NAME, "x", x)
    if len(shape) != 2 or shape[0] == 0 or shape[1] != x.shape[-1]:
        raise checks.bad_value(_NAME, "the shape of weight", shape, f"[V, {x.shape[-1]}], with V above 0")
    checks.dtype(_NAME, "labels", labels.dtype, (torch.int64,))
    if not checks.has_one_of(labels, [x.shape[:-1]]):
        raise checks.bad_shape(_NAME, "labels", labels, f"{list(x.shape[:-1])}, one for each row of x")
    if bias is not None and not checks.has_one_of(bias, [(shape[0],)]):
        raise checks.bad_shape(_NAME, "bias", bias, f"[{shape[0]}], the rows of weight")
    return shape[0]


def _check_options(
    reduction: str, count: Tensor | int | None, logit_scale: float, softcap: float | None, chunk_size: int | None
) -> None:
    checks.option(_NAME, "reduction", reduction, ("mean", "sum", "none"))
    if count is not None and reduction != "mean":
        raise checks.bad_value(_NAME, "reduction", repr(reduction), "'mean' if num_items_in_batch is given")
    if isinstance(count, Tensor) and count.numel() != 1:
        raise checks.bad_shape(_NAME, "num_items_in_batch", count, "that of one number")
    for name, number in (("num_items_in_batch", count), ("logit_scale", logit_scale), ("softcap", softcap)):
        if isinstance(number, Tensor) and number.requires_grad and torch.is_grad_enabled():
            raise checks.bad_value(_NAME, name, "a tensor that requires a gradient", "a constant, since it gets none")
    if isinstance(chunk_size, float):
        raise checks.bad_value(_NAME, "chunk_size", chunk_size, "an integer")
    for name, value in (("logit_scale", logit_scale), ("softcap", softcap), ("chunk_size", chunk_size)):
        if value is not None and not 0 < value < math.inf:
            raise checks.bad_value(_NAME, name, value, "finite and above 0")
