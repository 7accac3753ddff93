"""The rules of `torch.vmap`: one call where the batch can become more rows, heads or tokens, else one a sample."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_blockops.interop.autocast import with_casts
from torch_blockops.ops.parallelism import SUM, Arguments, Split, Stack
from torch_blockops.ops.registry import CHECKERS, DEFINITIONS, Definition

_LIBRARY = torch.library.Library("blockops", "IMPL")

# The outputs, and the batch's dimension in each.
_Results = tuple[tuple[Tensor, ...], tuple[Any, ...]]


class _Batch:
    """`call` is one sample's, and `batched` holds the tensors that vary, with the batch first."""

    def __init__(self, definition: Definition, size: int, call: Arguments, batched: dict[str, Tensor]) -> None:
        self.definition, self.size, self.call, self.batched = definition, size, call, batched

    def run(self) -> _Results:
        parallelism = self.definition.parallelism
        if (stack := parallelism.stack(self.call)) and self._can_stack(stack):
            return self._run({name: self._stacked(name) for name in stack.inputs} | dict(stack.changes)), stack.outputs
        if usable := [split for split in parallelism.splits(self.call) if self._can_join(split)]:
            return self._joined(min(usable, key=lambda split: len(split.inputs)))
        return self._one_by_one()

    def _can_stack(self, stack: Stack) -> bool:
        return set(stack.inputs) >= self.batched.keys() >= set(self.call.mutated)

    def _can_join(self, split: Split) -> bool:
        return (
            self.size > 0
            and split.allows(1)
            and SUM not in split.outputs
            and split.inputs.keys() >= self.batched.keys() >= split.inputs.keys() & self.call.mutated
        )

    def _joined(self, split: Split) -> _Results:
        def parted(tensor: Tensor, dim: Any) -> Tensor:
            return tensor if dim is None else tensor.unflatten(dim, (self.size, tensor.shape[dim] // self.size))

        cuts = split.inputs
        joined = {name: self._stacked(name).movedim(0, dim).flatten(dim, dim + 1) for name, dim in cuts.items()}
        outputs = self._run(joined)
        for name in cuts.keys() & self.call.mutated:
            # Joining may have copied. If it did not, this does nothing.
            self.batched[name].copy_(parted(joined[name], cuts[name]).movedim(cuts[name], 0))
        return tuple(map(parted, outputs, split.outputs)), split.outputs

    def _one_by_one(self) -> _Results:
        for name in self.call.mutated:
            if name not in self.batched:
                op = self.definition.name
                raise ValueError(f"blockops.{op}: {name} is changed in place, so vmap must map over it")
        if self.size == 0:
            outputs = tuple(output.unsqueeze(0)[:0] for output in self._run({}))
        else:
            samples = zip(*(tensor.unbind() for tensor in self.batched.values()), strict=True)
            results = [self._run(dict(zip(self.batched, sample, strict=True))) for sample in samples]
            outputs = tuple(map(torch.stack, zip(*results, strict=True)))
        return outputs, (0,) * len(outputs)

    def _stacked(self, name: str) -> Tensor:
        return self.batched[name] if name in self.batched else self.call[name].expand(self.size, *self.call[name].shape)

    def _run(self, changes: dict[str, Any]) -> tuple[Tensor, ...]:
        args, kwargs = self.call.replaced(changes)
        outputs = self.definition.op(*args, **kwargs)
        return (outputs,) if isinstance(outputs, Tensor) else outputs or ()


def _rule(definition: Definition, info: Any, in_dims: tuple[Any, ...], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    # The dispatcher comes here before autocast.
    whole = Arguments(definition.signature, with_casts(definition, args), kwargs)
    dims = dict(zip(whole, in_dims, strict=False))
    for name, elements in whole.elements.items():
        dims |= zip(elements, dims[name] or (), strict=False)
    batched = {name: whole[name].movedim(dims[name], 0) for name in whole.tensors if dims.get(name) is not None}
    sample = {name: each[0] if info.batch_size else each.new_zeros(each.shape[1:]) for name, each in batched.items()}
    sample_args, sample_kwargs = whole.replaced(sample)
    # The batch could make a bad call look good, as by giving a scalar a row to normalize.
    CHECKERS[definition.name](*sample_args, **sample_kwargs)
    call = Arguments(definition.signature, sample_args, sample_kwargs)
    outputs, out_dims = _Batch(definition, info.batch_size, call, batched).run()
    return (outputs[0], out_dims[0]) if len(outputs) == 1 else (outputs or None, out_dims or None)


for _definition in DEFINITIONS:
    torch.library.register_vmap(_definition.op, functools.partial(_rule, _definition), lib=_LIBRARY)
