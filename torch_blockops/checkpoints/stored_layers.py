"""Turns a checkpoint's quantized tensors into our layers.

The tensors say which layers are quantized. The configuration's lists of exceptions are not read: each library
matches them by rules of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_blockops.checkpoints.layouts import CALIBRATION_SUFFIXES, FileLayout
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.formats import CHANNEL_FP8, FP8
from torch_blockops.reference.blocks import ceil_div
from torch_blockops.reference.fp8 import BLOCK


def quantized_owners(shards: Shards, layouts: Sequence[FileLayout]) -> dict[str, set[str]]:
    """The names in the files that have codes or a weight's scales under them, each with the suffixes of its tensors."""
    suffixes = defaultdict(set)
    for key in shards.shapes:
        stored, _, suffix = key.rpartition(".")
        suffixes[stored].add(suffix)
    # Norms and routers have a `scale` too.
    telling = {suffix for layout in layouts for suffix in layout.suffixes.values()} - {"weight", "scale"}
    return {
        stored: held
        for stored, held in suffixes.items()
        if held & telling or any(shards.holds_codes(f"{stored}.{each}") for each in held & {"weight", "weight_packed"})
    }


def layout_of(shards: Shards, layouts: Sequence[FileLayout], stored: str, held: set[str]) -> FileLayout:
    """The layout of the layer that has tensors with these suffixes, all of which it must account for."""
    layout = min(layouts, key=lambda each: len(held.symmetric_difference(each.suffixes.values())))
    needed = set(layout.suffixes.values())
    if missing := sorted(needed - held):
        raise ValueError(f"{shards.folder} has no tensor {stored}.{missing[0]}")
    if unknown := sorted(held - needed - CALIBRATION_SUFFIXES - {"bias"}):
        raise ValueError(f"{shards.describe(f'{stored}.{unknown[0]}')} is no part of a scheme that can be read")
    return layout


def read_layer(shards: Shards, layout: FileLayout, stored: str, shape: Sequence[int]) -> QuantizedLinear:
    """Return the layer for a weight of this shape, on the CPU and without its bias."""
    keys = {buffer: f"{stored}.{suffix}" for buffer, suffix in layout.suffixes.items()}
    tensors = {buffer: shards.read(key) for buffer, key in keys.items()}
    return checked_layer(layout, shape, tensors, lambda buffer: shards.describe(keys[buffer]))


def checked_layer(
    layout: FileLayout, shape: Sequence[int], tensors: dict[str, Tensor], describe: Callable[[str], str]
) -> QuantizedLinear:
    """`tensors` are a file's, under the names of our buffers. `describe` says where each came from."""
    format, (outputs, inputs) = layout.format, shape
    if inputs % format.width_multiple:
        raise ValueError(f"{describe(next(iter(tensors)))} is in {format.name}, but its width of {inputs} does not fit")
    if format is FP8:
        scales, blocks = _as_floats(tensors["weight_scale_inv"]), (ceil_div(outputs, BLOCK), ceil_div(inputs, BLOCK))
        if scales.numel() == 1 and layout.has_other_scalings:
            scales = scales.reshape(()).expand(blocks)
        elif scales.shape in ((outputs,), (outputs, 1)) and layout.has_other_scalings:
            format, scales = CHANNEL_FP8, scales.reshape(outputs, 1)
        tensors = tensors | {"weight_scale_inv": scales}
    layer = format.layer(inputs, outputs, False, "meta", None)
    for name, empty in list(layer.named_buffers()):
        tensor = _checked(describe(name), tensors[name], empty)
        if name == "weight_global_scale":
            if not (tensor > 0 and tensor.reciprocal().isfinite()):
                raise ValueError(f"{describe(name)} is {tensor.item()}, but must be a positive, normal number")
            tensor = tensor.reciprocal() if layout.inverts_global_scale else tensor
        elif name == "weight_scale" and tensor.dtype is torch.uint8 and (tensor == 0xFF).any():
            raise ValueError(f"{describe(name)} holds NaN")
        layer.register_buffer(name, tensor)
    return layer


def _as_floats(scales: Tensor) -> Tensor:
    """Scales that are powers of two may be stored as their exponents."""
    return scales.view(torch.float8_e8m0fnu).float() if scales.dtype is torch.uint8 else scales


def _checked(description: str, tensor: Tensor, empty: Tensor) -> Tensor:
    if empty.dtype is torch.float32 and tensor.is_floating_point():
        tensor = tensor.float()
        if not tensor.isfinite().all():
            raise ValueError(f"{description} holds {'NaN' if tensor.isnan().any() else 'infinity'}")
    if (empty.dtype, tensor.dtype) == (torch.uint8, torch.float8_e8m0fnu):
        tensor = tensor.view(torch.uint8)
    if tensor.dtype is not empty.dtype:
        raise ValueError(f"{description} has dtype {tensor.dtype}, but must have {empty.dtype}")
    if tensor.shape != empty.shape and not tensor.numel() == empty.numel() == 1:
        raise ValueError(f"{description} has shape {list(tensor.shape)}, but must have {list(empty.shape)}")
    return tensor.reshape(empty.shape).contiguous()
