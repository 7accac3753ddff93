from torch import Tensor

from torch_blockops.ops.registry import call


def apply_rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    base: float = 10000.0,
    inv_freq: Tensor | None = None,
    *,
    interleaved: bool = True,
    rotary_dim: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys by angles computed from their positions.

    Args:
        q, k: `[B, H, S, D]`, or `[T, H, D]` for packed tokens, with any strides. Head counts may differ.
        positions: int32 or int64, `[B, S]`, `[1, S]`, `[S]` or `[B*S]`; `[T]` for packed tokens.
        base: pair i turns by `position * base^(-2i/R)`.
        inv_freq: `[R/2]` frequencies that replace those of `base`, as Llama 3 and YaRN need.
        interleaved: pair i is `(2i, 2i+1)` if true, else `(i, i + R/2)` as in Hugging Face models.
        rotary_dim: R, the leading values of a head that turn. Twice `len(inv_freq)`, or D, by default.
        scale: multiplies cos and sin.
    """
    return call(
        "apply_rope", q, k, positions, base, inv_freq, interleaved=interleaved, rotary_dim=rotary_dim, scale=scale
    )


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    base: float = 10000.0,
    inv_freq: Tensor | None = None,
    *,
    interleaved: bool = True,
    rotary_dim: int | None = None,
    scale: float = 1.0,
) -> None:
    """Like `apply_rope`, but store the results in `q` and `k`, which must not overlap. It has no gradient."""
    call(
        "apply_rope_inplace",
        q,
        k,
        positions,
        base,
        inv_freq,
        interleaved=interleaved,
        rotary_dim=rotary_dim,
        scale=scale,
    )


def apply_rope_table(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys by angles from a table. The other arguments are as for `apply_rope`.

    With `positions`, `cos` and `sin` are `[P, R/2]`; a position outside them raises `IndexError` on the CPU and
    makes that token NaN on the GPU. Without, they are `[S, R/2]`, `[1, S, R/2]` or `[B, S, R/2]`.
    """
    return call("apply_rope_table", q, k, cos, sin, positions, interleaved=interleaved)


def apply_rope_table_inplace(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *, interleaved: bool
) -> None:
    """Like `apply_rope_table`, but store the results in `q` and `k`, which must not overlap. It has no gradient."""
    call("apply_rope_table_inplace", q, k, cos, sin, positions, interleaved=interleaved)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    eps: float = 1e-6,
    *,
    interleaved: bool,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of each head and then `apply_rope_table`, as in Qwen3 and Gemma 3, with the bits of those two ops.

    The weights are `[D]`.
    """
    arguments = q, k, q_weight, k_weight, cos, sin, positions, eps
    return call("qk_norm_rope", *arguments, interleaved=interleaved, weight_offset=weight_offset)
