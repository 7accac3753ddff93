from typing import Any

import torch
from torch import Tensor

from torch_blockops.functional.nvfp4 import dequantize_nvfp4, nvfp4_global_scale, nvfp4_linear, quantize_nvfp4
from torch_blockops.nn.fp4_linear import FP4Linear
from torch_blockops.ops import checks
from torch_blockops.reference.nvfp4 import BLOCK


class NVFP4Linear(FP4Linear):
    """A linear layer with an NVFP4 weight. `in_features` is a multiple of 16.

    Its input is not quantized, unless `activations` is `"fp8"` and `w4a8_linear` is faster: on Hopper, for many rows.

    The buffers `weight_packed` and `weight_scale` are the pair that `quantize_nvfp4` returns, and `weight_global_scale`
    is the reciprocal of its global scale, as in compressed-tensors checkpoints. They do not learn, and keep their
    dtypes when the module is cast. A new layer is all zeros, and `dtype` is its bias's.
    """

    weight_packed: Tensor
    weight_scale: Tensor
    weight_global_scale: Tensor
    _weight_buffers = "weight_packed", "weight_scale", "weight_global_scale"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if in_features % BLOCK:
            raise checks.bad_value("NVFP4Linear", "in_features", in_features, f"a multiple of {BLOCK}")
        super().__init__(in_features, out_features, bias, device, dtype)
        data = torch.zeros(out_features, in_features // 2, dtype=torch.uint8, device=device)
        scales = torch.zeros(out_features, in_features // BLOCK, dtype=torch.float8_e4m3fn, device=device)
        self.register_buffer("weight_packed", data)
        self.register_buffer("weight_scale", scales)
        self.register_buffer("weight_global_scale", torch.ones(1, dtype=torch.float32, device=device))

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, *, scale_rule: str = "mse", global_scale: Tensor | None = None
    ) -> "NVFP4Linear":
        """Quantize a layer's weight, on its device, and copy its bias.

        The keywords are `quantize_nvfp4`'s. `global_scale` is by default `nvfp4_global_scale` of the weight.
        """
        layer, weight = cls._like(linear), linear.weight.detach()
        global_scale = nvfp4_global_scale(weight) if global_scale is None else global_scale
        layer.weight_packed, layer.weight_scale = quantize_nvfp4(weight, global_scale, scale_rule=scale_rule)
        layer.weight_global_scale = global_scale.detach().reciprocal().reshape(1)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        if self._takes_fp8(x):
            return self._fp8_product(x, self.weight_packed, self.weight_scale, self.weight_global_scale)
        return nvfp4_linear(
            x, self.weight_packed, self.weight_scale, self.weight_global_scale, self.bias, inverse_global_scale=True
        )

    def _decoded_weight(self, dtype: torch.dtype) -> Tensor:
        return dequantize_nvfp4(
            self.weight_packed, self.weight_scale, self.weight_global_scale, dtype=dtype, inverse_global_scale=True
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of release 0.1.0 hold the reciprocal of `weight_global_scale` as well.
        state["_buffers"].pop("_global_scale", None)
        state["_non_persistent_buffers_set"].discard("_global_scale")
        super().__setstate__(state)
