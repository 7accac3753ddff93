from dataclasses import dataclass
from typing import Any

from cute_kernels.core import ptx
from cute_kernels.gemm.tile import SLAB, STEP
from cute_kernels.gemm.weights.format import Decode, Locate, Plane, Slabs, StageRow, WeightFormat
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class Plain(WeightFormat):
    """16-bit floats in x's dtype, staged as x is."""

    planes = (Plane(2 * STEP, 2 * STEP),)

    def load(self, locate: Locate, dtype: Any, architecture: Architecture) -> Decode:
        return lambda vector: ptx.load_shared(locate(0, 16 * vector), 16)

    def slabs(self, row: StageRow, step_scale: Any) -> Slabs:
        def load(slab: int) -> Decode:
            starts = range(2 * SLAB * slab, 2 * SLAB * (slab + 1), 16)
            pairs = [ptx.load_shared(row.locate(0, at) + 4 * row.quarter, 4)[0] for at in starts]
            return lambda index: pairs[2 * index : 2 * index + 2]

        return load
