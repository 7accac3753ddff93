from dataclasses import dataclass
from typing import Any

from cutlass import Int32

from cute_kernels.core import ptx
from cute_kernels.gemm.tile import SLAB, STEP
from cute_kernels.gemm.weights.format import Decode, Locate, Plane, WeightFormat
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class Plain(WeightFormat):
    """16-bit floats in x's dtype, staged as x is."""

    planes = (Plane(2 * STEP, 2 * STEP),)

    def load(self, locate: Locate, dtype: Any, architecture: Architecture) -> Decode:
        return lambda vector: ptx.load_shared(locate(0, 16 * vector), 16)

    def load_slab(self, locate: Locate, quarter: Int32, scale: Any, dtype: Any, architecture: Architecture) -> Decode:
        pairs = [ptx.load_shared(locate(0, at) + 4 * quarter, 4)[0] for at in range(0, 2 * SLAB, 16)]
        return lambda index: pairs[2 * index : 2 * index + 2]
