import torch
from torch import Tensor

from torch_blockops.ops import checks
from torch_blockops.ops.registry import call


def nvfp4_global_scale(x: Tensor) -> Tensor:
    """Return the 0-d fp32 scale that maps the largest finite magnitude in `x` to the top of NVFP4's range."""
    return call("nvfp4_global_scale", x)


def norm_global_scale(weight: Tensor, *, weight_offset: float = 0.0) -> Tensor:
    """Return a global scale that fits every output of an RMSNorm with this weight, without calibration.

    Before rounding, no output exceeds `sqrt(K) * max|weight + weight_offset|`.
    """
    checks.floating("norm_global_scale", "weight", weight)
    if weight.ndim != 1:
        raise checks.bad_shape("norm_global_scale", "weight", weight, "[K]")
    return nvfp4_global_scale((weight.detach().float() + weight_offset) * weight.shape[0] ** 0.5)


def quantize_nvfp4(
    x: Tensor, global_scale: Tensor, *, scale_layout: str = "row", scale_rule: str = "max"
) -> tuple[Tensor, Tensor]:
    """Return `(data, scales)`: two E2M1 codes to a uint8, and an E4M3 scale for each 16 values of a row.

    Args:
        x: `[..., K]`, with K a multiple of 16.
        global_scale: one fp32 element on x's device. Its value must be finite and at least 2^-120.
        scale_layout: `"row"` for `[..., K/16]`, or `"swizzled"` for the tiles that Blackwell's tensor cores read.
        scale_rule: `"max"` maps each block's largest magnitude to the largest code. `"mse"` tries five scales
            and keeps the one with the least squared error.
    """
    return call("quantize_nvfp4", x, global_scale, scale_layout=scale_layout, scale_rule=scale_rule)


def dequantize_nvfp4(
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    *,
    scale_layout: str = "row",
    dtype: torch.dtype | None = None,
    inverse_global_scale: bool = False,
) -> Tensor:
    """Decode the output of `quantize_nvfp4` in fp32, and round once to `dtype` (bf16 by default).

    With `inverse_global_scale`, `global_scale` holds 1/g, as compressed-tensors checkpoints do.
    """
    return call(
        "dequantize_nvfp4",
        data,
        scales,
        global_scale,
        scale_layout=scale_layout,
        dtype=dtype,
        inverse_global_scale=inverse_global_scale,
    )


def rms_norm_nvfp4(
    x: Tensor,
    weight: Tensor | None,
    global_scale: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_rule: str = "max",
) -> tuple[Tensor, Tensor]:
    """Return the `(data, scales)` of `rms_norm` followed by `quantize_nvfp4`, to the bit, from one kernel."""
    return call(
        "rms_norm_nvfp4",
        x,
        weight,
        global_scale,
        eps,
        weight_offset=weight_offset,
        scale_layout=scale_layout,
        scale_rule=scale_rule,
    )


def fused_add_rms_norm_nvfp4(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    global_scale: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_rule: str = "max",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `(data, scales, h)` of `fused_add_rms_norm` followed by `quantize_nvfp4`, from one kernel.

    Only `h` carries a gradient.
    """
    return call(
        "fused_add_rms_norm_nvfp4",
        x,
        residual,
        weight,
        global_scale,
        eps,
        weight_offset=weight_offset,
        scale_layout=scale_layout,
        scale_rule=scale_rule,
    )


def swiglu_nvfp4(
    gate: Tensor, up: Tensor, global_scale: Tensor, *, scale_layout: str = "row", scale_rule: str = "max"
) -> tuple[Tensor, Tensor]:
    """Return the `(data, scales)` of `swiglu` followed by `quantize_nvfp4`, to the bit, from one kernel."""
    return call("swiglu_nvfp4", gate, up, global_scale, scale_layout=scale_layout, scale_rule=scale_rule)


def nvfp4_linear(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    bias: Tensor | None = None,
    *,
    inverse_global_scale: bool = False,
) -> Tensor:
    """Return `x @ weight.T + bias` in x's dtype, for an `[N, K]` weight as `quantize_nvfp4` returns it.

    `x` and `bias` have gradients. On a GPU, a row's last bits may depend on how many rows come with it.
    With `inverse_global_scale`, `global_scale` holds 1/g, as compressed-tensors checkpoints do.
    """
    return call("nvfp4_linear", x, data, scales, global_scale, bias, inverse_global_scale=inverse_global_scale)
