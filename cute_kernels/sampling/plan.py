import math

from torch import Tensor

from cute_kernels.core.operands import VECTOR_BYTES, with_dense_rows
from cute_kernels.runtime import cache, device
from cute_kernels.sampling.kernel import VECTOR, SamplingKernel

_CLUSTER = 8
# A finite factor that is not 0 turns neither the largest logit nor minus infinity into NaN.
_LEAST_SHARPNESS, _MOST_SHARPNESS = 1e-37, 1e38


def launch(
    logits: Tensor, noise: Tensor | None, tokens: Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> device.Launch | None:
    if tokens.numel() == 0:
        return None
    rows, vocabulary, architecture = tokens.numel(), logits.shape[-1], device.architecture(logits.get_device())
    inputs = [_as_rows(each) for each in (logits, noise) if each is not None]
    strides = [_row_stride(each) * each.itemsize for each in inputs]
    is_aligned = math.gcd(VECTOR_BYTES, *strides, *(each.data_ptr() for each in inputs)) == VECTOR_BYTES
    # The cluster's size follows the GPU alone, so that a row's token does not depend on the batch.
    ctas = _CLUSTER if architecture.overlaps_launches else 1
    kernel = SamplingKernel(
        architecture, logits.dtype, noise is not None, is_aligned and vocabulary % VECTOR == 0, ctas
    )
    sharpness = min(max(math.log2(math.e) / temperature, _LEAST_SHARPNESS), _MOST_SHARPNESS)
    numbers = rows, vocabulary, top_k if top_k < vocabulary else 0, sharpness, top_p, min_p
    return device.run(cache.load(kernel), [tokens, *inputs], *strides, *numbers)


def _as_rows(tensor: Tensor) -> Tensor:
    """The tensor itself where it can be, since a replay knows only the call's own tensors."""
    rows = with_dense_rows(tensor.reshape(-1, tensor.shape[-1]))
    return tensor if rows.data_ptr() == tensor.data_ptr() else rows


def _row_stride(tensor: Tensor) -> int:
    return tensor.view(-1, tensor.shape[-1]).stride(0) if tensor.numel() > tensor.shape[-1] else 0
