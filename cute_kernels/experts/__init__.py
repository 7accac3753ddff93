"""The MLPs of a mixture's experts, on Hopper: a sort, two grouped products, and the weighted sum.

A pick is one of a token's experts. Few picks are not sorted: each is a tile of its own.
"""

from cute_kernels.experts.plan import launch, takes
from cute_kernels.experts.tuning import LEAST_FP8_PICKS

__all__ = ["LEAST_FP8_PICKS", "launch", "takes"]
