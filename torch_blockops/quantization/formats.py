"""The table of the formats that a model's layers can take."""

from dataclasses import dataclass

import torch

from torch_blockops.nn.channel_fp8_linear import ChannelFP8Linear
from torch_blockops.nn.experts import QuantizedExperts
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
    # The outputs and the inputs that share a scale. None stands for all.
    block: tuple[int, int | None]


FP8 = Format("fp8", FP8Linear, 1, ("max",), False, (fp8.BLOCK, fp8.BLOCK))
NVFP4 = Format("nvfp4", NVFP4Linear, nvfp4.BLOCK, ("mse", "max"), True, (1, nvfp4.BLOCK))
MXFP4 = Format("mxfp4", MXFP4Linear, mx.BLOCK, ("even", "floor", "rceil"), False, (1, mx.BLOCK))
FORMATS = {format.name: format for format in (FP8, NVFP4, MXFP4)}
# Other libraries write this one. We read it and save it again, but do not make it.
CHANNEL_FP8 = Format("fp8 by channel", ChannelFP8Linear, 1, (), False, (1, None))


def format_named(name: str, scale_rule: str | None) -> Format:
    checks.option("quantize", "format", name, tuple(FORMATS))
    if scale_rule is not None:
        checks.option("quantize", f"the scale_rule of {name}", scale_rule, FORMATS[name].scale_rules)
    return FORMATS[name]


def head_format_named(name: str | None) -> Format | None:
    if name is None:
        return None
    checks.option("quantize", "head", name, tuple(FORMATS))
    return FORMATS[name]


def module_formats(model: torch.nn.Module) -> dict[str, Format]:
    """The format of each quantized layer and of each module of quantized experts, under every name that it has."""
    formats = {}
    for name, module in model.named_modules(remove_duplicate=False):
        layer = module.down_proj.layer_class if isinstance(module, QuantizedExperts) else type(module)
        if format := next((each for each in (CHANNEL_FP8, *FORMATS.values()) if issubclass(layer, each.layer)), None):
            formats[name] = format
    return formats
