"""The least-squares problem of layers that share an input, and its solution in a format."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Linear

from torch_blockops.functional.fp8 import quantize_fp8
from torch_blockops.functional.sweep import sweep_fp4
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.formats import FP8, NVFP4, Format
from torch_blockops.quantization.layer_quantizer import LayerQuantizer
from torch_blockops.reference import e2m1
from torch_blockops.reference.sweep import sweep_fp8

FEWEST_TOKENS = 64
# The sweep tries scales up to 1.75 times a block's own, and its corrections can raise the largest weight.
HEADROOM = 2
# Tokens are summed, and a weight's rows are swept, this many at a time.
_TOKENS, _ROWS = 4096, 32768


class Fit:
    """Finds the quantized weights that, given the quantized model's inputs, give the original model's outputs."""

    def __init__(self, layers: Mapping[str, Linear], quantizer: LayerQuantizer) -> None:
        self._layers, self._quantizer = layers, quantizer
        self._format = quantizer.format_of(next(iter(layers)))
        self._weight = next(iter(layers.values())).weight.detach()
        self._hessian = self._weight.new_zeros(self._weight.shape[1], self._weight.shape[1], dtype=torch.float32)
        # The product of the inputs and of how far the original model's inputs, or else its outputs, lie from ours.
        self._drift: Tensor | None = None
        self._drift_is_of_outputs = False
        self._tokens = 0

    def add(self, original: Tensor, quantized: Tensor, residual_drift: Tensor | None = None) -> None:
        """Take some tokens' inputs in both models.

        If one layer's output is added to a residual, give the original model's residual less the quantized one's. The
        layer then makes up for that too.
        """
        self._tokens, self._drift_is_of_outputs = self._tokens + len(quantized), residual_drift is not None
        # Products of 16-bit floats are exact in fp32, and the tensor cores sum them in that.
        is_narrow = self._weight.is_cuda and quantized.dtype == original.dtype and quantized.itemsize == 2
        for first in range(0, len(quantized), _TOKENS):
            rows = slice(first, first + _TOKENS)
            x = quantized[rows].to(self._weight.device, quantized.dtype if is_narrow else torch.float32)
            drift = original[rows].to(x.device) - x
            if residual_drift is not None:
                drift = (drift.to(self._weight.dtype) @ self._weight.t()).float() + residual_drift[rows].to(x.device)
            if self._drift is None:
                self._drift = self._hessian.new_zeros(drift.shape[1], x.shape[1])
            _add_product(self._hessian, x.t(), x)
            _add_product(self._drift, drift.to(x.dtype).t(), x)

    def obstacle(self) -> str | None:
        """Why plain rounding is the better choice, if it is."""
        if self._drift is None or self._tokens < FEWEST_TOKENS:
            return f"fewer than {FEWEST_TOKENS} tokens reach it"
        if not (self._hessian.isfinite().all() and self._drift.isfinite().all()):
            raise ValueError(
                f"blockops.quantize: the calibration gives {next(iter(self._layers))} inputs that are not finite; "
                "a model in float16 may need bfloat16"
            )
        return None if self._hessian.any() else "its inputs are all zero"

    def solved(self) -> dict[str, QuantizedLinear]:
        assert self._drift is not None
        format, unit = self._format, self._hessian.diagonal().max()
        order = _order(self._hessian.diagonal() / unit, format.width_multiple)
        # One index for both dimensions would be expanded on a GPU, to four times the Hessian's bytes.
        factor = _factor(self._hessian[order][:, order].div_(unit), self._tokens)
        # The change of the weight, or the map of it, that best undoes the drift before any rounding.
        correction = (self._drift[:, order].div_(unit) @ factor.t() @ factor)[:, order.argsort()]
        targets = []
        for name, linear in self._layers.items():
            weight = linear.weight.detach().float()
            target = weight + correction if self._drift_is_of_outputs else weight.addmm(weight, correction)
            targets.append(target.div_(self._global_scale(name)) if format is NVFP4 else target)
        swept = zip(self._layers, _swept(targets, factor, order, format), strict=True)
        return {name: self._layer(name, *tensors) for name, tensors in swept}

    def _global_scale(self, name: str) -> Tensor:
        return self._quantizer.global_scale(name).to(self._weight.device)

    def _layer(self, name: str, data: Tensor, scales: Tensor) -> QuantizedLinear:
        layer = self._format.layer._like(self._layers[name])
        buffers = [data, scales]
        if self._format is NVFP4:
            buffers.append(self._global_scale(name).reciprocal().reshape(1))
        for key, buffer in zip(layer._weight_buffers, buffers, strict=True):
            setattr(layer, key, buffer.view(layer.get_buffer(key).dtype).clone())
        return layer


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)


def _order(importance: Tensor, block: int) -> Tensor:
    """Important columns go first, while many others can still make up for them. A block stays together."""
    by_block = importance.view(-1, block)
    blocks = by_block.sum(1).argsort(descending=True, stable=True)
    return (by_block[blocks].argsort(dim=1, descending=True, stable=True) + blocks[:, None] * block).flatten()


def _factor(hessian: Tensor, tokens: int) -> Tensor:
    """Damp the Hessian, in place, and return the upper Cholesky factor of its inverse."""
    diagonal = hessian.diagonal()
    # A channel that is dead here may not be in other text. And the fewer the tokens, the less their correlations hold.
    diagonal.add_(diagonal.mean() * (0.01 + 4 / tokens)).mul_(1.05 + len(hessian) / tokens)
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True)


def _swept(targets: list[Tensor], factor: Tensor, order: Tensor, format: Format) -> list[tuple[Tensor, Tensor]]:
    if format is FP8:
        scales = [quantize_fp8(target, block="128x128")[1] for target in targets]
        return [(sweep_fp8(target, factor, order, own), own) for target, own in zip(targets, scales, strict=True)]
    # The sweep's time follows its steps more than its rows, so the layers go together.
    joined = torch.cat(targets) if len(targets) > 1 else targets[0]
    slabs = [_swept_in_order(slab, factor, order, format) for slab in joined.split(_ROWS)]
    sizes = [len(target) for target in targets]
    data, scale_bytes = (torch.cat([slab[at] for slab in slabs]).split(sizes) for at in (0, 1))
    return list(zip(data, scale_bytes, strict=True))


def _swept_in_order(weight: Tensor, factor: Tensor, order: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The data and the scales' bytes, with the columns back in their places."""
    data, scales = sweep_fp4(weight[:, order], factor, format=format.name)
    blocks = order[:: format.width_multiple].argsort()
    return e2m1.pack(e2m1.unpack(data)[:, order.argsort()]), scales.view(torch.uint8)[:, blocks]
