import torch
from torch import Tensor

from torch_blockops.ops.registry import call


def quantize_fp8(
    x: Tensor,
    *,
    block: str = "1x128",
    scale_layout: str = "row",
    scale_format: str = "fp32",
    eps: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(data, scales)`: FP8 values, and a scale for each block. Blocks at the edges may be partial.

    Args:
        block: `"1x128"` along each row, `"128x128"` over the last two dimensions, or `"row"` for one scale a row.
        scale_layout: `"row"` is contiguous. `"column"` is what cuBLAS and DeepGEMM read on Hopper.
        scale_format: `"fp32"`; `"pow2"` for fp32 powers of two; `"ue8m0"` for their exponents, four to an int32.
        eps: the least that a block's largest magnitude counts as.
        dtype: `torch.float8_e4m3fn` (the default) or `torch.float8_e5m2`.
    """
    return call(
        "quantize_fp8", x, block=block, scale_layout=scale_layout, scale_format=scale_format, eps=eps, dtype=dtype
    )


def quantize_fp8_transposed(
    x: Tensor,
    *,
    block: str = "1x128",
    scale_layout: str = "row",
    scale_format: str = "fp32",
    eps: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `quantize_fp8(x.mT)`, with contiguous data and without a transposed copy of `x`."""
    return call(
        "quantize_fp8_transposed",
        x,
        block=block,
        scale_layout=scale_layout,
        scale_format=scale_format,
        eps=eps,
        dtype=dtype,
    )


def quantize_fp8_dual(
    x: Tensor,
    *,
    block: str = "1x128",
    scale_layout: str = "row",
    scale_format: str = "fp32",
    eps: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the pair of `quantize_fp8` and then that of `quantize_fp8_transposed`, from one read of `x`."""
    return call(
        "quantize_fp8_dual", x, block=block, scale_layout=scale_layout, scale_format=scale_format, eps=eps, dtype=dtype
    )


def dequantize_fp8(
    data: Tensor,
    scales: Tensor,
    *,
    block: str = "1x128",
    scale_layout: str = "row",
    scale_format: str = "fp32",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Decode the output of `quantize_fp8` in fp32, and round once to `dtype` (bf16 by default)."""
    return call(
        "dequantize_fp8", data, scales, block=block, scale_layout=scale_layout, scale_format=scale_format, dtype=dtype
    )


def fp8_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    *,
    dtype: torch.dtype | None = None,
    weight_block: str = "128x128",
) -> Tensor:
    """Return `x @ weight.T` for quantized tensors, by cuBLAS's blockwise FP8 product on Hopper. It has no gradient.

    Args:
        x, x_scales: E4M3 `[..., K]` with fp32 scales for blocks of 1x128. cuBLAS reads `"column"` scales.
        weight, weight_scales: E4M3 `[N, K]` with fp32 scales for blocks of `weight_block`.
        dtype: bf16 (the default), fp16 or fp32.
        weight_block: `"128x128"`, or `"1x128"` with `"column"` scales, as a weight's gradient needs.
    """
    return call("fp8_linear", x, x_scales, weight, weight_scales, dtype=dtype, weight_block=weight_block)


def fp8_weight_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` in x's dtype, for an E4M3 `[N, K]` weight. `x` is not rounded to FP8.

    The shape of the fp32 `scales` says what each covers: `[ceil(N/128), ceil(K/128)]` a block, `[N, 1]` a channel, and
    one element the whole weight. `x` and `bias` have gradients. On a GPU, a row's last bits may depend on how many rows
    come with it.
    """
    return call("fp8_weight_linear", x, weight, scales, bias)


def rms_norm_fp8(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_format: str = "fp32",
    amax_eps: float = 0.0,
    dtype: torch.dtype | None = None,
    block: str = "1x128",
) -> tuple[Tensor, Tensor]:
    """Return the `(data, scales)` of `rms_norm` followed by `quantize_fp8`, from one kernel.

    `block` is `"1x128"` or `"row"`, and `amax_eps` is the `eps` of `quantize_fp8`.
    """
    return call(
        "rms_norm_fp8",
        x,
        weight,
        eps,
        weight_offset=weight_offset,
        scale_layout=scale_layout,
        scale_format=scale_format,
        amax_eps=amax_eps,
        dtype=dtype,
        block=block,
    )


def fused_add_rms_norm_fp8(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_format: str = "fp32",
    amax_eps: float = 0.0,
    dtype: torch.dtype | None = None,
    block: str = "1x128",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `(data, scales, h)` of `fused_add_rms_norm` followed by `quantize_fp8`, from one kernel.

    Only `h` carries a gradient. `block` is `"1x128"` or `"row"`, and `amax_eps` is the `eps` of `quantize_fp8`.
    """
    return call(
        "fused_add_rms_norm_fp8",
        x,
        residual,
        weight,
        eps,
        weight_offset=weight_offset,
        scale_layout=scale_layout,
        scale_format=scale_format,
        amax_eps=amax_eps,
        dtype=dtype,
        block=block,
    )


def swiglu_fp8(
    gate: Tensor,
    up: Tensor,
    *,
    scale_layout: str = "row",
    scale_format: str = "fp32",
    amax_eps: float = 0.0,
    dtype: torch.dtype | None = None,
    block: str = "1x128",
) -> tuple[Tensor, Tensor]:
    """Return the `(data, scales)` of `swiglu` followed by `quantize_fp8`, from one kernel.

    `block` is `"1x128"` or `"row"`, and `amax_eps` is the `eps` of `quantize_fp8`.
    """
    return call(
        "swiglu_fp8",
        gate,
        up,
        scale_layout=scale_layout,
        scale_format=scale_format,
        amax_eps=amax_eps,
        dtype=dtype,
        block=block,
    )


def rms_norm_fp8_dual(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_format: str = "fp32",
    amax_eps: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the two pairs of `rms_norm` followed by `quantize_fp8_dual`, without storing the norm's output.

    `amax_eps` is the `eps` of `quantize_fp8_dual`.
    """
    return call(
        "rms_norm_fp8_dual",
        x,
        weight,
        eps,
        weight_offset=weight_offset,
        scale_layout=scale_layout,
        scale_format=scale_format,
        amax_eps=amax_eps,
        dtype=dtype,
    )


def fused_add_rms_norm_fp8_dual(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    scale_layout: str = "row",
    scale_format: str = "fp32",
    amax_eps: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the two pairs of `fused_add_rms_norm` followed by `quantize_fp8_dual`, and then `h`.

    The norm's output is not stored, and only `h` carries a gradient. `amax_eps` is the `eps` of `quantize_fp8_dual`.
    """
    return call(
        "fused_add_rms_norm_fp8_dual",
        x,
        residual,
        weight,
        eps,
        weight_offset=weight_offset,
        scale_layout=scale_layout,
        scale_format=scale_format,
        amax_eps=amax_eps,
        dtype=dtype,
    )


def swiglu_fp8_dual(
    gate: Tensor,
    up: Tensor,
    *,
    scale_layout: str = "row",
    scale_format: str = "fp32",
    amax_eps: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the two pairs of `swiglu` followed by `quantize_fp8_dual`, without storing the product.

    `amax_eps` is the `eps` of `quantize_fp8_dual`.
    """
    return call(
        "swiglu_fp8_dual",
        gate,
        up,
        scale_layout=scale_layout,
        scale_format=scale_format,
        amax_eps=amax_eps,
        dtype=dtype,
    )
