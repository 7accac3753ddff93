from typing import TypeVar

import torch
from torch import Tensor

from torch_blockops.nn.quantized_module import QuantizedModule

Layer = TypeVar("Layer", bound="QuantizedLinear")


class QuantizedLinear(QuantizedModule):
    bias: torch.nn.Parameter | None
    # "fp8" rounds the input to E4M3. The default is the class's, so that pickles without the attribute have it.
    activations: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        self.register_parameter("bias", zeros)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> "QuantizedLinear":
        raise NotImplementedError

    @classmethod
    def _like(cls: type[Layer], linear: torch.nn.Linear) -> Layer:
        """A layer with `linear`'s sizes, mode and a copy of its bias, whose buffers are still to be assigned."""
        layer = cls(linear.in_features, linear.out_features, False, "meta", None)
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer.train(linear.training)

    def _decoded_weight(self, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
