from cutlass import Int32

from cute_kernels.core import mma, ptx
from cute_kernels.gemm.mainloops.mainloop import Fragments, MainLoop, Sums
from cute_kernels.gemm.tile import STEP, VECTORS, X_ROWS


class MmaSyncLoop(MainLoop):
    """Each warp multiplies by itself, and loads its own B fragments."""

    def _multiply(self, sums: Sums, fragments: Fragments, x: Int32, start: int) -> None:
        tile, panel, offset = self.tile, self.layout.x, self._offset(2 * STEP)
        row = self.group & tile.rows - 1 if tile.rows < X_ROWS else self.group
        for vector in range(VECTORS):
            places = [panel.place(row, offset, at * X_ROWS, 2 * start + 16 * vector) for at in range(tile.x_tiles)]
            values = [ptx.load_shared(x + place, 16) for place in places]
            if not self.layout.x_is_resident:
                values = [self.format.in_order(each) for each in values]
            for weight_tile, of_tile in enumerate(sums):
                for at, a in zip((0, 2), fragments(weight_tile, vector), strict=True):
                    for c, b in zip(of_tile, values, strict=True):
                        mma.mma_sync(c, a, b[at : at + 2], self.dtype)
