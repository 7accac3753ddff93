import os
import warnings
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints.assembly import adapter_warnings, assembled, unquantized_keys
from torch_blockops.checkpoints.description import record_in_config
from torch_blockops.checkpoints.inventory import take_inventory
from torch_blockops.checkpoints.layouts import described_settings, find_layouts
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.skeleton import build_skeleton
from torch_blockops.checkpoints.source import Source
from torch_blockops.checkpoints.stored_layers import read_layer
from torch_blockops.ops import checks
from torch_blockops.quantization.experts import take_biases
from torch_blockops.quantization.head import is_tied, untie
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

    Its quantized layers and experts stay quantized, unless the model's code reads their weights. It reads NVFP4, MXFP4
    and FP8 in the layouts of compressed-tensors, ModelOpt, gpt-oss and DeepSeek, and files that are not quantized.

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
        layouts, skeleton = find_layouts(source), build_skeleton(source.folder)
        shards = Shards(source)
        inventory = take_inventory(skeleton, shards, layouts)
        linears = {name: skeleton.get_submodule(name) for name in inventory.layers}
        layers = {
            name: read_layer(shards, layout, stored, linears[name].weight.shape).to(device)
            for name, (stored, layout) in inventory.layers.items()
        }
        experts = {each.name: each.read(shards) for each in inventory.experts}
        state = {key: shards.read(key) for key in unquantized_keys(skeleton, shards, inventory.keys())}
        dtype = dtype or _own_dtype(skeleton.config, state)
        read = read_in_inference(skeleton, set(linears.values()))
        for name, linear in linears.items():
            if linear is skeleton.get_output_embeddings() and is_tied(skeleton, linear):
                # As `transformers` does where a file holds both, and they differ.
                untie(skeleton, name)
            weight = layers.pop(name)._decoded_weight(torch.float32).cpu() if linear in read else None
            state[f"{inventory.layers[name][0]}.weight"] = _stand_in(linear.weight, dtype) if weight is None else weight
        for each in inventory.experts:
            for parameter in experts[each.name].form.parameters:
                state[f"{each.name}.{parameter}"] = _stand_in(each.plain.get_parameter(parameter), dtype)
        model, _ = assembled(skeleton, source, state, dtype)
    if decoded := [name for name in linears if name not in layers]:
        message = f"blockops.load: these layers were decoded, since other code reads their weights: {listed(decoded)}"
        warnings.warn(message, stacklevel=2)
    for warning in adapter_warnings(source):
        warnings.warn(f"blockops.load: {warning}", stacklevel=2)
    for name, layer in layers.items():
        layer.bias = model.get_submodule(name).bias
        model.set_submodule(name, layer)
    for name, module in experts.items():
        take_biases(module, model.get_submodule(name))
        model.set_submodule(name, module)
    model.name_or_path = model.config.name_or_path = os.fspath(folder_or_name)
    if layers or experts:
        record_in_config(model, described_settings(source.folder))
    return model.to(device).requires_grad_(False).eval()


def _stand_in(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """One element takes a weight's place, so that `transformers` does not allocate and initialize it."""
    return torch.zeros((), dtype=dtype).expand(weight.shape)


def _own_dtype(config: Any, state: dict[str, Tensor]) -> torch.dtype:
    candidates = config.dtype, *(tensor.dtype for tensor in state.values())
    return next((dtype for dtype in candidates if dtype in _DTYPES), torch.bfloat16)
