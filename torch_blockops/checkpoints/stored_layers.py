"""Turns a checkpoint's quantized tensors into our layers.

The tensors say which layers are quantized. The configuration's lists of exceptions are not read: each library
matches them by rules of its own.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints._compat import disregarded_patterns
from torch_blockops.checkpoints.file_names import stored_names
from torch_blockops.checkpoints.layouts import CALIBRATION_SUFFIXES, FileLayout
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.nn.quantized_linear import QuantizedLinear


def quantized_names(skeleton: Any, shards: Shards, layout: FileLayout) -> dict[str, str]:
    """Map the name of each quantized layer to its name in the files."""
    suffixes = defaultdict(set)
    for key in shards.shapes:
        stored, _, suffix = key.rpartition(".")
        suffixes[stored].add(suffix)
    needed = set(layout.suffixes.values())
    in_model = {stored: name for name, stored in stored_names(skeleton, shards.shapes).items()}
    unused, names = disregarded_patterns(skeleton), {}
    for stored, held in suffixes.items():
        if not (held & needed) - {"weight"} and not ("weight" in held and shards.holds_codes(f"{stored}.weight")):
            continue
        if stored not in in_model and any(re.search(pattern, f"{stored}.weight") for pattern in unused):
            continue
        if missing := sorted(needed - held):
            raise ValueError(f"{shards.folder} has no tensor {stored}.{missing[0]}")
        if unknown := sorted(held - needed - CALIBRATION_SUFFIXES - {"bias"}):
            raise ValueError(f"{shards.describe(f'{stored}.{unknown[0]}')} is no part of a scheme that can be read")
        if stored not in in_model:
            raise ValueError(
                f"{shards.folder} has {stored} quantized, but {type(skeleton).__name__} has no torch.nn.Linear of that "
                "name; quantized experts and embeddings cannot be read"
            )
        names[in_model[stored]] = stored
    if not names:
        raise ValueError(
            f"{next(iter(shards.keys))} holds no quantized layer, though the configuration says {layout.format.name}; "
            "it may be left from an earlier save"
        )
    return names


def read_layer(shards: Shards, layout: FileLayout, stored: str, linear: torch.nn.Linear) -> QuantizedLinear:
    """Return the quantized form of `linear`, on the CPU and without its bias."""
    if linear.in_features % layout.format.width_multiple:
        raise ValueError(f"{shards.folder} has {stored} quantized, but its width of {linear.in_features} does not fit")
    layer = layout.format.layer(linear.in_features, linear.out_features, False, "meta", None)
    state = {}
    for name, empty in layer.state_dict().items():
        key = f"{stored}.{layout.suffixes[name]}"
        state[name] = _checked(shards.describe(key), shards.read(key), empty)
        if name == "weight_global_scale":
            scale, inverse = state[name], state[name].reciprocal()
            if not (scale > 0 and inverse.isfinite()):
                raise ValueError(f"{shards.describe(key)} is {scale.item()}, but must be a positive, normal number")
            state[name] = inverse if layout.inverts_global_scale else scale
    layer.load_state_dict(state, assign=True)
    return layer


def _checked(description: str, tensor: Tensor, empty: Tensor) -> Tensor:
    if empty.dtype is torch.float32 and tensor.is_floating_point():
        tensor = tensor.float()
        if not tensor.isfinite().all():
            raise ValueError(f"{description} holds infinity")
    if tensor.dtype is not empty.dtype:
        raise ValueError(f"{description} has dtype {tensor.dtype}, but must have {empty.dtype}")
    if tensor.shape != empty.shape and not tensor.numel() == empty.numel() == 1:
        raise ValueError(f"{description} has shape {list(tensor.shape)}, but must have {list(empty.shape)}")
    return tensor.reshape(empty.shape)
