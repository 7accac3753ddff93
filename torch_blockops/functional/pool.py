from torch import Tensor

from torch_blockops.ops.registry import call


def global_avg_pool(x: Tensor) -> Tensor:
    """Reduce `[N, C, *spatial]` to the mean of each map, as `[N, C, 1, ...]`. An empty map gives 0."""
    return call("global_avg_pool", x)


def global_max_pool(x: Tensor) -> Tensor:
    """Reduce `[N, C, *spatial]` to the maximum of each map. NaN spreads, and an empty map gives -inf."""
    return call("global_max_pool", x)


def global_lp_pool(x: Tensor, p: int = 2) -> Tensor:
    """Reduce `[N, C, *spatial]` to `(sum |x|^p)^(1/p)` of each map, for an integer `p` from 1 up."""
    return call("global_lp_pool", x, p)
