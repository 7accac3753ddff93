"""Repeats a CUDA call without checking or planning it again.

A small call's time is nearly all on the host. Its checks, outputs and launch follow from its scalar arguments and
its tensors' geometry, so a later call that shares them only has to allocate and launch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_REMEMBERED = 4096
# What Inductor's generated code allocates with. It takes half the time of `torch.empty`, on the current device.
_empty_strided = torch._C._dynamo.guards._empty_strided_cuda

Key = tuple[Any, ...]


class _Replay:
    def __init__(self, launch: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.function, self.device_index, tensors, self.arguments = launch
        # Tensors hash by identity. Any that is neither an input nor an output is scratch space.
        places = {tensor: place for place, tensor in enumerate(dict.fromkeys((*inputs, *outputs, *tensors)))}
        self.places = [places[tensor] for tensor in tensors]
        self.allocations = [(tuple(t.shape), t.stride(), t.dtype) for t in list(places)[len(inputs) :]]
        self.output_count = len(outputs)

    def run(self, addresses: list[int]) -> Any:
        allocated = []
        for allocation in self.allocations:
            tensor = _empty_strided(*allocation)
            allocated.append(tensor)
            addresses.append(tensor.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(self.device_index)
        self.function(stream, (*map(addresses.__getitem__, self.places), *self.arguments))
        return allocated[0] if self.output_count == 1 else tuple(allocated[: self.output_count]) or None


class Replayer:
    """One op's CUDA implementation.

    `run` returns the op's outputs and, if one launch on those very tensors was all it did, that launch. `mutated` are
    the places of the arguments that the op writes, which only tensors precede.
    """

    def __init__(self, run: Callable[..., tuple[Any, Any]], mutated: Sequence[int]) -> None:
        self._run, self._mutated = run, mutated
        # None for a call that has succeeded but has no replay.
        self._known: dict[Key, _Replay | None] = {}

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*self._describe(args, kwargs), args, kwargs)

    def call_if_known(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For arguments that the dispatcher has not seen. The first call of each kind is left to `op` to refuse."""
        key, addresses = self._describe(args, kwargs)
        if key in self._known:
            return self._call(key, addresses, args, kwargs)
        outputs = op(*args, **kwargs)
        # The dispatcher resolves a lazily negated view, whose memory holds the opposite values.
        if not any(isinstance(argument, Tensor) and argument.is_neg() for argument in args):
            self._remember(key, self._known.get(key))
        return outputs

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Key, list[int]]:
        parts: list[Any] = [*kwargs.items()]
        addresses = []
        for t in args:
            if isinstance(t, Tensor):
                address = t.data_ptr()
                addresses.append(address)
                parts += t.dtype, t.shape, t.stride(), t.get_device(), t.is_neg(), address & 15
            else:
                parts.append(t)
        if self._mutated:
            parts.append(len({args[place].data_ptr() for place in self._mutated if isinstance(args[place], Tensor)}))
        return tuple(parts), addresses

    def _call(self, key: Key, addresses: list[int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        replay = self._known.get(key)
        if replay is not None and replay.device_index == torch._C._cuda_getDevice():
            outputs = replay.run(addresses)
        else:
            outputs, launch = self._run(*args, **kwargs)
            inputs = [argument for argument in args if isinstance(argument, Tensor)]
            # A tensor passed twice would not show which of its places the kernel reads.
            if launch is not None and len(set(inputs)) == len(inputs):
                self._remember(
                    key, _Replay(launch, inputs, (outputs,) if isinstance(outputs, Tensor) else outputs or ())
                )
        if self._mutated:
            torch.autograd.graph.increment_version([args[place] for place in self._mutated])
        return outputs

    def _remember(self, key: Key, replay: _Replay | None) -> None:
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[key] = replay
