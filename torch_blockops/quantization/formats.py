"""The table of the formats that a model's layers can take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_blockops.nn.fp8_linear import FP8Linear
from torch_blockops.nn.nvfp4_linear import NVFP4Linear
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import checks
from torch_blockops.reference import fp8, nvfp4


@dataclass(frozen=True)
class Format:
    name: str
    layer: type[QuantizedLinear]
    # What a layer's `in_features` must be a multiple of.
    width_multiple: int
    # The first is the default.
    scale_rules: tuple[str, ...]
    # If so, the layer's `from_linear` takes a `global_scale` and a `scale_rule`.
    has_global_scale: bool
    # Its `quantization_config`, but for the list of layers that are not quantized.
    settings: Callable[[], dict[str, Any]]


def _fp8_settings() -> dict[str, Any]:
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [fp8.BLOCK, fp8.BLOCK]}


def _nvfp4_settings() -> dict[str, Any]:
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": nvfp4.BLOCK,
        "symmetric": True,
        "dynamic": False,
    }
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": "nvfp4-pack-quantized"}
    return {
        "quant_method": "compressed-tensors",
        "format": group["format"],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


FP8 = Format("fp8", FP8Linear, 1, ("max",), False, _fp8_settings)
NVFP4 = Format("nvfp4", NVFP4Linear, nvfp4.BLOCK, ("mse", "max"), True, _nvfp4_settings)
FORMATS = {format.name: format for format in (FP8, NVFP4)}


def format_named(name: str, scale_rule: str | None) -> Format:
    checks.option("quantize", "format", name, tuple(FORMATS))
    if scale_rule is not None:
        checks.option("quantize", f"the scale_rule of {name}", scale_rule, FORMATS[name].scale_rules)
    return FORMATS[name]


def formats_in(model: torch.nn.Module) -> list[Format]:
    classes = {type(module) for module in model.modules()}
    return [format for format in FORMATS.values() if any(issubclass(each, format.layer) for each in classes)]
