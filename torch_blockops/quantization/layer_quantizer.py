"""Makes the quantized form of each chosen layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_blockops.functional.nvfp4 import nvfp4_global_scale
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import checks
from torch_blockops.quantization.formats import Format
from torch_blockops.quantization.layer_choice import Choice
from torch_blockops.reference.fp8 import BLOCK

# The CPU's quantizers make many fp32 copies of what they are given, so they get this many values at a time.
# A GPU gets more, since it would otherwise wait for the host.
_SLAB_VALUES, _SLAB_VALUES_ON_A_GPU = 1 << 21, 1 << 24


class LayerQuantizer:
    """Takes the layers of a `Choice` and its experts' matrices, by name. `weight_of` gives a weight on demand.

    `scale_rule` is that of `format`. A head in another format takes its default. Global scales are multiplied by
    `headroom`, so that the largest blocks can still take larger scales.
    """

    def __init__(
        self,
        format: Format,
        scale_rule: str | None,
        choice: Choice,
        weight_of: Callable[[str], Tensor],
        headroom: int = 1,
    ) -> None:
        self._format, self._scale_rule, self._weight_of = format, scale_rule, weight_of
        self._formats, self._headroom = choice.formats, headroom
        self._groups = {name: group for group in choice.joined for name in group}
        self._global_scales: dict[str, Tensor] = {}

    def quantized(self, name: str, linear: torch.nn.Linear) -> QuantizedLinear:
        """`linear` is the layer called `name`, or some of its rows."""
        format = self.format_of(name)
        from_linear: Callable[..., QuantizedLinear] = format.layer.from_linear
        options: dict[str, Any] = {}
        if len(format.scale_rules) > 1:
            options["scale_rule"] = (self._scale_rule if format is self._format else None) or format.scale_rules[0]
        if format.has_global_scale:
            options["global_scale"] = self.global_scale(name).to(linear.weight.device)
        return from_linear(linear, **options)

    def in_slabs(
        self,
        name: str,
        weight: Tensor,
        device: torch.device,
        watch: Callable[[QuantizedLinear, Tensor], None] = lambda *_: None,
    ) -> QuantizedLinear:
        """Quantize a weight on `device` a few rows at a time. `watch` sees each slab's layer, and its rows."""
        if self.format_of(name).has_global_scale:
            self.global_scale(name, weight)
        slabs, values = [], _SLAB_VALUES_ON_A_GPU if device.type == "cuda" else _SLAB_VALUES
        for rows in weight.split(max(values // weight.shape[1] // BLOCK, 1) * BLOCK):
            slabs.append(self.quantized(name, linear := linear_of(rows.to(device))))
            watch(slabs[-1], linear.weight)
        layer = self.format_of(name).layer(weight.shape[1], weight.shape[0], False, "meta", None)
        for buffer, first in slabs[0].named_buffers():
            whole = torch.cat([each.get_buffer(buffer) for each in slabs]) if first.ndim == 2 else first
            layer.register_buffer(buffer, whole)
        return layer

    def format_of(self, name: str) -> Format:
        return self._formats.get(name, self._format)

    def global_scale(self, name: str, weight: Tensor | None = None) -> Tensor:
        """The layer's `weight`, if it is at hand, is not asked for again."""
        if name not in self._global_scales:
            group = self._groups.get(name, [name])
            # Not the largest of their own scales, since that of a weight of zeros is 1.
            extremes = [
                each.float().cpu()
                for member in group
                for each in (weight if member == name and weight is not None else self._weight_of(member)).aminmax()
            ]
            self._global_scales |= dict.fromkeys(group, nvfp4_global_scale(torch.stack(extremes)) * self._headroom)
        return self._global_scales[name]


def linear_of(weight: Tensor) -> torch.nn.Linear:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight.contiguous(), requires_grad=False)
    return linear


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
