from torch import Tensor

from torch_blockops.ops.registry import call


def lp_normalize(x: Tensor, p: int = 2, dim: int = -1, *, eps: float = 0.0) -> Tensor:
    """Return `x / max(norm, eps)`, with the p-norm taken along `dim` in fp32. `p` is 1 or 2.

    A zero norm gives zeros. `F.normalize` is this op with `dim=1` and `eps=1e-12`.
    """
    return call("lp_normalize", x, p, dim, eps=eps)


def l2_normalize_faithful(x: Tensor, dim: int = -1) -> Tensor:
    """Return the bits of a ReduceSumSquare, Sqrt, Div chain that rounds to `x.dtype` after each step.

    The order of summing is fixed, so the CPU and the GPU agree to the bit. A zero row gives NaN, as the chain does.
    """
    return call("l2_normalize_faithful", x, dim)
