"""Repeats a CUDA call without checking or planning it again.

A small call's time is nearly all on the host. Its checks, outputs and launch follow from its scalar arguments and
from what PyTorch's tensor guards compare: type, dtype, device, shape, strides, `requires_grad`, and the dispatch keys
of both the tensor and the thread. Add alignment, the grad mode and autocast's dtype, and a call that matches one which
reached the kernel needs neither the checks nor the dispatcher. It only has to allocate and launch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.utils import fill_defaults
from torch.autograd import forward_ad

MISS = object()

_MOST_SHAPES, _MOST_LAYOUTS = 4096, 32
_guards: Any = torch._C._dynamo.guards
# What Inductor's generated code allocates with. It takes half the time of `torch.empty`, on the current device.
_empty_strided = _guards._empty_strided_cuda


def _is_watched() -> bool:
    """The guards overlook tangents, and the dispatch modes that tracers use."""
    return torch._C._len_torch_dispatch_stack() > 0 or forward_ad._current_level >= 0


def _split(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    key, tensors = [args[0].shape, torch.is_grad_enabled(), torch.get_autocast_dtype("cuda"), *kwargs.items()], []
    for argument in args:
        if isinstance(argument, Tensor):
            tensors.append(argument)
            key.append(Tensor)
        else:
            key.append(tuple(argument) if type(argument) is list else argument)
    return tuple(key), tensors


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype = tuple(like.shape), like.stride(), like.dtype
    length = like.untyped_storage().nbytes() // dtype.itemsize
    if length == like.numel():
        return functools.partial(_empty_strided, shape, strides, dtype)
    # The kernel writes the padding after the last element too.
    return lambda: _empty_strided((length,), (1,), dtype).as_strided_(shape, strides)


class _Recording:
    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], launch: Any) -> None:
        sizes, strides = [list(t.shape) for t in inputs], [list(t.stride()) for t in inputs]
        self.matches = _guards.TensorGuards(*inputs, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        self.misalignments = [tensor.data_ptr() & 15 for tensor in inputs]
        self.function, self.device_index, tensors, self.arguments, scratch = launch
        # Tensors hash by identity.
        places = {tensor: place for place, tensor in enumerate((*inputs, *outputs, *scratch))}
        self.places = [places[tensor] for tensor in tensors]
        self.allocators = [_allocator(tensor) for tensor in (*outputs, *scratch)]
        self.output_count = len(outputs)


class Replayer:
    """The recorded calls of one op."""

    def __init__(self, schema: torch.FunctionSchema) -> None:
        self._schema = schema
        # Only tensors come before these, so they are places among the tensors too.
        self.mutated = [place for place, argument in enumerate(schema.arguments) if argument.is_write]
        self._recordings: dict[tuple[Any, ...], tuple[_Recording, ...]] = {}

    def record(self, args: Sequence[Any], kwargs: dict[str, Any], outputs: Any, launch: Any) -> None:
        """`launch` is the one kernel launch that the whole call came to."""
        inputs, outputs = _split(args, kwargs)[1], (outputs,) if isinstance(outputs, Tensor) else outputs or ()
        if (
            # A tensor passed twice would not show which of its places the kernel reads.
            len(set(inputs)) < len(inputs)
            # A replay would not make the copy that the kernel read.
            or not {*inputs, *outputs, *launch.scratch}.issuperset(launch.tensors)
            or launch.device_index != torch._C._cuda_getDevice()
        ):
            return
        recording = _Recording(inputs, outputs, launch)
        if len(self._recordings) >= _MOST_SHAPES:
            self._recordings.clear()
        # The dispatcher drops arguments that have their default value, and the typed functions pass them all.
        for key in {_split(args, kwargs)[0], _split(*fill_defaults(self._schema, args, kwargs))[0]}:
            self._recordings[key] = (recording, *self._recordings.get(key, ()))[:_MOST_LAYOUTS]

    def replay(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the outputs, or `MISS` having done nothing. The arguments may be anything at all."""
        if _is_watched():
            return MISS
        try:
            key, tensors = _split(args, kwargs)
            recordings = self._recordings.get(key, ())
        except (AttributeError, TypeError, RuntimeError):  # No tensor first, or a symbolic or ragged shape.
            return MISS
        for recording in recordings:
            if recording.matches(*tensors):
                addresses = [tensor.data_ptr() for tensor in tensors]
                if [address & 15 for address in addresses] == recording.misalignments:
                    break
        else:
            return MISS
        if recording.device_index != torch._C._cuda_getDevice():
            return MISS
        if self.mutated:
            if len({addresses[place] for place in self.mutated}) < len(self.mutated):
                return MISS
            torch.autograd.graph.increment_version([tensors[place] for place in self.mutated])

        allocated = []
        for allocate in recording.allocators:
            tensor = allocate()
            allocated.append(tensor)
            addresses.append(tensor.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(recording.device_index)
        recording.function(stream, (*map(addresses.__getitem__, recording.places), *recording.arguments))
        return allocated[0] if recording.output_count == 1 else tuple(allocated[: recording.output_count]) or None
