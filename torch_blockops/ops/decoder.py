from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.ops import checks
from torch_blockops.ops.pipeline import Producer


def result_dtype(op: str, dtype: torch.dtype | None) -> torch.dtype:
    checks.dtype(op, "the result", dtype or torch.bfloat16, checks.FLOAT_DTYPES)
    return dtype or torch.bfloat16


def check_scales(
    op: str, scales: Tensor, dtype: torch.dtype, shape: Sequence[int], data: Tensor, **options: object
) -> None:
    """`options` are the arguments that the needed shape follows from."""
    checks.dtype(op, "scales", scales.dtype, (dtype,))
    if scales.shape != tuple(shape):
        given = "".join(f", {name} {value!r}" for name, value in options.items())
        raise checks.bad_shape(op, "scales", scales, f"{list(shape)} for data {list(data.shape)}{given}")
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
        self.dtype = result_dtype(op, dtype)

    def allocate_rows(self) -> Tensor:
        return self.lead.new_empty(self.shape, dtype=self.dtype)
