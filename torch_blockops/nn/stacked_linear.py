from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.nn.quantized_module import QuantizedModule
from torch_blockops.ops.stacked_linear import stacked_linear


class StackedLinear(QuantizedModule):
    """One projection of every expert. It has the buffers of the layers that it is made of, stacked."""

    def __init__(self, layers: Sequence[QuantizedLinear]) -> None:
        super().__init__()
        first = layers[0]
        self.layer_class, self._weight_buffers = type(first), first._weight_buffers
        self.count, self.in_features, self.out_features = len(layers), first.in_features, first.out_features
        for name in self._weight_buffers:
            self.register_buffer(name, torch.stack([layer.get_buffer(name) for layer in layers]))

    @property
    def stack(self) -> list[Tensor]:
        """The data, the scales, and for NVFP4 the inverse global scales."""
        return [getattr(self, name) for name in self._weight_buffers]

    def forward(self, rows: Tensor, owners: Tensor) -> Tensor:
        """Take rows [groups, R, K], and each group's expert, in order. One past the last gives zeros."""
        return stacked_linear(rows, owners, self.stack, inverse=True)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{self.count} x {self.layer_class.__name__}, {sizes}"
