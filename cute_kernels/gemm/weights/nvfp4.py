"""An E4M3 scale for 16 codes. It makes up for as much of the codes' smallness as its range allows, and stays exact."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32

from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.formats.float8 import E4M3
from cute_kernels.gemm.panel import LINE
from cute_kernels.gemm.tile import STEP
from cute_kernels.gemm.weights.format import Plane
from cute_kernels.gemm.weights.fp4 import Fp4Format
from cute_kernels.gemm.weights.fp8 import e4m3_pair
from cute_kernels.runtime.device import Architecture

# The bits of 2^119 and of 2^7.
_BOOSTS = {cutlass.BFloat16: 0x7B00, cutlass.Float16: 0x5800}
# The largest code under the largest scale fits E4M3 once it is divided by this.
_FP8_HEADROOM = 8.0


@dataclass(frozen=True)
class Nvfp4(Fp4Format):
    # Whether the global scale comes as its reciprocal.
    inverse: bool = False

    block = 16
    planes = Plane(STEP // 2, LINE), Plane(STEP // block)
    has_global_scale = True
    shortfall = 2.0**7

    def scales(self, two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Uint32:
        return ptx.scale_pair(e4m3_pair(two_bytes, dtype, architecture), Uint32(_BOOSTS[dtype]), 0, dtype)

    def multiplier(self, global_scale: Float32) -> Float32:
        return ptx.divide(1.0, global_scale) if self.inverse else global_scale

    def fp8_scale(self, entry: Uint32) -> Float32:
        return select(entry < 0x80, E4M3.decode(entry, 1)[0] * (1 / _FP8_HEADROOM), math.nan)

    def fp8_row(self, scales: Int64, width: int, quarter: Int32) -> tuple[Any, Any]:
        return 0, _FP8_HEADROOM
