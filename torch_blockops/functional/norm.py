from torch import Tensor

from torch_blockops.ops.registry import call


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    """Return `x * rsqrt(mean(x^2) + eps) * (weight + weight_offset)` over the last dimension.

    It is computed in fp32 and rounded once to `x.dtype`. `weight` may have any float dtype; without one the
    factor is 1. `weight_offset=1` is Gemma's form.
    """
    return call("rms_norm", x, weight, eps, weight_offset=weight_offset)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return `(y, h)`, where `h = x + residual` and `y` is the `rms_norm` of `h`.

    `h` is rounded to `residual.dtype`, which is x's or fp32, before it is normalized. `y` has x's dtype.
    """
    return call("fused_add_rms_norm", x, residual, weight, eps, weight_offset=weight_offset)


def fused_add_rms_norm_inplace(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    """Like `fused_add_rms_norm`, but store `h` in `residual` and return `y` alone. It has no gradient."""
    return call("fused_add_rms_norm_inplace", x, residual, weight, eps, weight_offset=weight_offset)


def rms_norm_add(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    """Return `rms_norm(x) + residual`, for a norm that follows its sublayer.

    The two have one dtype, or under autocast take the wider. The result then has the bits of those two steps.
    """
    return call("rms_norm_add", x, residual, weight, eps, weight_offset=weight_offset)
