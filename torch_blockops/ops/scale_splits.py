"""The parallelism of quantizers and decoders: that of their rows, wherever a cut keeps blocks and scale tiles whole."""

import math
from collections.abc import Iterator, Sequence

from torch_blockops.ops.formats import BlockFormat
from torch_blockops.ops.parallelism import Arguments, Parallelism, Rows, Split, Stack, Units


def _cut_scales(call: Arguments, block: int, shape: Sequence[int], dim: int) -> tuple[int, Units] | None:
    """The dimension to cut in the scales of values of this shape, and the units that keep blocks and tiles whole."""
    layout, packed = call["scale_layout"], call.get("scale_format") == "ue8m0"
    square = call.get("block") == "128x128"
    flat = layout != "row" and (packed or not square)
    if dim == len(shape) - 1:
        units = ((shape[dim], 4 * block if packed else block),)
        return None if layout == "swizzled" or call.get("block") == "row" else (1 if flat else dim, units)
    units_of_rows: Units = ((shape[dim], 128),) if square and dim == len(shape) - 2 else ()
    if not flat:
        return dim, units_of_rows
    # These scales have one dimension for all the rows, so a piece's rows must be consecutive.
    if math.prod(shape[:dim]) != 1:
        return None
    if len(shape) > 2:
        units_of_rows += ((shape[dim], 1),)
    return 0, units_of_rows + (((math.prod(shape[:-1]), 128),) if layout == "swizzled" else ())


def _stack(call: Arguments, *names: str) -> Stack | None:
    # Scales that have one dimension for all the rows cannot take another.
    return Rows(*names).stack(call) if call["scale_layout"] == "row" else None


class Quantizing(Parallelism):
    """The op returns data and scales for each of `transposes`, and then any side outputs of the rows' producer."""

    def __init__(self, rows: Rows, format: BlockFormat, transposes: Sequence[bool] = (False,)) -> None:
        self.rows, self.format, self.transposes = rows, format, transposes

    def splits(self, call: Arguments) -> Iterator[Split]:
        rank = len(call.shape)
        for dim in self.rows.free_dims(call):
            outputs: list[int] = []
            units: Units = ()
            for transposed in self.transposes:
                order = [*range(rank - 2), rank - 1, rank - 2] if transposed else list(range(rank))
                cut = _cut_scales(call, self.format.block, [call.shape[each] for each in order], order[dim])
                if cut is None:
                    break
                outputs += order[dim], cut[0]
                units += cut[1]
            else:
                yield Split(call.along(dim, *self.rows.names), (*outputs, dim)[: call.output_count], units)

    def stack(self, call: Arguments) -> Stack | None:
        return _stack(call, *self.rows.names)


class Decoding(Parallelism):
    def __init__(self, format: BlockFormat) -> None:
        self.format = format

    def splits(self, call: Arguments) -> Iterator[Split]:
        shape = *call.shape[:-1], call.shape[-1] * self.format.packing
        for dim in range(len(shape)):
            if cut := _cut_scales(call, self.format.block, shape, dim):
                yield Split({"data": dim, "scales": cut[0]}, (dim,), cut[1])

    def stack(self, call: Arguments) -> Stack | None:
        return _stack(call, "data", "scales")
