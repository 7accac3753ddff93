"""Registers `quantize_<format>` and `<producer>_<format>` for every producer and format."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_blockops.ops.activation import Gated
from torch_blockops.ops.fp8 import Fp8
from torch_blockops.ops.mx import Mxfp4, Mxfp8
from torch_blockops.ops.norm import AddRmsNorm, RmsNorm
from torch_blockops.ops.nvfp4 import Nvfp4
from torch_blockops.ops.registry import Backward, Call, Derivative, define
from torch_blockops.ops.rowwise import Encoder, Producer, RowwiseCall, Unchanged


class _Quantizer(RowwiseCall):
    def backward(self, outputs: Tensor | tuple[Tensor, ...]) -> Backward:
        formula = self.producer.side_backward().formula
        return Backward(lambda needs_grad, data, scales, *grads: formula(needs_grad, *grads), (), list(outputs[:2]))


def _schema(producer: type[Producer], encoder: type[Encoder]) -> str:
    positional = (*producer.tensor_arguments, *encoder.tensor_arguments, *producer.scalar_arguments)
    arguments = ", ".join((*positional, "*", *producer.keyword_arguments, *encoder.keyword_arguments))
    returns = ", ".join(["Tensor"] * (2 + producer.side_outputs))
    return f"{producer.name}_{encoder.name}({arguments}) -> ({returns})"


def _call_maker(producer: Any, encoder: Any) -> Callable[..., Call]:
    start = len(producer.tensor_arguments)
    stop = start + len(encoder.tensor_arguments)
    producer_keywords = {argument.split("=")[0].split()[-1] for argument in producer.keyword_arguments}

    def make_call(op: str, *args: Any, **kwargs: Any) -> Call:
        own = {name: kwargs.pop(name) for name in producer_keywords if name in kwargs}
        rows = producer(op, *args[:start], *args[stop:], **own)
        return _Quantizer(rows, encoder(op, rows, *args[start:stop], **kwargs))

    return make_call


_PRODUCERS: tuple[type[Producer], ...] = Unchanged, RmsNorm, AddRmsNorm, Gated
_ENCODERS: tuple[type[Encoder], ...] = Nvfp4, Mxfp4, Mxfp8, Fp8

for _producer, _encoder in itertools.product(_PRODUCERS, _ENCODERS):
    # `quantize_fp8` takes more options than its fused forms, and is registered beside its format.
    if (_producer, _encoder) != (Unchanged, Fp8):
        define(
            _schema(_producer, _encoder),
            _call_maker(_producer, _encoder),
            derivative=Derivative.FORMULA if _producer.side_outputs else Derivative.ZERO,
        )
