from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.ops.registry import call


def route_tokens(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Pick each token's experts from a router's `[..., E]` logits. Return `[..., top_k]` weights and int64 indices.

    The best pick comes first, and the lower index wins a tie. A token with a NaN gets a NaN weight, and valid indices.

    Args:
        bias: `[E]`. It is added to the scores that pick, and not to those that weigh.
        score: "softmax" or "sigmoid".
        renormalize: whether a token's weights are divided by their sum. With "softmax", that is a softmax after top-k.
        groups: into how many equal runs the experts are divided.
        top_groups: how many of those a token may pick from. They rank by the sum of their two best scores.
        scale: multiplies the weights last.
        dtype: that of the weights, by default the logits'.
    """
    return call(
        "route_tokens",
        logits,
        top_k,
        bias,
        score=score,
        renormalize=renormalize,
        groups=groups,
        top_groups=top_groups,
        scale=scale,
        dtype=dtype,
    )


def experts_mlp(
    x: Tensor,
    indices: Tensor,
    routing_weights: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor] = (),
    global_scales: Sequence[Tensor] = (),
    biases: Sequence[Tensor] = (),
    *,
    activation: str = "swiglu",
    alpha: float = 1.702,
    limit: float = 7.0,
    inverse_global_scale: bool = False,
    fp8_activations: bool = False,
) -> Tensor:
    """Return the sum over each token's experts of `routing_weight * down(activation(gate(x), up(x)))`.

    Each list is empty, or has a tensor each for gate, up and down, with the experts first. Their dtypes tell the
    format, as in `fused_linear`. Gradients reach x, `routing_weights` and `biases`.

    Args:
        x: `[..., H]`.
        indices: `[..., k]`, int64 or int32. One that is out of range adds nothing.
        routing_weights: of the same shape.
        weights: `[E, N, K]` in x's dtype or E4M3, or `[E, N, K/2]` in uint8 for NVFP4 and MXFP4.
        scales: `[E, N, K/16]` for NVFP4, `[E, N, K/32]` for MXFP4, and by blocks of 128x128 or `[E, N, 1]` for FP8.
        global_scales: `[E]` or `[E, 1]`, for NVFP4.
        biases: `[E, N]`.
        activation: "swiglu", "geglu", or gpt-oss's "clamped_swiglu", which is `g * sigmoid(alpha * g) * (u + 1)` with
            g at most `limit`, and u within `limit` of 0.
        inverse_global_scale: whether the global scales divide, as those of compressed-tensors checkpoints do.
        fp8_activations: whether each product is that of `w4a8_linear`, which is faster for many tokens and less exact.
    """
    return call(
        "experts_mlp",
        x,
        indices,
        routing_weights,
        weights,
        scales,
        global_scales,
        biases,
        activation=activation,
        alpha=alpha,
        limit=limit,
        inverse_global_scale=inverse_global_scale,
        fp8_activations=fp8_activations,
    )
