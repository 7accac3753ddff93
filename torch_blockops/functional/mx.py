import torch
from torch import Tensor

from torch_blockops.ops.registry import call


def quantize_mxfp4(x: Tensor, *, scale_layout: str = "row", scale_rule: str = "floor") -> tuple[Tensor, Tensor]:
    """Return `(data, scales)`: two E2M1 codes to a uint8, and an E8M0 scale for each 32 values of a row.

    Args:
        x: `[..., K]`, with K a multiple of 32.
        scale_layout: `"row"` for `[..., K/32]`, or `"swizzled"` for the tiles that Blackwell's tensor cores read.
        scale_rule: how a block's largest magnitude picks its power of two. `"floor"` is the MX standard's rule,
            `"even"` first rounds that magnitude to the element's precision, and `"rceil"` never saturates.
    """
    return call("quantize_mxfp4", x, scale_layout=scale_layout, scale_rule=scale_rule)


def dequantize_mxfp4(
    data: Tensor, scales: Tensor, *, scale_layout: str = "row", dtype: torch.dtype | None = None
) -> Tensor:
    """Decode the output of `quantize_mxfp4` in fp32, and round once to `dtype` (bf16 by default)."""
    return call("dequantize_mxfp4", data, scales, scale_layout=scale_layout, dtype=dtype)


def rms_norm_mxfp4(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_rule: str = "floor",
) -> tuple[Tensor, Tensor]:
    """Return the `(data, scales)` of `rms_norm` followed by `quantize_mxfp4`, from one kernel."""
    return call(
        "rms_norm_mxfp4", x, weight, eps, weight_offset=weight_offset, scale_layout=scale_layout, scale_rule=scale_rule
    )


def fused_add_rms_norm_mxfp4(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_rule: str = "floor",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `(data, scales, h)` of `fused_add_rms_norm` followed by `quantize_mxfp4`, from one kernel.

    Only `h` carries a gradient.
    """
    return call(
        "fused_add_rms_norm_mxfp4",
        x,
        residual,
        weight,
        eps,
        weight_offset=weight_offset,
        scale_layout=scale_layout,
        scale_rule=scale_rule,
    )


def swiglu_mxfp4(
    gate: Tensor, up: Tensor, *, scale_layout: str = "row", scale_rule: str = "floor"
) -> tuple[Tensor, Tensor]:
    """Return the `(data, scales)` of `swiglu` followed by `quantize_mxfp4`, from one kernel."""
    return call("swiglu_mxfp4", gate, up, scale_layout=scale_layout, scale_rule=scale_rule)


def quantize_mxfp8(x: Tensor, *, scale_layout: str = "row", scale_rule: str = "floor") -> tuple[Tensor, Tensor]:
    """Return `(data, scales)`: E4M3 values, and an E8M0 scale for each 32. The arguments are `quantize_mxfp4`'s."""
    return call("quantize_mxfp8", x, scale_layout=scale_layout, scale_rule=scale_rule)


def dequantize_mxfp8(
    data: Tensor, scales: Tensor, *, scale_layout: str = "row", dtype: torch.dtype | None = None
) -> Tensor:
    """Decode the output of `quantize_mxfp8` in fp32, and round once to `dtype` (bf16 by default)."""
    return call("dequantize_mxfp8", data, scales, scale_layout=scale_layout, dtype=dtype)


def rms_norm_mxfp8(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_rule: str = "floor",
) -> tuple[Tensor, Tensor]:
    """Return the `(data, scales)` of `rms_norm` followed by `quantize_mxfp8`, from one kernel."""
    return call(
        "rms_norm_mxfp8", x, weight, eps, weight_offset=weight_offset, scale_layout=scale_layout, scale_rule=scale_rule
    )


def fused_add_rms_norm_mxfp8(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_rule: str = "floor",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `(data, scales, h)` of `fused_add_rms_norm` followed by `quantize_mxfp8`, from one kernel.

    Only `h` carries a gradient.
    """
    return call(
        "fused_add_rms_norm_mxfp8",
        x,
        residual,
        weight,
        eps,
        weight_offset=weight_offset,
        scale_layout=scale_layout,
        scale_rule=scale_rule,
    )


def swiglu_mxfp8(
    gate: Tensor, up: Tensor, *, scale_layout: str = "row", scale_rule: str = "floor"
) -> tuple[Tensor, Tensor]:
    """Return the `(data, scales)` of `swiglu` followed by `quantize_mxfp8`, from one kernel."""
    return call("swiglu_mxfp8", gate, up, scale_layout=scale_layout, scale_rule=scale_rule)


def mxfp4_linear(x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` in x's dtype, for an `[N, K]` weight as `quantize_mxfp4` returns it.

    `scales` may also be uint8, as checkpoints hold them. `x` and `bias` have gradients. On a GPU, a row's last bits may
    depend on how many rows come with it.
    """
    return call("mxfp4_linear", x, data, scales, bias)
