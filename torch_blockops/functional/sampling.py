from torch import Tensor

from torch_blockops.ops.registry import call


def sample_tokens(
    logits: Tensor,
    noise: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """Choose one int64 index from each row of `[..., V]` logits. Without `noise` it is the first of the largest.

    The filters apply in the order of the arguments, as in `transformers`. A row that holds NaN gives its first NaN.

    Args:
        noise: fp32, of the logits' shape, filled by `Tensor.exponential_`. The choice is the token with the largest
            probability over noise, which is how `torch.multinomial` draws.
        temperature: divides the logits.
        top_k: keeps the k largest and their ties, or all for 0.
        top_p: keeps a token if those ranked above it hold less than this share. Of equal logits, the later ranks above.
        min_p: keeps tokens at least this many times as likely as the likeliest.
    """
    return call("sample_tokens", logits, noise, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
