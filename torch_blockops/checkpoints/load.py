import os
import warnings
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints.assembly import adapter_warnings, assembled, unquantized_keys
from torch_blockops.checkpoints.description import record_in_config
from torch_blockops.checkpoints.layouts import described_settings, find_layout
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.skeleton import build_skeleton
from torch_blockops.checkpoints.source import Source
from torch_blockops.checkpoints.stored_layers import quantized_names, read_layer
from torch_blockops.ops import checks
from torch_blockops.quantization.layer_choice import read_in_inference
from torch_blockops.quantization.report import listed

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def load(
    folder_or_name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Return the `transformers` model of a safetensors checkpoint, frozen and in eval mode.

    Its quantized layers become `nn.NVFP4Linear` or `nn.FP8Linear`, unless the model's code reads their weights. It
    reads NVFP4 as compressed-tensors and ModelOpt write it, blockwise FP8, and checkpoints that are not quantized.

    Args:
        folder_or_name: a folder, or the name of a model on the Hugging Face Hub.
        device: where the model goes; by default, PyTorch's default device.
        dtype: that of the activations and of the weights that are not quantized; by default, the checkpoint's.

    Raises:
        OSError: a file is missing.
        ValueError: a file or a tensor, which the message names, is damaged or in an unknown scheme.
    """
    checks.dtype_argument("load", dtype, _DTYPES)
    device = torch.get_default_device() if device is None else torch.device(device)
    source = Source(folder_or_name)
    with torch.device("cpu"):
        # What the configuration alone can refuse comes before the weights are fetched.
        layout, skeleton = find_layout(source), build_skeleton(source.folder)
        shards = Shards(source)
        names = quantized_names(skeleton, shards, layout) if layout else {}
        layers, taken = {}, set()
        if layout:
            for name, stored in names.items():
                layers[name] = read_layer(shards, layout, stored, skeleton.get_submodule(name)).to(device)
                taken |= {f"{stored}.{suffix}" for suffix in layout.suffixes.values()}
        state = {key: shards.read(key) for key in unquantized_keys(skeleton, shards, taken)}
        dtype = dtype or _own_dtype(skeleton.config, state)
        linears = {name: skeleton.get_submodule(name) for name in names}
        read = read_in_inference(skeleton, set(linears.values()))
        for name, linear in linears.items():
            if linear in read:
                weight = layers.pop(name)._decoded_weight(torch.float32).cpu()
            else:
                # One element stands in for the weight, so that `transformers` does not allocate and initialize it.
                weight = torch.zeros((), dtype=dtype).expand(linear.weight.shape)
            state[f"{names[name]}.weight"] = weight
        model, _ = assembled(skeleton, source, state, dtype)
    if decoded := [name for name in names if name not in layers]:
        message = f"blockops.load: these layers were decoded, since other code reads their weights: {listed(decoded)}"
        warnings.warn(message, stacklevel=2)
    for warning in adapter_warnings(source):
        warnings.warn(f"blockops.load: {warning}", stacklevel=2)
    for name, layer in layers.items():
        layer.bias = model.get_submodule(name).bias
        model.set_submodule(name, layer)
    model.name_or_path = model.config.name_or_path = os.fspath(folder_or_name)
    if layout and layers:
        record_in_config(model, layout.format, described_settings(source.folder))
    return model.to(device).requires_grad_(False).eval()


def _own_dtype(config: Any, state: dict[str, Tensor]) -> torch.dtype:
    candidates = config.dtype, *(tensor.dtype for tensor in state.values())
    return next((dtype for dtype in candidates if dtype in _DTYPES), torch.bfloat16)
