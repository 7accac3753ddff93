"""Repeats a CUDA call without checking or planning it again.

A small call's time is nearly all Python. Its checks, outputs and launch follow from its scalar arguments and its
tensors' geometry, so a later call that shares them only has to allocate and launch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_REMEMBERED = 4096
# What Inductor's generated code allocates with. It takes half the time of `torch.empty`, on the current device.
_empty_strided = torch._C._dynamo.guards._empty_strided_cuda


class _Replay:
    def __init__(self, launch: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.function, self.device_index, tensors, self.arguments = launch
        # Tensors hash by identity. Any that is neither an input nor an output is scratch space.
        places = {tensor: place for place, tensor in enumerate(dict.fromkeys((*inputs, *outputs, *tensors)))}
        self.places = [places[tensor] for tensor in tensors]
        self.allocations = [(tuple(t.shape), t.stride(), t.dtype) for t in list(places)[len(inputs) :]]
        self.output_count = len(outputs)

    def __call__(self, addresses: list[int]) -> Any:
        allocated = []
        for allocation in self.allocations:
            tensor = _empty_strided(*allocation)
            allocated.append(tensor)
            addresses.append(tensor.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(self.device_index)
        self.function(stream, (*map(addresses.__getitem__, self.places), *self.arguments))
        return allocated[0] if self.output_count == 1 else tuple(allocated[: self.output_count]) or None


def with_replay(run: Callable[..., tuple[Any, Any]], mutated: Sequence[int]) -> Callable[..., Any]:
    """Wrap `run`, which returns an op's outputs and, if one launch on those very tensors was all it did, that launch.

    `mutated` are the places of the arguments that the op writes, which no other kind of argument precedes.
    """
    replays: dict[tuple[Any, ...], _Replay] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        parts: list[Any] = [*kwargs.items()]
        addresses = []
        for argument in args:
            if isinstance(argument, Tensor):
                address = argument.data_ptr()
                addresses.append(address)
                parts += argument.dtype, argument.shape, argument.stride(), argument.get_device(), address & 15
            else:
                parts.append(argument)
        if mutated:
            parts.append(len({addresses[place] for place in mutated}))
        key = tuple(parts)

        replay = replays.get(key)
        if replay is not None and replay.device_index == torch._C._cuda_getDevice():
            outputs = replay(addresses)
        else:
            outputs, launch = run(*args, **kwargs)
            inputs = [argument for argument in args if isinstance(argument, Tensor)]
            # A tensor passed twice would not show which of its places the kernel reads.
            if launch is not None and len(set(inputs)) == len(inputs):
                if len(replays) >= _MOST_REMEMBERED:
                    replays.clear()
                replays[key] = _Replay(launch, inputs, (outputs,) if isinstance(outputs, Tensor) else outputs or ())
        if mutated:
            torch.autograd.graph.increment_version([args[place] for place in mutated])
        return outputs

    return call
