"""How each format makes its layers and describes them in a configuration, for `quantize` and for the command."""

from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_blockops.functional.nvfp4 import nvfp4_global_scale
from torch_blockops.nn.fp8_linear import FP8Linear
from torch_blockops.nn.nvfp4_linear import NVFP4Linear
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import checks
from torch_blockops.reference import fp8, nvfp4

# Servers join these siblings into one matrix, which has one global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("wq", "wk", "wv"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


class Recipe:
    """Quantizes the layers in `names`, whose weights `weight_of` gives on demand."""

    layer: ClassVar[type[QuantizedLinear]]
    width_multiple: ClassVar[int]
    scale_rules: ClassVar[tuple[str, ...]]

    def __init__(self, names: Collection[str], weight_of: Callable[[str], Tensor], scale_rule: str | None) -> None:
        self.scale_rule = scale_rule or self.scale_rules[0]
        self.names, self.weight_of = names, weight_of

    def quantized(self, name: str, linear: torch.nn.Linear) -> QuantizedLinear:
        """`linear` is the layer called `name`, or some of its rows."""
        raise NotImplementedError

    @staticmethod
    def config(left: list[str]) -> dict[str, Any]:
        """The `quantization_config` of a model whose linear layers are all in this format, but for those `left`."""
        raise NotImplementedError


class Fp8Recipe(Recipe):
    layer, width_multiple, scale_rules = FP8Linear, 1, ("max",)

    def quantized(self, name: str, linear: torch.nn.Linear) -> QuantizedLinear:
        return FP8Linear.from_linear(linear)

    @staticmethod
    def config(left: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [fp8.BLOCK, fp8.BLOCK],
            "modules_to_not_convert": left,
        }


class Nvfp4Recipe(Recipe):
    layer, width_multiple, scale_rules = NVFP4Linear, nvfp4.BLOCK, ("mse", "max")

    def __init__(self, names: Collection[str], weight_of: Callable[[str], Tensor], scale_rule: str | None) -> None:
        super().__init__(names, weight_of, scale_rule)
        self._global_scales: dict[str, Tensor] = {}

    def quantized(self, name: str, linear: torch.nn.Linear) -> QuantizedLinear:
        if name not in self._global_scales:
            group = self._fused_with(name)
            # Not the largest of their own scales, since that of a weight of zeros is 1.
            extremes = [each.float().cpu() for member in group for each in self.weight_of(member).aminmax()]
            self._global_scales |= dict.fromkeys(group, nvfp4_global_scale(torch.stack(extremes)))
        global_scale = self._global_scales[name].to(linear.weight.device)
        return NVFP4Linear.from_linear(linear, scale_rule=self.scale_rule, global_scale=global_scale)

    def _fused_with(self, name: str) -> list[str]:
        parent, dot, last = name.rpartition(".")
        siblings = next((group for group in _FUSED if last in group), (last,))
        return [member for sibling in siblings if (member := parent + dot + sibling) in self.names]

    @staticmethod
    def config(left: list[str]) -> dict[str, Any]:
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
            "ignore": left,
        }


RECIPES: dict[str, type[Recipe]] = {"fp8": Fp8Recipe, "nvfp4": Nvfp4Recipe}


def recipe_for(format: str, scale_rule: str | None) -> type[Recipe]:
    checks.option("quantize", "format", format, tuple(RECIPES))
    if scale_rule is not None:
        checks.option("quantize", f"the scale_rule of {format}", scale_rule, RECIPES[format].scale_rules)
    return RECIPES[format]


def check_weight(name: str, weight: Tensor) -> None:
    if weight.is_meta:
        raise ValueError(f"blockops.quantize: {name} is on the meta device, but must be loaded")
    checks.dtype("quantize", name, weight.dtype, (torch.bfloat16, torch.float16, torch.float32))
    if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"blockops.quantize: {name} holds NaN or infinity")
