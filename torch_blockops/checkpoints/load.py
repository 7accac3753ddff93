import os
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints.folder import find_folder, first_line, read_json
from torch_blockops.checkpoints.schemes import CALIBRATION_SUFFIXES, find_scheme
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.skeleton import build_skeleton
from torch_blockops.checkpoints.stored_layers import quantized_names, read_layer
from torch_blockops.models.quantize import record_in_config
from torch_blockops.ops import checks

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def load(
    folder_or_name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Return the `transformers` model of a safetensors checkpoint, frozen and in eval mode.

    Its quantized layers become `nn.NVFP4Linear` or `nn.FP8Linear`, and are never decoded. It reads NVFP4 as
    compressed-tensors and ModelOpt write it, blockwise FP8, and checkpoints that are not quantized.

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
    folder = find_folder(folder_or_name)
    with torch.device("cpu"):
        scheme, skeleton, shards = find_scheme(folder), build_skeleton(folder), Shards(folder)
        names = quantized_names(skeleton, shards, scheme) if scheme else {}
        layers, taken = {}, set()
        if scheme:
            for name, stored in names.items():
                layers[name] = read_layer(shards, scheme, stored, skeleton.get_submodule(name)).to(device)
                taken |= {f"{stored}.{suffix}" for suffix in scheme.suffixes.values()}
        state = _unquantized_tensors(skeleton, shards, taken)
        dtype = dtype or _own_dtype(skeleton.config, state)
        for name, stored in names.items():
            # One element stands in for the weight, so that `transformers` does not allocate and initialize it.
            shape = skeleton.get_submodule(name).weight.shape
            state[f"{stored}.weight"] = torch.zeros((), dtype=dtype).expand(shape)
        model = _assembled(skeleton, shards, state, dtype)
    for name, layer in layers.items():
        layer.bias = model.get_submodule(name).bias
        model.set_submodule(name, layer)
    model.name_or_path = model.config.name_or_path = os.fspath(folder_or_name)
    if scheme:
        record_in_config(model, scheme.recipe)
    return model.to(device).requires_grad_(False).eval()


def _unquantized_tensors(skeleton: Any, shards: Shards, taken: set[str]) -> dict[str, Tensor]:
    own, state = skeleton.state_dict(), {}
    for key in shards.shapes:
        suffix = key.rpartition(".")[2]
        if key in taken or (taken and suffix in CALIBRATION_SUFFIXES and key not in own):
            continue
        # `transformers` would cast the codes and take them for weights.
        if not taken and suffix == "weight" and shards.holds_codes(key):
            raise ValueError(f"{shards.describe(key)} is quantized, but config.json has no quantization_config")
        state[key] = shards.read(key)
    return state


def _own_dtype(config: Any, state: dict[str, Tensor]) -> torch.dtype:
    candidates = config.dtype, *(tensor.dtype for tensor in state.values())
    return next((dtype for dtype in candidates if dtype in _DTYPES), torch.bfloat16)


def _assembled(skeleton: Any, shards: Shards, state: dict[str, Tensor], dtype: torch.dtype) -> Any:
    """`transformers` renames and ties the tensors, and computes the buffers that no file holds."""
    from transformers import GenerationConfig

    try:
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=state,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # As when one of the experts that it joins into a tensor is missing.
    except RuntimeError as error:
        raise ValueError(f"transformers cannot assemble the tensors in {shards.folder}: {first_line(error)}") from error
    if report["missing_keys"]:
        raise ValueError(f"{shards.folder} has no tensor {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        key, came, needed = min(report["mismatched_keys"])
        raise ValueError(f"{key} in {shards.folder} has shape {list(came)}, but must have {list(needed)}")
    if model.can_generate():
        path, parse = shards.folder / "generation_config.json", GenerationConfig.from_dict
        if not path.exists():
            # Older checkpoints keep these settings among the model's, where its configuration class drops them.
            path, parse = shards.folder / "config.json", GenerationConfig.from_model_config
        settings = read_json(path)
        try:
            model.generation_config = parse(settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} has a bad setting: {error}") from error
    return model
