import math
from collections.abc import Sequence

from torch import Tensor

from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.gated_delta.kernel import GatedDeltaKernel, Tensors
from cute_kernels.runtime import cache, device

_HEAD_SIZES = 16, 32, 64, 128
# The kernel is unrolled over these.
_MOST_TAPS = _MOST_GROUP = 8


def takes(state: Tensor, key_heads: int, taps: int) -> bool:
    _, heads, *sizes = state.shape
    return all(each in _HEAD_SIZES for each in sizes) and taps <= _MOST_TAPS and heads <= key_heads * _MOST_GROUP


def launch(given: Sequence[Tensor], y: Tensor, key_heads: int, eps: float) -> device.Launch | None:
    if y.numel() == 0:
        return None
    tensors = Tensors._make([*given, y])
    state, (batch, heads, key_dim, value_dim) = tensors.state, tensors.state.shape
    steps = (4 * stride for size, stride in zip(state.shape[:-1], state.stride(), strict=False) if size > 1)
    kernel = GatedDeltaKernel(
        device.architecture(y.get_device()),
        tuple(each.dtype for each in tensors),
        heads // key_heads,
        key_dim,
        value_dim,
        tensors.conv_weight.shape[1],
        state.stride(-1) == 1 and math.gcd(state.data_ptr(), *steps) % VECTOR_BYTES == 0,
    )
    strides = [stride for each in tensors for stride in each.stride()]
    return device.run(cache.load(kernel), tensors, *strides, batch, key_heads, eps)
