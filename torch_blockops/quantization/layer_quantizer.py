"""Makes the quantized form of each chosen layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_blockops.functional.nvfp4 import nvfp4_global_scale
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import checks
from torch_blockops.quantization.formats import Format


class LayerQuantizer:
    """The layers of each `joined` group share a global scale. `weight_of` gives a layer's weight on demand."""

    def __init__(
        self, format: Format, scale_rule: str | None, joined: list[list[str]], weight_of: Callable[[str], Tensor]
    ) -> None:
        self._format, self._scale_rule, self._weight_of = format, scale_rule or format.scale_rules[0], weight_of
        self._groups = {name: group for group in joined for name in group}
        self._global_scales: dict[str, Tensor] = {}

    def quantized(self, name: str, linear: torch.nn.Linear) -> QuantizedLinear:
        """`linear` is the layer called `name`, or some of its rows."""
        from_linear: Callable[..., QuantizedLinear] = self._format.layer.from_linear
        options: dict[str, Any] = {"scale_rule": self._scale_rule} if len(self._format.scale_rules) > 1 else {}
        if self._format.has_global_scale:
            options["global_scale"] = self._global_scale(name).to(linear.weight.device)
        return from_linear(linear, **options)

    def _global_scale(self, name: str) -> Tensor:
        if name not in self._global_scales:
            group = self._groups.get(name, [name])
            # Not the largest of their own scales, since that of a weight of zeros is 1.
            extremes = [each.float().cpu() for member in group for each in self._weight_of(member).aminmax()]
            self._global_scales |= dict.fromkeys(group, nvfp4_global_scale(torch.stack(extremes)))
        return self._global_scales[name]


def check_weight(name: str, weight: Tensor) -> None:
    if weight.is_meta:
        raise ValueError(f"blockops.quantize: {name} is on the meta device, but must be loaded")
    checks.dtype("quantize", name, weight.dtype, (torch.bfloat16, torch.float16, torch.float32))
    try:
        is_finite = not weight.numel() or torch.stack(weight.aminmax()).isfinite().all()
    # As do the weights that another library has quantized.
    except NotImplementedError:
        raise TypeError(f"blockops.quantize: {name} is a {type(weight).__name__}, but must hold plain floats") from None
    if not is_finite:
        raise ValueError(f"blockops.quantize: {name} holds NaN or infinity")
