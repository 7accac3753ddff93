"""The rules of `torch.vmap`: one call where the batch can become more rows, heads or tokens, else one a sample."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_blockops.interop.autocast import with_casts
from torch_blockops.interop.splits import ROW_RULES, SUM, Arguments, Split, splits, sums_over_rows
from torch_blockops.ops.registry import CHECKERS, OPS

_LIBRARY = torch.library.Library("blockops", "IMPL")

# The outputs, and the batch's dimension in each.
_Results = tuple[tuple[Tensor, ...], tuple[Any, ...]]


class _Batch:
    """`call` is one sample's, and `batched` holds the tensors that vary, with the batch first."""

    def __init__(self, size: int, call: Arguments, batched: dict[str, Tensor]) -> None:
        self.size, self.call, self.batched = size, call, batched

    def run(self) -> _Results:
        if self._can_lead():
            return self._as_leading_dimension()
        if usable := [split for split in splits(self.call) if self._can_join(split)]:
            return self._joined(min(usable, key=lambda split: len(split.inputs)))
        return self._one_by_one()

    def _can_lead(self) -> bool:
        call = self.call
        return (
            call.name in ROW_RULES
            and self.batched.keys().isdisjoint(call.shared_by_rows)
            and self.batched.keys() >= set(call.mutated)
            and not sums_over_rows(call)
            # Scales that have one dimension for all the rows cannot take another.
            and call.get("scale_layout", "row") == "row"
            and ("x_scales" not in call or call["x_scales"].ndim == len(call.shape))
        )

    def _as_leading_dimension(self) -> _Results:
        changes: dict[str, Any] = {name: self._stacked(name) for name in self.call.row_tensors(0)}
        if self.call.get("dim", -1) >= 0:
            changes["dim"] = self.call["dim"] + 1
        outputs = self._run(changes)
        return outputs, (0, None) if self.call.name == "_rms_norm_backward" else (0,) * len(outputs)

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
                raise ValueError(f"blockops.{self.call.name}: {name} is changed in place, so vmap must map over it")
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
        outputs = self.call.op(*args, **kwargs)
        return (outputs,) if isinstance(outputs, Tensor) else outputs or ()


def _rule(op: torch._ops.OpOverload, info: Any, in_dims: tuple[Any, ...], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    # The dispatcher comes here before autocast.
    if args[0] is not None and torch.is_autocast_enabled("cuda" if args[0].is_cuda else "cpu"):
        args = with_casts(op, args)
    batched, sample = {}, list(args)
    for place, dim in enumerate(in_dims):
        if isinstance(dim, int):
            tensor = batched[op._schema.arguments[place].name] = args[place].movedim(dim, 0)
            sample[place] = tensor[0] if info.batch_size else tensor.new_zeros(tensor.shape[1:])
    # The batch could make a bad call look good, as by giving a scalar a row to normalize.
    CHECKERS[op._opname](*sample, **kwargs)
    outputs, dims = _Batch(info.batch_size, Arguments(op, sample, kwargs), batched).run()
    return (outputs[0], dims[0]) if len(outputs) == 1 else (outputs or None, dims or None)


for _op in OPS:
    torch.library.register_vmap(_op, functools.partial(_rule, _op), lib=_LIBRARY)
