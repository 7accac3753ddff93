"""E4M3 codes become 16-bit floats exactly. Their fp32 scales would not, so those multiply each step's sums."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32

from cute_kernels.core import ptx
from cute_kernels.core.tile import ceil_div, load_vector
from cute_kernels.formats.float8 import E4M3
from cute_kernels.gemm.panel import LINE
from cute_kernels.gemm.tile import SLAB, STEP
from cute_kernels.gemm.weights.format import Decode, Locate, Plane, Slabs, StageRow, WeightFormat
from cute_kernels.runtime.device import Architecture


def e4m3_pair(two_bytes: Uint32, dtype: Any, architecture: Architecture) -> Uint32:
    if architecture.converts_fp8:
        return ptx.unpack_e4m3(two_bytes, dtype)
    low, high = E4M3.decode(two_bytes, 2)
    return ptx.pack_pair(low, high, dtype)


@dataclass(frozen=True)
class Fp8(WeightFormat):
    # What shares a scale: a "block" of a step's length each way, a "channel", or the "tensor".
    scaled_by: str = "block"

    planes = (Plane(STEP, LINE),)
    has_step_scales = True

    def load(self, locate: Locate, dtype: Any, architecture: Architecture) -> Decode:
        codes = [word for at in (0, 16) for word in ptx.load_shared(locate(0, at), 16)]
        return lambda vector: [
            e4m3_pair(word >> shift, dtype, architecture)
            for word in codes[2 * vector : 2 * vector + 2]
            for shift in (0, 16)
        ]

    def slabs(self, row: StageRow, step_scale: Any) -> Slabs:
        """wgmma keeps no sums of one step, so the scaled weight is rounded, as a decoder would round it."""

        def scaled(two_bytes: Uint32) -> Uint32:
            low, high = ptx.widen_fp16_pair(ptx.unpack_e4m3(two_bytes, cutlass.Float16))
            return ptx.pack_pair(low * step_scale, high * step_scale, row.dtype)

        def load(slab: int) -> Decode:
            starts = [row.locate(0, SLAB * slab + at) + 2 * row.quarter for at in range(0, SLAB, 16)]
            codes = [[ptx.load_shared(start + half, 2)[0] for half in (0, 8)] for start in starts]
            return lambda index: [scaled(each) for each in codes[index]]

        return load

    def step_scale_count(self, outputs: Int64, width: int) -> Any:
        blocks = Int64(Uint32(outputs + (STEP - 1)) // STEP) * ceil_div(width, STEP)
        return {"block": blocks, "channel": outputs, "tensor": 1}[self.scaled_by]

    def step_scale(self, scales: Int64, output: Int32, step: Int32, steps: int) -> Float32:
        if self.scaled_by == "block":
            scales += 4 * Int64(Int32(Uint32(output) // STEP) * steps + step)
        elif self.scaled_by == "channel":
            scales += 4 * Int64(output)
        return load_vector(Float32, scales, 1)[0]
