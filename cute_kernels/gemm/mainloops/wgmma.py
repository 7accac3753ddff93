from cutlass import Int32

from cute_kernels.core import mma, ptx
from cute_kernels.gemm.mainloops.mainloop import Fragments, MainLoop, Sums
from cute_kernels.gemm.panel import LINE
from cute_kernels.gemm.tile import STEP, VECTORS


class WgmmaLoop(MainLoop):
    """Warpgroups multiply, and the tensor cores read x from shared memory. `ReorderKernel` must have prepared it."""

    def _multiply(self, sums: Sums, fragments: Fragments, x: Int32, start: int) -> None:
        panel = self.layout.x
        first = x + panel.start + (self.warp_k * STEP + start) * (2 * panel.rows)
        addresses = [first + offset // LINE * LINE * panel.rows + offset % LINE for offset in range(0, 2 * STEP, 32)]
        for weight_tile, of_tile in enumerate(sums):
            tiles = [each for vector in range(VECTORS) for each in fragments(weight_tile, vector)]
            mma.start_wgmmas(
                [mma.Product(of_tile, t, mma.descriptor(a)) for t, a in zip(tiles, addresses, strict=True)],
                ptx.HALVES[self.dtype],
            )
        mma.finish_wgmma([c for sums in self.sums for c in sums])
