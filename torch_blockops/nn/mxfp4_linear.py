import torch
from torch import Tensor

from torch_blockops.functional.mx import dequantize_mxfp4, mxfp4_linear, quantize_mxfp4
from torch_blockops.nn.fp4_linear import FP4Linear
from torch_blockops.ops import checks
from torch_blockops.reference.mx import BLOCK


class MXFP4Linear(FP4Linear):
    """A linear layer with an MXFP4 weight. `in_features` is a multiple of 32.

    Its input is not quantized, unless `activations` is `"fp8"` and `w4a8_linear` is faster: on Hopper, for many rows.

    The buffers `weight_packed` and `weight_scale` are the pair that `quantize_mxfp4` returns, both in uint8 as in
    compressed-tensors checkpoints. They do not learn. A new layer is all zeros, and `dtype` is its bias's.
    """

    weight_packed: Tensor
    weight_scale: Tensor
    _weight_buffers = "weight_packed", "weight_scale"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if in_features % BLOCK:
            raise checks.bad_value("MXFP4Linear", "in_features", in_features, f"a multiple of {BLOCK}")
        super().__init__(in_features, out_features, bias, device, dtype)
        for name, values in zip(self._weight_buffers, (2, BLOCK), strict=True):
            zeros = torch.zeros(out_features, in_features // values, dtype=torch.uint8, device=device)
            self.register_buffer(name, zeros)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, *, scale_rule: str = "even") -> "MXFP4Linear":
        """Quantize a layer's weight, on its device, and copy its bias. `scale_rule` is `quantize_mxfp4`'s."""
        layer = cls._like(linear)
        layer.weight_packed, scales = quantize_mxfp4(linear.weight.detach(), scale_rule=scale_rule)
        layer.weight_scale = scales.view(torch.uint8)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        if self._takes_fp8(x):
            return self._fp8_product(x, self.weight_packed, self.weight_scale)
        return mxfp4_linear(x, self.weight_packed, self.weight_scale, self.bias)

    def _decoded_weight(self, dtype: torch.dtype) -> Tensor:
        return dequantize_mxfp4(self.weight_packed, self.weight_scale.view(torch.float8_e8m0fnu), dtype=dtype)
