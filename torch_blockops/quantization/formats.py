"""The table of the formats that a model's layers can take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torch_blockops.nn.fp8_linear import FP8Linear
from torch_blockops.nn.mxfp4_linear import MXFP4Linear
from torch_blockops.nn.nvfp4_linear import NVFP4Linear
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import checks
from torch_blockops.reference import fp8, mx, nvfp4


@dataclass(frozen=True)
class Format:
    name: str
    layer: type[QuantizedLinear]
    # What a layer's `in_features` must be a multiple of.
    width_multiple: int
    # The first is the default. If there are several, the layer's `from_linear` takes one.
    scale_rules: tuple[str, ...]
    # If so, the layer's `from_linear` takes a `global_scale`.
    has_global_scale: bool
    # Its `quantization_config`, but for the list of layers that are not quantized.
    settings: Callable[[], dict[str, Any]]


def _fp8_settings() -> dict[str, Any]:
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [fp8.BLOCK, fp8.BLOCK]}


def _packed_settings(name: str, strategy: str, block: int) -> dict[str, Any]:
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": strategy,
        "group_size": block,
        "symmetric": True,
        "dynamic": False,
    }
    if name == "mxfp4":
        weights["scale_dtype"] = "torch.uint8"
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": f"{name}-pack-quantized"}
    return {
        "quant_method": "compressed-tensors",
        "format": group["format"],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


FP8 = Format("fp8", FP8Linear, 1, ("max",), False, _fp8_settings)
NVFP4 = Format(
    "nvfp4",
    NVFP4Linear,
    nvfp4.BLOCK,
    ("mse", "max"),
    True,
    partial(_packed_settings, "nvfp4", "tensor_group", nvfp4.BLOCK),
)
MXFP4 = Format(
    "mxfp4",
    MXFP4Linear,
    mx.BLOCK,
    ("even", "floor", "rceil"),
    False,
    partial(_packed_settings, "mxfp4", "group", mx.BLOCK),
)
FORMATS = {format.name: format for format in (FP8, NVFP4, MXFP4)}


def format_named(name: str, scale_rule: str | None) -> Format:
    checks.option("quantize", "format", name, tuple(FORMATS))
    if scale_rule is not None:
        checks.option("quantize", f"the scale_rule of {name}", scale_rule, FORMATS[name].scale_rules)
    return FORMATS[name]


def formats_in(model: torch.nn.Module) -> list[Format]:
    classes = {type(module) for module in model.modules()}
    return [format for format in FORMATS.values() if any(issubclass(each, format.layer) for each in classes)]
