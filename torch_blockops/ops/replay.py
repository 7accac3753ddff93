"""Repeats a CUDA call without checking or planning it again.

A small call's time is nearly all on the host. Its checks, outputs and launch follow from its scalar arguments and
from what PyTorch's tensor guards compare: type, dtype, device, shape, strides, `requires_grad`, and the dispatch keys
of both the tensor and the thread. Add alignment, the grad mode and autocast's dtype, and a call that matches one which
reached the kernel needs neither the checks nor the dispatcher. It only has to allocate and launch.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from torch_blockops import gpu
from torch_blockops._compat import (
    MISSING_FOR_REPLAY,
    TensorGuards,
    current_device,
    current_raw_stream,
    empty_strided_cuda,
    is_watched,
)
from torch_blockops.ops.signature import UNREADABLE, Signature

MISS = object()

_MOST_SHAPES, _MOST_LAYOUTS = 4096, 32
_address = Tensor.data_ptr


class _Thread(threading.local):
    has_context = False


_THREAD = _Thread()


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype = tuple(like.shape), like.stride(), like.dtype
    length = like.untyped_storage().nbytes() // dtype.itemsize
    if length == like.numel():
        return functools.partial(empty_strided_cuda, shape, strides, dtype)
    # The kernel writes the padding after the last element too.
    return lambda: empty_strided_cuda((length,), (1,), dtype).as_strided_(shape, strides)


def _guard(inputs: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a test of whether tensors are like these."""
    ids = [*map(id, inputs)]
    firsts = [*map(ids.index, ids)]
    distinct = sorted(set(firsts))
    sizes, strides = [list(inputs[at].shape) for at in distinct], [list(inputs[at].stride()) for at in distinct]
    check = TensorGuards(*(inputs[at] for at in distinct), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    if len(distinct) == len(inputs):
        return check

    # A tensor passed twice does not show which of its places the kernel reads, so a replay must pass it twice too.
    def check_with_repeats(*tensors: Tensor) -> bool:
        ids = [*map(id, tensors)]
        return [*map(ids.index, ids)] == firsts and check(*map(tensors.__getitem__, distinct))

    return check_with_repeats


class _Recording:
    """Its places count the inputs, then the outputs, then the scratch tensors."""

    def __init__(self, inputs: Sequence[Tensor], mutated: list[int], outputs: Sequence[Tensor], launch: Any) -> None:
        self.matches = _guard(inputs)
        self.misalignments = [tensor.data_ptr() & 15 for tensor in inputs]
        self.function, self.device_index, self.arguments = launch.function, launch.device_index, launch.arguments
        # Tensors hash by identity.
        places = {tensor: place for place, tensor in enumerate((*inputs, *outputs, *launch.scratch))}
        self.places = [places[tensor] for tensor in launch.tensors]
        self.allocators = [_allocator(tensor) for tensor in (*outputs, *launch.scratch)]
        self.mutated, self.output_count = mutated, len(outputs)


class Replayer:
    """The recorded calls of one op."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._recordings: dict[tuple[Any, ...], tuple[_Recording, ...]] = {}

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any, launch: Any) -> None:
        """`launch` is the one kernel launch that the whole call came to."""
        if MISSING_FOR_REPLAY:
            return
        form, values = self._signature.read(args, kwargs)
        inputs, outputs = form.tensors(values), (outputs,) if isinstance(outputs, Tensor) else outputs or ()
        if (
            # A replay would not make the copy that the kernel read.
            not {*inputs, *outputs, *launch.scratch}.issuperset(launch.tensors)
            or launch.device_index != current_device()
        ):
            return
        recording = _Recording(inputs, [*map(form.tensor_places.index, self._signature.mutated)], outputs, launch)
        if len(self._recordings) >= _MOST_SHAPES:
            self._recordings.clear()
        # The typed functions pass every argument.
        full_form, full_values = self._signature.read(*self._signature.with_defaults(args, kwargs))
        for key in {form.key(values), full_form.key(full_values)}:
            self._recordings[key] = (recording, *self._recordings.get(key, ()))[:_MOST_LAYOUTS]

    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any], before_dispatch: bool = False) -> Any:
        """Return the outputs, or `MISS` having done nothing. The arguments may be anything at all."""
        if not self._recordings or is_watched(before_dispatch):
            return MISS
        try:
            form, values = self._signature.read(args, kwargs)
            tensors = form.tensors(values)
            if before_dispatch and has_torch_function(tensors):
                return MISS
            recordings = self._recordings.get(form.key(values), ())
        except UNREADABLE:
            return MISS
        for recording in recordings:
            if recording.matches(*tensors):
                addresses = [*map(_address, tensors)]
                if [address & 15 for address in addresses] == recording.misalignments:
                    break
        else:
            return MISS
        if recording.device_index != current_device():
            return MISS
        if mutated := recording.mutated:
            if len({addresses[place] for place in mutated}) < len(mutated):
                return MISS
            torch.autograd.graph.increment_version([tensors[place] for place in mutated])
        if not _THREAD.has_context:
            gpu.kernels.runtime.device.bind_context(recording.device_index)
            _THREAD.has_context = True

        allocated = []
        for allocate in recording.allocators:
            tensor = allocate()
            allocated.append(tensor)
            addresses.append(tensor.data_ptr())
        stream = current_raw_stream(recording.device_index)
        recording.function(stream, (*map(addresses.__getitem__, recording.places), *recording.arguments))
        return allocated[0] if recording.output_count == 1 else tuple(allocated[: recording.output_count]) or None
