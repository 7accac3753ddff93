"""How heads are dealt out to threads. It changes no result."""

from cute_kernels.core.tile import ceil_div


def heads_per_thread(heads: int, interleaved: bool, computes_angles: bool, few: bool) -> int:
    """For RoPE. More heads share the cost of their angles, and fewer finish sooner."""
    most = 1 if few else (2 if interleaved else 1) * (2 if computes_angles else 1)
    return ceil_div(heads, ceil_div(heads, most))
