from torch import Tensor

from torch_blockops.ops.registry import call


def decode_gated_delta(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_state: Tensor,
    state: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float = 1e-6,
) -> Tensor:
    """Take one token through a gated delta net, such as Qwen3.5's linear attention, and return `[B, H * V]`.

    It runs the causal convolution with SiLU, the gated delta rule and the gated RMSNorm, and advances both states in
    place. There are H value heads of V, and KH key heads of K, each of which serves H / KH of those in a row.

    Args:
        qkv: `[B, C]`: the projections of the queries, the keys and the values, side by side.
        z: `[B, H * V]`, whose SiLU gates the output.
        a: `[B, H]`. The state decays by `exp(-exp(a_log) * softplus(a + dt_bias))`.
        b: `[B, H]`, whose sigmoid is the strength of the update.
        conv_state: `[B, C, W]`, the last W values of `qkv`, of which the oldest is first.
        state: fp32 `[B, H, K, V]`.
        conv_weight: `[C, W]`.
        a_log: `[H]`.
        dt_bias: `[H]`.
        norm_weight: `[V]`.
        eps: that of the output's norm.
    """
    return call("decode_gated_delta", qkv, z, a, b, conv_state, state, conv_weight, a_log, dt_bias, norm_weight, eps)
