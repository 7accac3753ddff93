"""A CTA's share of a product, and how its warps divide it."""

from dataclasses import dataclass

from cute_kernels.core.tile import ceil_div

# A warp's step along K. Each of a row's four threads takes 32 neighbouring values, in four vectors of eight.
STEP, VECTORS = 128, 4
# With many rows, a thread loads the codes and scales of this many values at a time.
SLAB = 64
# The rows of the weight and of x in one MMA.
WEIGHT_ROWS, X_ROWS = 16, 8


@dataclass(frozen=True)
class ProductTile:
    """A CTA multiplies `rows` rows of x by `outputs` rows of the weight, one stage of `depth` values at a time.

    Its `warps_n` by `warps_k` consumer warps each take `weight_tiles` MMA tiles and `k_steps` steps of a stage.
    """

    weight_tiles: int
    warps_n: int
    warps_k: int
    k_steps: int
    stages: int
    # If not 0, a multiprocessor has room for exactly this many such CTAs.
    resident: int = 0
    # The loader: TMA, driven by one more warp, or else cp.async by every thread.
    tma: bool = False
    rows: int = 0

    @property
    def outputs(self) -> int:
        return self.warps_n * self.weight_tiles * WEIGHT_ROWS

    @property
    def depth(self) -> int:
        return self.warps_k * self.k_steps * STEP

    @property
    def x_tiles(self) -> int:
        return ceil_div(self.rows, X_ROWS)

    @property
    def consumers(self) -> int:
        """The threads that multiply."""
        return 32 * self.warps_n * self.warps_k

    @property
    def threads(self) -> int:
        return self.consumers + 32 * self.tma
