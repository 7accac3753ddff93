from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.ops import checks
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
    """Makes rows from `data`, in which uint8 holds two values. A row is a whole number of `block`s."""

    lead_name = "data"

    def __init__(
        self, op: str, data: Tensor, data_dtypes: Sequence[torch.dtype], block: int, dtype: torch.dtype | None
    ) -> None:
        checks.dtype(op, "data", data.dtype, data_dtypes)
        checks.has_rows(op, "data", data)
        packing = 2 if data.dtype is torch.uint8 else 1
        if data.shape[-1] * packing % block:
            width = "K/2" if packing == 2 else "K"
            raise checks.bad_shape(op, "data", data, f"[..., {width}] with {width} a multiple of {block // packing}")
        self.lead, self.shape = data, (*data.shape[:-1], packing * data.shape[-1])
        self.dtype = checks.dtype_argument(op, dtype, checks.FLOAT_DTYPES)

    def allocate_rows(self) -> Tensor:
        return self.lead.new_empty(self.shape, dtype=self.dtype)
