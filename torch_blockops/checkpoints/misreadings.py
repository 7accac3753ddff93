"""Names the layers of a checkpoint that `load` reads rightly, but other programs do not."""

from collections import defaultdict
from typing import Any

import torch

from torch_blockops.checkpoints._compat import initialize
from torch_blockops.checkpoints.file_names import keys_not_as_in_model
from torch_blockops.checkpoints.writing import Writing
from torch_blockops.quantization._compat import is_pretrained_model
from torch_blockops.quantization.experts import is_llama4_experts, stacked_weights
from torch_blockops.quantization.formats import FP8, MXFP4, NVFP4
from torch_blockops.quantization.hollow import HollowMode, hollow_copy, hollow_parameter, undisturbed
from torch_blockops.quantization.report import listed
from torch_blockops.quantization.siblings import joined_groups
from torch_blockops.reference.fp8 import BLOCK


def misreadings(writing: Writing, settings: dict[str, Any]) -> list[str]:
    """The model's modules are the quantized ones, or the plain ones that they are made from."""
    model, is_fp8 = writing.model, writing.method == "fp8"
    layers = {name: model.get_submodule(name) for name in writing.formats if name not in writing.experts}
    packed = {name: layer for name, layer in layers.items() if writing.formats[name] in (NVFP4, MXFP4)}
    faults = _fp8_faults(model, layers, settings) if is_fp8 else _packed_faults(model, packed)
    faults |= _expert_faults(writing)
    renamed, rearranged = keys_not_as_in_model(model)
    faults["from_pretrained may take these tensors for parts of quantized layers, and lose them"] = [
        *(key for key in rearranged if key.endswith(".weight") and "experts" not in key),
        *(key for key in renamed if is_fp8 and key.endswith(".scale")),
    ]
    return [
        f"{fault}: {listed(names)}; open the checkpoint with torch_blockops.load"
        for fault, names in faults.items()
        if names
    ]


def _fp8_faults(model: Any, layers: dict[str, Any], settings: dict[str, Any]) -> dict[str, list[str]]:
    left, claims_powers = tuple(settings["modules_to_not_convert"]), settings.get("scale_fmt") == "ue8m0"
    return {
        "from_pretrained decodes wrongly, or not at all, these FP8 layers whose sizes are not multiples of 128": [
            name
            for name, layer in layers.items()
            if any(size > BLOCK and size % BLOCK for size in (layer.in_features, layer.out_features))
        ],
        "servers such as vLLM misplace the scales on joining these FP8 layers, whose rows do not fill blocks of 128": [
            name
            for group in (*joined_groups(layers), *([name] for name in layers))
            if any(rows % BLOCK for rows in [rows for each in group for rows in _rows_of_parts(model, each)][:-1])
            for name in group
        ],
        "from_pretrained may take these FP8 layers for others, with like names, that are not quantized": [
            name for name in layers if name.startswith(left) or name.endswith(left)
        ],
        "scale_fmt is 'ue8m0', but the scales of these layers are not powers of two": [
            name
            for name, layer in layers.items()
            if claims_powers and not layer.weight_scale_inv.is_meta
            if (layer.weight_scale_inv.frexp().mantissa != 0.5).any()
        ],
    }


def _rows_of_parts(model: Any, name: str) -> list[int]:
    """Some families, such as Phi-3, hold siblings already joined. Servers still place the scales part by part."""
    owner, _, last = name.rpartition(".")
    rows = model.get_submodule(name).out_features
    if last == "gate_up_proj":
        return [rows // 2] * 2
    if last == "qkv_proj" and (output := getattr(model.get_submodule(owner), "o_proj", None)):
        return [output.in_features, *[(rows - output.in_features) // 2] * 2]
    return [rows]


def _expert_faults(writing: Writing) -> dict[str, list[str]]:
    faults = defaultdict(list)
    for name in writing.experts:
        if fault := _expert_fault(writing, name):
            faults[fault].append(name)
    return faults


def _expert_fault(writing: Writing, name: str) -> str | None:
    experts, format = writing.experts[name], writing.formats[name]
    is_compressed = writing.method == "compressed-tensors"
    if is_compressed and is_llama4_experts(experts):
        return None
    if writing.method != "mxfp4" and not writing.names[name].are_stacked_on_loading:
        return "from_pretrained reads no layout of these quantized experts, and raises or initializes them at random"
    if format is FP8 and any(size > BLOCK and size % BLOCK for size in stacked_weights(experts)["down_proj"].shape[1:]):
        return "from_pretrained decodes wrongly, or not at all, these FP8 experts whose sizes are not multiples of 128"
    if not is_compressed:
        return None
    if format is NVFP4:
        return "from_pretrained drops the global scales of these NVFP4 experts, and gives a wrong model"
    if format is FP8:
        return "from_pretrained cannot decode these FP8 experts, in a checkpoint that has other formats too"
    if writing.plain_experts or len({writing.formats[each] for each in writing.experts}) > 1:
        return "from_pretrained expects all experts to be in the format of these, and loses the others"
    return None


def _packed_faults(model: Any, layers: dict[str, Any]) -> dict[str, list[str]]:
    # Layers that are still to be quantized will get one scale, and that of an offloaded layer is not at hand.
    scales = {name: each.weight_global_scale for name, each in layers.items() if hasattr(each, "weight_global_scale")}
    scales = {name: each for name, each in scales.items() if not each.is_meta}
    return {
        "servers such as vLLM join these NVFP4 layers, and then use only one of their different global scales": [
            name
            for group in joined_groups(scales)
            if len({scales[each].item() for each in group}) > 1
            for name in group
        ],
        "from_pretrained raises, since it initializes a weight that these 4-bit layers do not have": (
            _weights_initialized(model, layers)
        ),
    }


class _Packed(torch.nn.Linear):
    """What compressed-tensors makes of a layer. Each look for its missing weight is noted in `looks`."""

    def __init__(self, name: str, layer: Any, looks: list[str]) -> None:
        torch.nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.register_parameter("bias", None if layer.bias is None else hollow_parameter(layer.bias))
        self._name, self._looks = name, looks

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            self._looks.append(self._name)
        return super().__getattr__(name)


def _weights_initialized(model: Any, layers: dict[str, Any]) -> list[str]:
    looks: list[str] = []
    failed: list[str] = []
    packed = {layer: _Packed(name, layer, looks) for name, layer in layers.items()}

    def visit(module: torch.nn.Module, owner: Any) -> None:
        owner = module if is_pretrained_model(module) else owner
        for child in module.children():
            visit(child, owner)
        looks.clear()
        try:
            initialize(owner, module)
        # A family's own code can raise anything, and only a missing weight is our concern.
        except Exception:
            failed.extend(looks[-1:])

    with undisturbed():
        stand_in = hollow_copy(model, packed.get)
        with HollowMode():
            visit(stand_in, stand_in)
    return list(dict.fromkeys(failed))
