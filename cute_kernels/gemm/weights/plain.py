from dataclasses import dataclass
from typing import Any

from cute_kernels.core import ptx
from cute_kernels.gemm.tile import STEP
from cute_kernels.gemm.weights.format import Decode, Locate, Plane, WeightFormat
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class Plain(WeightFormat):
    """16-bit floats in x's dtype, staged as x is."""

    planes = (Plane(2 * STEP, 2 * STEP),)

    def load(self, locate: Locate, dtype: Any, architecture: Architecture) -> Decode:
        return lambda vector: ptx.load_shared(locate(0, 16 * vector), 16)
