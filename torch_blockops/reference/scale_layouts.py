"""Where the scale bytes of a `[..., C]` array lie in each layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def stored_shape(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    if layout == "row":
        return tuple(shape)
    return _round_up(math.prod(shape[:-1]), 128), _round_up(shape[-1], 4)


def to_layout(scales: Tensor, layout: str) -> Tensor:
    if layout == "row":
        return scales
    rows, columns = math.prod(scales.shape[:-1]), scales.shape[-1]
    height, width = stored_shape(scales.shape, layout)
    padded = torch.nn.functional.pad(scales.reshape(rows, columns), (0, width - columns, 0, height - rows))
    return padded.reshape(height // 128, 4, 32, width // 4, 4).transpose(1, 3).reshape(height, width)


def from_layout(stored: Tensor, shape: Sequence[int], layout: str) -> Tensor:
    if layout == "row":
        return stored
    height, width = stored.shape
    padded = stored.reshape(height // 128, width // 4, 32, 4, 4).transpose(1, 3).reshape(height, width)
    return padded[: math.prod(shape[:-1]), : shape[-1]].reshape(shape)
