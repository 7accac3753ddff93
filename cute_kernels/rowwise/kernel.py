"""The row kernel: any producer, then any encoder, composed while tracing."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Int32, Int64, cute

from cute_kernels.core import occupancy
from cute_kernels.core.control import await_earlier_kernels, when
from cute_kernels.core.numbers import ELEMENT_TYPES
from cute_kernels.core.operands import VECTOR_BYTES, Role, RowOperands, describe
from cute_kernels.core.stages import Emit, Encoder, Producer
from cute_kernels.core.tile import Lane, ceil_div
from cute_kernels.formats import floats, fp8, mx, nvfp4
from cute_kernels.rowwise import tuning
from cute_kernels.rowwise.producers import cross_entropy, gated, load, lp, norm
from cute_kernels.runtime import cache, device

_PRODUCERS: dict[str, Callable[..., Producer]] = {
    "load": load.Load,
    "gated": gated.Gated,
    "gated_gradients": gated.GatedGradients,
    "cross_entropy_gradient": cross_entropy.CrossEntropyGradient,
    "rms_norm": norm.RmsNorm,
    "normalize": lp.Normalize,
    "decode_nvfp4": nvfp4.Decode,
    "decode_mx": mx.Decode,
    "decode_fp8": fp8.Decode,
}
_ENCODERS: dict[str, Callable[..., Encoder]] = {
    "store": floats.Store,
    "add_and_store": floats.AddAndStore,
    "nvfp4": nvfp4.Encode,
    "mx": mx.Encode,
    "fp8": fp8.Encode,
    "fp8_rows": fp8.EncodeRows,
}

# A stage's name and options, its tensors and its scalars.
StageCall = tuple[tuple[Any, ...], tuple[torch.Tensor | None, ...], tuple[float, ...]]


@dataclass(frozen=True)
class RowKernel:
    architecture: device.Architecture
    producer: Producer
    encoder: Encoder
    dtype: torch.dtype
    operands: RowOperands
    schedule: tuning.Schedule

    def argument_types(self) -> list[Any]:
        return [*[Int64] * self.operands.argument_count, *self.producer.scalar_types, *self.encoder.scalar_types]

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        tile, multiple = self.schedule.tile, self.encoder.row_multiple()
        rows = ceil_div(self.operands.row_count(arguments), multiple) * multiple
        self.blockops_rows(arguments).launch(
            grid=[Int32(ceil_div(rows, tile.rows) * self.schedule.spans_in_grid), 1, 1],
            block=[tile.block_threads, 1, 1],
            smem=self.schedule.ballast_bytes,
            stream=stream,
            min_blocks_per_mp=int(self.schedule.spends_registers),
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_rows(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: Sequence[Any]) -> None:
        remaining = iter(arguments)
        tensors, scalars = self.operands.bind(remaining), list(remaining)
        tensor_count, scalar_count = len(self.producer.roles()), len(self.producer.scalar_types)
        inputs = *tensors[:tensor_count], *scalars[:scalar_count]
        outputs = *tensors[tensor_count:], *scalars[scalar_count:]
        row_count = self.operands.row_count(arguments)
        lane = Lane.of_block(self.schedule.tile, cute.arch.block_idx()[0], row_count, self.schedule.spans_in_grid)

        def produce(emit: Emit) -> None:
            def produce_span(part: Lane) -> None:
                self.producer.produce(part, emit, ELEMENT_TYPES[self.dtype], *inputs)

            if self.schedule.loops_for_producer:
                lane.each_span(produce_span)
            else:
                produce_span(lane)

        def work() -> None:
            self.encoder.consume(lane, produce, self.architecture, *outputs)

        if self.architecture.overlaps_launches and self.schedule.prefetch is not None:
            self.producer.prefetch(lane, self.schedule.prefetch, *inputs)
        await_earlier_kernels(self.architecture)
        when(self.encoder.row_multiple() == 1 or lane.row - lane.row_in_block < row_count, work)
        self.encoder.pad(lane, *outputs)


class _Plan(NamedTuple):
    # None if there is nothing to do, or if some tensors must first be copied.
    function: Callable[..., None] | None
    arguments: Sequence[int] = ()
    to_copy: Sequence[tuple[int, Role]] = ()


@functools.lru_cache(maxsize=4096)
def _plan(
    producer_name: tuple[Any, ...], encoder_name: tuple[Any, ...], geometries: tuple[Any, ...], device_index: int
) -> _Plan:
    producer = producer_named(producer_name)
    encoder = _ENCODERS[encoder_name[0]](*encoder_name[1:])
    roles, shape = producer.roles() + encoder.roles(), geometries[0][1] or (1,)
    if 0 in shape:
        return _Plan(None)
    if to_copy := [(i, role) for i, role in enumerate(roles) if geometries[i] and not role.accepts(geometries[i])]:
        return _Plan(None, to_copy=to_copy)
    kernel, arguments = plan_kernel(producer, encoder, geometries, device.architecture(device_index))
    return _Plan(cache.load(kernel), arguments)


def producer_named(name: tuple[Any, ...]) -> Producer:
    return _PRODUCERS[name[0]](*name[1:])


def plan_kernel(
    producer: Producer, encoder: Encoder, geometries: Sequence[Any], architecture: device.Architecture
) -> tuple[RowKernel, list[int]]:
    """For tensors that suit their roles. Return the kernel, and its arguments between the addresses and the scalars."""
    shape = geometries[0][1] or (1,)
    dtype = geometries[len(producer.roles()) if producer.decodes else 0][0]
    width, few = shape[-1] * producer.packing, math.prod(shape) * producer.packing < occupancy.FEW_VALUES
    if reduction := producer.reduction(geometries):
        schedule = tuning.reduction(width, reduction, encoder, few, architecture)
    elif encoder.reduces:
        schedule = tuning.whole_rows(width, dtype.itemsize, len(producer.roles()), encoder, few)
    else:
        schedule = tuning.elementwise(width, VECTOR_BYTES // dtype.itemsize, encoder, producer.decodes, few)
    operands, arguments = RowOperands.plan(geometries, producer.roles() + encoder.roles())
    return RowKernel(architecture, producer, encoder, dtype, operands, schedule), arguments


def launch(producer: StageCall, encoder: StageCall) -> device.Launch | None:
    """Return the launch, unless there was none or it took copies."""
    tensors: tuple[Any, ...] = producer[1] + encoder[1]
    function, arguments, to_copy = _plan(producer[0], encoder[0], describe(tensors), tensors[0].get_device())
    if function is not None:
        return device.run(function, tensors, *arguments, *producer[2], *encoder[2])
    if to_copy:
        # Tensors hash by identity, so one that is both an input and an output gets one copy.
        copies = {tensor: tensor.contiguous() for tensor in {tensors[index] for index, _ in to_copy}}
        launch(*((name, tuple(copies.get(t, t) for t in own), scalars) for name, own, scalars in (producer, encoder)))
        for index, role in to_copy:
            if role is Role.OUTPUT_ROWS:
                tensors[index].copy_(copies[tensors[index]])
    return None
