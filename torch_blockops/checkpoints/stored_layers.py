"""Turns a checkpoint's quantized tensors into our layers.

The tensors say which layers are quantized. The configuration's lists of exceptions are not read: each library
matches them by rules of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_blockops.checkpoints.layouts import CALIBRATION_SUFFIXES, FileLayout
from torch_blockops.checkpoints.part import WHOLE, Part
from torch_blockops.checkpoints.shards import Shards, holds_nan
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.formats import CHANNEL_FP8, FP8, Format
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


def read_layer(
    shards: Shards, layout: FileLayout, stored: str, name: str, shape: Sequence[int], part: Part, device: torch.device
) -> QuantizedLinear:
    """Return a part of the layer `name`, whose weight has this shape, without its bias."""
    keys = {buffer: f"{stored}.{suffix}" for buffer, suffix in layout.suffixes.items()}
    tensors = {buffer: shards.mapped(key) for buffer, key in keys.items()}
    return checked_layer(layout, name, shape, tensors, lambda buffer: shards.describe(keys[buffer]), part, device)


def checked_layer(
    layout: FileLayout,
    name: str,
    shape: Sequence[int],
    tensors: dict[str, Tensor],
    describe: Callable[[str], str],
    part: Part,
    device: torch.device,
) -> QuantizedLinear:
    """`tensors` lie in a file, and have the names of our buffers. `describe` says where each came from."""
    outputs, inputs = shape
    if inputs % layout.format.width_multiple:
        where = describe(next(iter(tensors)))
        raise ValueError(f"{where} is in {layout.format.name}, but its width of {inputs} does not fit")
    format, tensors = _with_our_scales(layout, outputs, inputs, tensors)
    layer = format.layer(inputs, outputs, False, "meta", None)
    for buffer, empty in list(layer.named_buffers()):
        layer.register_buffer(buffer, _shaped_like(describe(buffer), tensors[buffer], empty))
    if part != WHOLE:
        part.check(name, format, (outputs, inputs))
        part.cut(layer, format)
    for buffer, tensor in list(layer.named_buffers()):
        _check_values(describe(buffer), buffer, tensor)
        if buffer == "weight_global_scale" and layout.inverts_global_scale:
            tensor = tensor.reciprocal()
        layer.register_buffer(buffer, tensor.to(device, copy=True, memory_format=torch.contiguous_format))
    return layer


def _with_our_scales(
    layout: FileLayout, outputs: int, inputs: int, tensors: dict[str, Tensor]
) -> tuple[Format, dict[str, Tensor]]:
    if (format := layout.format) is not FP8:
        return format, tensors
    scales = tensors["weight_scale_inv"]
    # Scales that are powers of two may be stored as their exponents.
    scales = scales.view(torch.float8_e8m0fnu).float() if scales.dtype is torch.uint8 else scales
    if scales.numel() == 1 and layout.has_other_scalings:
        scales = scales.reshape(()).expand(ceil_div(outputs, BLOCK), ceil_div(inputs, BLOCK))
    elif scales.shape in ((outputs,), (outputs, 1)) and layout.has_other_scalings:
        format, scales = CHANNEL_FP8, scales.reshape(outputs, 1)
    return format, tensors | {"weight_scale_inv": scales}


def _shaped_like(description: str, tensor: Tensor, empty: Tensor) -> Tensor:
    if empty.dtype is torch.float32 and tensor.is_floating_point():
        tensor = tensor.float()
    if (empty.dtype, tensor.dtype) == (torch.uint8, torch.float8_e8m0fnu):
        tensor = tensor.view(torch.uint8)
    if tensor.dtype is not empty.dtype:
        raise ValueError(f"{description} has dtype {tensor.dtype}, but must have {empty.dtype}")
    if tensor.shape != empty.shape and not tensor.numel() == empty.numel() == 1:
        raise ValueError(f"{description} has shape {list(tensor.shape)}, but must have {list(empty.shape)}")
    return tensor.reshape(empty.shape)


def _check_values(description: str, buffer: str, tensor: Tensor) -> None:
    if holds_nan(tensor) or (buffer == "weight_scale" and tensor.dtype is torch.uint8 and (tensor == 0xFF).any()):
        raise ValueError(f"{description} holds NaN")
    if tensor.dtype is torch.float32 and tensor.isinf().any():
        raise ValueError(f"{description} holds infinity")
    if buffer == "weight_global_scale" and not (tensor > 0 and tensor.reciprocal().isfinite()):
        raise ValueError(f"{description} is {tensor.item()}, but must be a positive, normal number")
