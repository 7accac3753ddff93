import torch
from torch import Tensor

from torch_blockops.functional.fp8 import dequantize_fp8
from torch_blockops.nn.fp8_linear import FP8Linear
from torch_blockops.reference.blocks import ceil_div
from torch_blockops.reference.fp8 import BLOCK


class ChannelFP8Linear(FP8Linear):
    """An `FP8Linear` whose `weight_scale_inv` is [N, 1], with one scale for each output. `load` makes these."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.weight_scale_inv = torch.ones(out_features, 1, dtype=torch.float32, device=device)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> "ChannelFP8Linear":
        raise TypeError("blockops: only load makes layers with scales by channel; use FP8Linear.from_linear")

    def _product(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        ones = self.weight_scale_inv.new_ones([ceil_div(size, BLOCK) for size in self.weight.shape])
        # The product of the bare codes would overflow fp16.
        return (self._blockwise_product(x, ones, torch.float32) * self.weight_scale_inv[:, 0]).to(dtype)

    def _decoded_weight(self, dtype: torch.dtype) -> Tensor:
        scales = self.weight_scale_inv.repeat_interleave(ceil_div(self.weight.shape[-1], BLOCK), -1)
        return dequantize_fp8(self.weight, scales, dtype=dtype)
