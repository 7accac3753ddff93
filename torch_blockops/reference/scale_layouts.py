"""Where the scale bytes of a `[..., C]` array lie in each layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.reference.blocks import ceil_div


def stored_shape(shape: Sequence[int], block: int, layout: str) -> tuple[int, ...]:
    """The shape of the scales of values of this shape."""
    if layout == "row":
        return *shape[:-1], shape[-1] // block
    return ceil_div(math.prod(shape[:-1]), 128) * 128, ceil_div(shape[-1], 4 * block) * 4


def to_layout(scales: Tensor, layout: str) -> Tensor:
    if layout == "row":
        return scales
    rows, columns = math.prod(scales.shape[:-1]), scales.shape[-1]
    height, width = stored_shape(scales.shape, 1, layout)
    padded = torch.nn.functional.pad(scales.reshape(rows, columns), (0, width - columns, 0, height - rows))
    return padded.reshape(height // 128, 4, 32, width // 4, 4).transpose(1, 3).reshape(height, width)


def from_layout(stored: Tensor, shape: Sequence[int], layout: str) -> Tensor:
    if layout == "row":
        return stored
    height, width = stored.shape
    padded = stored.reshape(height // 128, width // 4, 32, 4, 4).transpose(1, 3).reshape(height, width)
    return padded[: math.prod(shape[:-1]), : shape[-1]].reshape(shape)
