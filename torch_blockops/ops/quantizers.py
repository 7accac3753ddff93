"""Composes a format's encoder with every producer, as `quantize_<format>` and `<producer>_<format>`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_blockops.ops.activation import Gated
from torch_blockops.ops.norm import AddRmsNorm, RmsNorm
from torch_blockops.ops.registry import Backward, Call, Derivative, define
from torch_blockops.ops.rowwise import Encoder, Producer, RowwiseCall, Unchanged
from torch_blockops.ops.scale_splits import Quantizing


class _Quantizer(RowwiseCall):
    def backward(self, outputs: Tensor | tuple[Tensor, ...]) -> Backward:
        formula, count = self.producer.side_backward().formula, 2 * len(self.encoder.transposes)
        return Backward(lambda needs_grad, *grads: formula(needs_grad, *grads[count:]), (), list(outputs[:count]))


def _schema(producer: type[Producer], encoder: type[Encoder]) -> str:
    positional = (*producer.tensor_arguments, *encoder.tensor_arguments, *producer.scalar_arguments)
    arguments = ", ".join((*positional, "*", *producer.keyword_arguments, *encoder.keyword_arguments))
    returns = ", ".join(["Tensor"] * (2 * len(encoder.transposes) + producer.side_outputs))
    return f"{producer.name}_{encoder.format.name}{encoder.suffix}({arguments}) -> ({returns})"


def _call_maker(producer: Any, encoder: Any) -> Callable[..., Call]:
    start = len(producer.tensor_arguments)
    stop = start + len(encoder.tensor_arguments)
    producer_keywords = {argument.split("=")[0].split()[-1] for argument in producer.keyword_arguments}

    def make_call(op: str, *args: Any, **kwargs: Any) -> Call:
        own = {name: kwargs.pop(name) for name in producer_keywords if name in kwargs}
        rows = producer(op, *args[:start], *args[stop:], **own)
        return _Quantizer(rows, encoder(op, rows, *args[start:stop], **kwargs))

    return make_call


FUSED_PRODUCERS: tuple[type[Producer], ...] = RmsNorm, AddRmsNorm, Gated


def define_quantizers(
    encoder: type[Encoder], producers: Sequence[type[Producer]] = (Unchanged, *FUSED_PRODUCERS)
) -> None:
    for producer in producers:
        define(
            _schema(producer, encoder),
            _call_maker(producer, encoder),
            derivative=Derivative.FORMULA if producer.side_outputs else Derivative.ZERO,
            parallelism=Quantizing(producer.parallelism, encoder.format, encoder.transposes),
            autocast=producer.autocast,
        )
