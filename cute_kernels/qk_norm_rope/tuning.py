"""How heads are dealt out to threads. It can change the order in which the weights' gradients are summed."""

import math
from dataclasses import replace

from cute_kernels.core.stages import Reduction
from cute_kernels.core.tile import Tile
from cute_kernels.rowwise.tuning import norm_tile


def normalized_heads(width: int, order: Reduction) -> Tile:
    tile = norm_tile(width, order, order.vector, 1)
    return replace(tile, rows=max(128 // tile.threads, 1))


def heads_sharing_a_weight(heads: int, backward: bool, few: bool) -> int:
    """For QK-norm: how many heads one thread takes."""
    return math.gcd(heads, 1 if few else 2 if backward else 4)
