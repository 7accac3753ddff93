"""Runs code on a model of any size with next to no memory or arithmetic. The values that come out mean nothing.

Meta tensors would not do: models branch on values, and route tokens by them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops.quantization._compat import TorchDispatchMode, tree_leaves, tree_map_only, writes_in_place

_LARGE = 1 << 16


def hollow(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A constant tensor on the CPU. A large one has a single element in memory."""
    constant = torch.full((), 0.01 if dtype.is_floating_point else 0, dtype=dtype, device="cpu").expand(tuple(shape))
    return constant if math.prod(shape) > _LARGE else constant.clone(memory_format=torch.contiguous_format)


def _is_hollow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > _LARGE and value.untyped_storage().nbytes() == value.itemsize


class HollowMode(TorchDispatchMode):
    """An op on a large hollow tensor computes only shapes, and large tensors of floats are not written to."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if writes_in_place(func) and isinstance(first, Tensor) and torch.Tag.inplace_view not in func.tags:
            if first.is_floating_point() and first.numel() > _LARGE:
                return first
        elif not func.is_view and any(map(_is_hollow, tree_leaves((args, kwargs)))):
            args, kwargs = tree_map_only(Tensor, lambda each: torch.empty_like(each, device="meta"), (args, kwargs))
            shapes = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            return tree_map_only(Tensor, lambda each: hollow(each.shape, each.dtype), shapes)
        return func(*args, **kwargs)
