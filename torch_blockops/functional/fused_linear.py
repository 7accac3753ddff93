from collections.abc import Sequence

from torch import Tensor

from torch_blockops.ops.registry import call


def fused_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor] = (),
    global_scales: Sequence[Tensor] = (),
    biases: Sequence[Tensor] = (),
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: str | None = None,
    inverse_global_scale: bool = False,
) -> Tensor:
    """Multiply `x` by up to three weights, and return the products side by side. For few rows it is one launch.

    Args:
        x: `[..., K]`.
        weights: all in one format: `[N, K]` in x's dtype or in E4M3, or the `[N, K/2]` data of NVFP4 or MXFP4.
        scales: each quantized weight's, as `nvfp4_linear`, `mxfp4_linear` or `fp8_weight_linear` takes them.
        global_scales: for NVFP4, each weight's global scale, or its reciprocal with `inverse_global_scale`.
        biases: none, or one for each weight.
        norm_weight: if given, x is first `rms_norm(x, norm_weight, eps, weight_offset=weight_offset)`.
        residual: is added to the result, whose shape and dtype it has.
        activation: `"swiglu"` or `"geglu"` makes the result that op of the two products, gate first.
    """
    return call(
        "fused_linear",
        x,
        weights,
        scales,
        global_scales,
        biases,
        norm_weight,
        residual,
        eps,
        weight_offset=weight_offset,
        activation=activation,
        inverse_global_scale=inverse_global_scale,
    )
