from torch import Tensor

from torch_blockops.ops.registry import call


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Tensor,
    starts: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    interleaved: bool | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Tensor:
    """Append 1 to 16 tokens a sequence to a KV cache, and return their causal attention over it as `[B, S, H, D]`.

    Args:
        q: `[B, H, S, D]`, with any strides.
        k: `[B, KV, S, D]`, as is `v`. H is a multiple of KV.
        key_cache: `[B, KV, C, D]`, as is `value_cache`. Token i is kept in slot i. With a `window` and
            `C >= window + S - 1` the cache is a ring, and the slot is `i % C`.
        lengths: int32 or int64, `[B]` or `[1]`: how many tokens came before these, padding included. It is not
            advanced. If the new tokens do not fit, the CPU raises `IndexError`; a GPU leaves that sequence's cache
            alone and gives it NaN.
        starts: like `lengths`: the first token that is not left padding. A query that sees no key gets zeros.
        cos: `[B or 1, S, R/2]`, as is `sin`. They rotate the first R values of each head of q and k.
        q_weight: `[D]`, as is `k_weight`. They apply `rms_norm` with `eps` and `weight_offset` before the rotation.
        sinks: `[H]`, one more score for each head, which takes its share of the softmax and has no value.
        scale: multiplies the scores. By default it is `D ** -0.5`.
        window: a query sees this many keys at most, its own included.
        softcap: a score becomes `softcap * tanh(score / softcap)`.
        interleaved: the pairing, as in `apply_rope_table`. It must be given with `cos`.
    """
    return call(
        "decode_attention",
        q,
        k,
        v,
        key_cache,
        value_cache,
        lengths,
        starts,
        cos,
        sin,
        q_weight,
        k_weight,
        sinks,
        scale=scale,
        window=window,
        softcap=softcap,
        interleaved=interleaved,
        eps=eps,
        weight_offset=weight_offset,
    )
