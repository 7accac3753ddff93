from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops.nn import _compat
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.nn.quantized_module import QuantizedModule


class _Product(torch.autograd.Function):
    """Each pass decodes the matrices that it needs, and keeps none."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, layer_class: Any, chosen: Tensor | None, ends: Tensor | None, *buffers: Tensor
    ) -> Tensor:
        ctx.layer_class = layer_class
        ctx.save_for_backward(chosen, ends, *buffers)
        return _multiplied(rows, _decoded(layer_class, buffers, chosen, rows.dtype).mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chosen, ends, *buffers = ctx.saved_tensors
        matrices = _decoded(ctx.layer_class, buffers, chosen, grad.dtype)
        return _multiplied(grad.contiguous(), matrices, ends), *[None] * (3 + len(buffers))


def _decoded(layer_class: Any, buffers: Sequence[Tensor], chosen: Tensor | None, dtype: torch.dtype) -> Tensor:
    if chosen is not None:
        buffers = [each.view(torch.uint8).index_select(0, chosen).view(each.dtype) for each in buffers]
    return layer_class._decoded_stack(dtype, *buffers)


def _multiplied(rows: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return torch.bmm(rows, matrices)
    # The product leaves the rows after the last group unwritten.
    is_beyond = torch.arange(len(rows), device=rows.device)[:, None] >= ends[-1]
    return _compat.grouped_product(rows, matrices, ends).masked_fill(is_beyond, 0)


class StackedLinear(QuantizedModule):
    """One projection of every expert. It has the buffers of the layers that it is made of, stacked."""

    def __init__(self, layers: Sequence[QuantizedLinear]) -> None:
        super().__init__()
        first = layers[0]
        self.layer_class, self._weight_buffers = type(first), first._weight_buffers
        self.count, self.in_features, self.out_features = len(layers), first.in_features, first.out_features
        for name in self._weight_buffers:
            self.register_buffer(name, torch.stack([layer.get_buffer(name) for layer in layers]))

    def forward(self, rows: Tensor, chosen: Tensor | None, ends: Tensor | None) -> Tensor:
        """Take rows [groups, R, K] whose experts are `chosen`, or else rows [R, K] sorted by expert up to the `ends`.

        Without either, there is a group for each expert.
        """
        return _Product.apply(rows, self.layer_class, chosen, ends, *map(self.get_buffer, self._weight_buffers))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{self.count} x {self.layer_class.__name__}, {sizes}"
