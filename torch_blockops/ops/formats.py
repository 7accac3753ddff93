"""The block formats. Each has a module here that defines its encoder and its decoder."""

from typing import NamedTuple

import torch

from torch_blockops.reference import fp8, mx, nvfp4


class BlockFormat(NamedTuple):
    # Its ops are `quantize_<name>`, `dequantize_<name>` and `<producer>_<name>`.
    name: str
    # How many values of a row share a scale.
    block: int
    # The first is the default.
    data_dtypes: tuple[torch.dtype, ...]
    # How many values an element of the data holds.
    packing: int
    scale_layouts: tuple[str, ...]


NVFP4 = BlockFormat("nvfp4", nvfp4.BLOCK, (torch.uint8,), 2, ("row", "swizzled"))
MXFP4 = BlockFormat("mxfp4", mx.BLOCK, (torch.uint8,), 2, ("row", "swizzled"))
MXFP8 = BlockFormat("mxfp8", mx.BLOCK, (torch.float8_e4m3fn,), 1, ("row", "swizzled"))
FP8 = BlockFormat("fp8", fp8.BLOCK, (torch.float8_e4m3fn, torch.float8_e5m2), 1, ("row", "column"))

FORMATS = NVFP4, MXFP4, MXFP8, FP8
