from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.ops import checks
from torch_blockops.ops.formats import BlockFormat
from torch_blockops.ops.rowwise import Producer


def check_scales(
    op: str, scales: Tensor, dtype: torch.dtype, shape: Sequence[int], data: Tensor, **options: object
) -> None:
    """`options` are the arguments that the needed dtype and shape follow from."""
    given = ", ".join(f"{name} {value!r}" for name, value in options.items())
    checks.dtype(op, "scales", scales.dtype, (dtype,), f" for {given}")
    if scales.shape != tuple(shape):
        raise checks.bad_shape(op, "scales", scales, f"{list(shape)} for data {list(data.shape)}, {given}")
    checks.same_device(op, "scales", scales, "data", data)


class Decoder(Producer):
    """Makes rows from `data`. A row is a whole number of blocks, unless the format has `partial_blocks`."""

    lead_name = "data"

    def __init__(
        self, op: str, data: Tensor, format: BlockFormat, dtype: torch.dtype | None, partial_blocks: bool = False
    ) -> None:
        checks.dtype(op, "data", data.dtype, format.data_dtypes)
        checks.has_rows(op, "data", data)
        packing, block = format.packing, format.block
        if not partial_blocks and data.shape[-1] * packing % block:
            width = "K/2" if packing == 2 else "K"
            raise checks.bad_shape(op, "data", data, f"[..., {width}] with {width} a multiple of {block // packing}")
        self.lead, self.shape = data, (*data.shape[:-1], packing * data.shape[-1])
        self.dtype = checks.dtype_argument(op, dtype, checks.FLOAT_DTYPES)

    def allocate_rows(self) -> Tensor:
        return self.lead.new_empty(self.shape, dtype=self.dtype)
