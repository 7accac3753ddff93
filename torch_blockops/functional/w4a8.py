import torch
from torch import Tensor

from torch_blockops.ops.registry import call


def w4a8_linear(
    x: Tensor,
    x_scales: Tensor,
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    inverse_global_scale: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias` for FP8 rows and a 4-bit weight, on Hopper's FP8 tensor cores.

    The weight is rounded a second time, to E4M3. Only the bias has a gradient.

    Args:
        x, x_scales: E4M3 `[..., K]` and fp32 `[..., 1]`, from `quantize_fp8(block="row")` or one of its fused forms.
        data, scales, global_scale: an NVFP4 weight of `[N, K]`, or an MXFP4 one if there is no `global_scale`.
        inverse_global_scale: whether `global_scale` holds the reciprocal, as compressed-tensors checkpoints do.
        dtype: bf16 (the default), fp16 or fp32.
    """
    return call(
        "w4a8_linear",
        x,
        x_scales,
        data,
        scales,
        global_scale,
        bias,
        inverse_global_scale=inverse_global_scale,
        dtype=dtype,
    )
