import contextlib
import copy
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.checkpoints.assembly import adapter_warnings, assembled, contradiction_in, leave_out_further_blocks
from torch_blockops.checkpoints.contents import Contents, Pending, rounded_contents, stored_contents
from torch_blockops.checkpoints.description import record_in_config
from torch_blockops.checkpoints.layouts import described_settings, find_layouts
from torch_blockops.checkpoints.load_options import DTYPES, LoadOptions
from torch_blockops.checkpoints.part import WHOLE
from torch_blockops.checkpoints.placement import is_one_gpu, place
from torch_blockops.checkpoints.shards import Shards, holds_nan
from torch_blockops.checkpoints.skeleton import build_skeleton
from torch_blockops.checkpoints.source import Source
from torch_blockops.ops import checks
from torch_blockops.quantization.activations import check_activations, set_activations
from torch_blockops.quantization.formats import FORMATS
from torch_blockops.quantization.head import is_tied, untie
from torch_blockops.quantization.layer_choice import read_in_inference
from torch_blockops.quantization.report import listed


def load(
    folder_or_name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    activations: str | None = None,
    **options: Any,
) -> Any:
    """Return the `transformers` model of a safetensors checkpoint, frozen and in eval mode.

    Its quantized layers and experts stay quantized, unless the model's code reads their weights. It reads NVFP4, MXFP4
    and FP8 in the layouts of compressed-tensors, ModelOpt, gpt-oss and DeepSeek, and files that are not quantized.

    Args:
        folder_or_name: a folder, or the name of a model on the Hugging Face Hub.
        device: where the model goes; by default, PyTorch's default device.
        dtype: that of the activations and of the weights that are not quantized; by default, the checkpoint's.
        quantize: `"nvfp4"`, `"mxfp4"` or `"fp8"`, to quantize a 16-bit checkpoint as it is read, a layer at a time.
        activations: `"fp8"`, as for `torch_blockops.quantize`. A checkpoint does not record it.
        options: keywords of `from_pretrained`, such as `device_map`, `revision`, `attn_implementation`,
            `distributed_config`, `trust_remote_code`, or a setting of the model's configuration. With
            `output_loading_info=True`, the result is the model and a report, as there.

    Raises:
        OSError: a file is missing.
        ValueError: a file or a tensor, which the message names, is damaged or in an unknown scheme.
    """
    given = LoadOptions.of(device, dtype, options)
    check_activations("load", activations)
    if quantize is not None:
        checks.option("load", "quantize", quantize, tuple(FORMATS))
    device = torch.get_default_device() if device is None else torch.device(device)
    source = Source(folder_or_name, **given.hub)
    with torch.device("cpu"):
        # What the configuration alone can refuse comes before the weights are fetched.
        if (layouts := find_layouts(source)) and quantize:
            raise ValueError(f"blockops.load: quantize is {quantize!r}, but {folder_or_name} is already quantized")
        if activations and not (layouts or quantize):
            raise ValueError(
                f"blockops.load: activations is 'fp8', but {folder_or_name} is not quantized; give quantize"
            )
        skeleton = build_skeleton(source, given.trust_remote_code, given.config, given.overrides)
        shards = Shards(source, **given.files)
        may_be_shorter = given.config is not None or _sets_depth(given.overrides)
        left_out = leave_out_further_blocks(skeleton, shards) if may_be_shorter else []
        if quantize:
            contents, decoded = rounded_contents(skeleton, shards, FORMATS[quantize]), {}
        else:
            contents = stored_contents(skeleton, shards, layouts)
            decoded = _take_out_decoded(skeleton, contents)
        for warning in [*contents.warnings, *adapter_warnings(source)]:
            warnings.warn(f"blockops.load: {warning}", stacklevel=2)
        dtype = given.dtype or _own_dtype(skeleton.config, shards, contents)
        # A copy on the host takes longer than all the rest, and the move to a GPU makes a copy anyway.
        # With `quantize`, one norm's weight would keep a whole 16-bit shard mapped.
        from_files = not (quantize or given.sharding) and is_one_gpu(given.placement.get("device_map", device))
        state, keywords = _for_transformers(skeleton, shards, contents, dtype, given.sharding, from_files)
        model, unused = assembled(skeleton, source, state | decoded, dtype, **keywords, **given.implementations)
        # The model holds these now, and moving it frees them.
        del state, decoded
        if contradiction := contradiction_in(skeleton, source, unused):
            if quantize:
                raise ValueError(contradiction)
            warnings.warn(f"blockops.load: {contradiction}; as in from_pretrained, it is left out", stacklevel=2)
        if given.sharding:
            from torch_blockops.checkpoints.sharding import read_parts

            read_parts(model, contents.pending)
        else:
            # A 16-bit checkpoint may be larger than the host's memory, so its files are let go of as it is read.
            with contextlib.nullcontext() if quantize else shards.kept_mapped():
                place(model, contents.pending, device, **given.placement)
        if from_files and any(map(holds_nan, (*model.parameters(), *model.buffers()))):
            # `transformers` may have renamed or joined the tensor. Reading raises with its name in the file.
            for key in contents.plain_keys:
                shards.read(key)
    if activations is not None:
        set_activations("load", model, activations)
    if given.generation_config is not None:
        model.generation_config = copy.deepcopy(given.generation_config)
    model.name_or_path = model.config.name_or_path = os.fspath(folder_or_name)
    if contents.pending:
        record_in_config(model, described_settings(source.folder))
    # The DSL takes seconds to import, which a server's first request should not wait for.
    for index in {each.get_device() for each in model.buffers() if each.is_cuda}:
        gpu.runs_kernels(index)
    model.requires_grad_(False).eval()
    if not given.output_loading_info:
        return model
    # A tensor that is missing or misshapen has raised.
    empty: dict[str, Any] = {"missing_keys": set(), "mismatched_keys": set(), "error_msgs": []}
    return model, empty | {"unexpected_keys": {*unused, *left_out}}


def _sets_depth(settings: dict[str, Any]) -> bool:
    """Families have several names for it, and a model with an image encoder has it in a nested configuration."""
    return any(
        _sets_depth(value) if isinstance(value, dict) else str(name).endswith(("_layers", "_layer"))
        for name, value in settings.items()
    )


def _for_transformers(
    skeleton: Any, shards: Shards, contents: Contents, dtype: torch.dtype, split: dict[str, Any], from_files: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict and the further keywords, with which it makes the whole model but for the pending weights.

    With `from_files`, no copy is made of what is mapped, and the values are unchecked.
    """
    weights = _weights(skeleton, contents.pending)
    if not split:
        with shards.kept_mapped() if from_files else contextlib.nullcontext():
            state = {key: shards.mapped(key) if from_files else shards.read(key) for key in contents.plain_keys}
        return state | {key: _stand_in(weight, dtype) for key, weight in weights.items()}, {}
    from torch_blockops.checkpoints import sharding

    unread = {key: sharding.UnreadTensor(shards, key) for key in contents.plain_keys}
    probes = {key: sharding.probe_for(weight) for key, weight in weights.items()}
    return {**unread, **probes}, sharding.keywords(contents.pending, split)


def _take_out_decoded(skeleton: Any, contents: Contents) -> dict[str, Tensor]:
    """Return the weights of the layers that cannot stay quantized, under their keys."""
    linears = {name: skeleton.get_submodule(name) for name, each in contents.pending.items() if "weight" in each.keys}
    read = read_in_inference(skeleton, set(linears.values()))
    for name, linear in linears.items():
        if linear is skeleton.get_output_embeddings() and is_tied(skeleton, linear):
            # As `transformers` does where a file holds both, and they differ.
            untie(skeleton, name)
    layers = {name: contents.pending.pop(name) for name, linear in linears.items() if linear in read}
    if layers:
        contents.warnings.append(f"these layers were decoded, since other code reads their weights: {listed(layers)}")
    cpu = torch.device("cpu")
    return {each.keys["weight"]: each.read(WHOLE, cpu)._decoded_weight(torch.float32) for each in layers.values()}


def _weights(skeleton: Any, pending: dict[str, Pending]) -> dict[str, Tensor]:
    """The skeleton's weights that are to be quantized, under their keys."""
    keys = {key: f"{name}.{parameter}" for name, each in pending.items() for parameter, key in each.keys.items()}
    return {key: skeleton.get_parameter(name) for key, name in keys.items()}


def _stand_in(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """One element takes a weight's place, so that `transformers` does not allocate and initialize it."""
    return torch.zeros((), dtype=dtype).expand(weight.shape)


def _own_dtype(config: Any, shards: Shards, contents: Contents) -> torch.dtype:
    named = dict(zip(("BF16", "F16", "F32"), DTYPES, strict=True))
    candidates = config.dtype, *(named.get(shards.dtypes[key]) for key in contents.plain_keys)
    return next((dtype for dtype in candidates if dtype in DTYPES), torch.bfloat16)
